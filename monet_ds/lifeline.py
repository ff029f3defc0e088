"""Ending all ranks as soon as one fails, with that one's message and no other.

The others are by then waiting in a collective that will never complete, so a thread on each rank
watches the store, and ends its process from there.
"""

import os
import socket
import sys
import threading
import time
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO, NoReturn

import psutil

from monet_ds import distributed
from monet_ds.errors import UserError

_REPORTERS, _EXIT_CODE, _LEFT = (f"monet_ds/failure/{key}" for key in ("reporters", "exit_code", "left"))
_BEATS = "monet_ds/heartbeat"
_POLL_SECONDS = 0.5
_GRACE_SECONDS = 3
# Counted in polls, since a job may be suspended as a whole.
SILENT_POLLS = 600
_INTERRUPTED = 130


@contextmanager
def ending_together() -> Iterator[None]:
    if distributed.world_size() == 1:
        yield
        return
    lifeline = _Lifeline()
    try:
        yield
        distributed.wait_for_all()
    except BaseException as error:
        lifeline.fail(error)
    lifeline.close()


class _Lifeline:
    def __init__(self) -> None:
        self._rank, self._ranks = distributed.rank(), distributed.world_size()
        self._host = socket.gethostname()
        # A connection of its own, since the main thread may be blocked on the first.
        self._store = distributed.store().clone()
        self._closed, self._ending = threading.Event(), threading.Lock()
        # A process id means nothing on another node, or in another container.
        own = (
            self._host,
            Path("/proc/sys/kernel/random/boot_id").read_text(),
            Path("/proc/self/ns/pid").readlink(),
        )
        everyone = distributed.from_every_rank((own, os.getpid()))
        self._hosts = [place[0] for place, _ in everyone]
        self._neighbours = {
            rank: psutil.Process(pid)
            for rank, (place, pid) in enumerate(everyone)
            if place == own and rank != self._rank
        }
        self._watcher = threading.Thread(target=self._watch, name="lifeline", daemon=True)
        self._watcher.start()

    def fail(self, error: BaseException) -> NoReturn:
        if isinstance(error, UserError):
            self._end(f"error: {error}", error.exit_code)
        if isinstance(error, KeyboardInterrupt):
            self._end("Interrupted.", _INTERRUPTED)
        time.sleep(_POLL_SECONDS / 2)  # a rank's connections close a moment before it is seen to be dead
        details = "".join(traceback.format_exception(error)).rstrip()
        self._end(self._death() or f"error on rank {self._rank} ({self._host}):\n{details}", 1)

    def close(self) -> None:
        self._closed.set()
        self._watcher.join()

    def _watch(self) -> None:
        """Each rank also listens for the next one's heartbeat, which is how a lost node is noticed."""
        following, beats, silent_polls = (self._rank + 1) % self._ranks, 0, 0
        while not self._closed.wait(_POLL_SECONDS):
            if death := self._death():
                self._end(death, 1)
            try:
                has_failed = self._store.check([_REPORTERS])
                self._store.add(f"{_BEATS}/{self._rank}", 1)
                earlier, beats = beats, self._store.add(f"{_BEATS}/{following}", 0)
            except RuntimeError:
                time.sleep(_POLL_SECONDS / 2)
                self._end(self._death() or f"error: rank {self._rank} has lost its connection to rank 0.", 1)
            if has_failed:
                self._end("", 1)
            silent_polls = silent_polls + 1 if beats == earlier else 0
            if silent_polls >= SILENT_POLLS:
                silence = f"has given no sign of life for {silent_polls * _POLL_SECONDS:.0f} s"
                self._end(f"error: rank {following} ({self._hosts[following]}) {silence}.", 1)

    def _death(self) -> str | None:
        for rank, process in self._neighbours.items():
            if not is_alive(process):
                return (
                    f"error: rank {rank} ({self._host}) was killed or crashed, perhaps for lack of memory. "
                    "The same command continues from the last checkpoint."
                )
        return None

    def _end(self, message: str, exit_code: int) -> NoReturn:
        """The first rank to come here reports, and all take its exit code."""
        self._ending.acquire()
        report = _take_standard_error()
        try:
            if self._store.add(_REPORTERS, 1) == 1:
                print(message, file=report, flush=True)
                self._store.set(_EXIT_CODE, str(exit_code))
            message = ""
            if _wait_until(lambda: self._store.check([_EXIT_CODE])):
                exit_code = int(self._store.get(_EXIT_CODE))
            self._store.add(_LEFT, 1)
            if self._rank == 0:  # the store lives in this process
                _wait_until(lambda: self._store.add(_LEFT, 0) == self._ranks)
        except RuntimeError:  # the store is gone
            if message:
                print(message, file=report, flush=True)
        finally:
            with suppress(OSError, RuntimeError):
                sys.stdout.write("\x1b[?25h" * sys.stdout.isatty())  # a progress bar hides the cursor
                sys.stdout.flush()
            os._exit(exit_code)


def _take_standard_error() -> IO[str]:
    """From here on, torch would fill it with warnings about the connections that the ranks close."""
    taken = os.fdopen(os.dup(2), "w", errors="backslashreplace")
    os.dup2(os.open(os.devnull, os.O_WRONLY), 2)
    taken.write("\r\x1b[K" * taken.isatty())  # over a progress bar
    return taken


def is_alive(process: psutil.Process) -> bool:
    with suppress(psutil.NoSuchProcess):
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    return False


def _wait_until(condition: Callable[[], bool]) -> bool:
    deadline = time.monotonic() + _GRACE_SECONDS
    while not (is_met := condition()) and time.monotonic() < deadline:
        time.sleep(0.02)
    return is_met
