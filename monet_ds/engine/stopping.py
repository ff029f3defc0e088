"""Requests to save and exit. Any rank may get one, and all act on it at the same point."""

import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from types import FrameType

import psutil

from monet_ds import distributed
from monet_ds.lifeline import is_alive

_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGUSR1)
_LAUNCHER_GONE, _STOP_FILE = "the end of the launcher", "STOP"
_REASONS = (None, _LAUNCHER_GONE, *(number.name for number in reversed(_SIGNALS)), _STOP_FILE)


class Stopped(Exception):
    """Raised on every rank, with the reason."""


class StopRequests:
    def __init__(self, stop_file: Path) -> None:
        self._stop_file = stop_file
        self._signalled: set[str] = set()
        self._launchers = _launcher_processes()

    @contextmanager
    def listening(self) -> Iterator[None]:
        is_main_thread = threading.current_thread() is threading.main_thread()
        earlier = {number: signal.signal(number, self._note) for number in _SIGNALS if is_main_thread}
        try:
            yield
        finally:
            for number, handler in earlier.items():
                signal.signal(number, handler)

    def check(self) -> None:
        """Every rank must call this."""
        reasons: set[str | None] = {None, *self._signalled}
        if distributed.rank() == 0 and self._stop_file.exists():
            reasons.add(_STOP_FILE)
        if not all(map(is_alive, self._launchers)):
            reasons.add(_LAUNCHER_GONE)
        if reason := _REASONS[distributed.max_over_ranks(max(map(_REASONS.index, reasons)))]:
            raise Stopped(reason)

    def _note(self, number: int, frame: FrameType | None) -> None:
        if number == signal.SIGINT and signal.SIGINT.name in self._signalled:
            raise KeyboardInterrupt  # a second Ctrl-C does not wait
        self._signalled.add(signal.Signals(number).name)


def _launcher_processes() -> list[psutil.Process]:
    """On one node, the `deepspeed` command dies of a signal without passing it on to the ranks."""
    with suppress(psutil.Error):
        launcher = psutil.Process().parent()
        if launcher and "deepspeed.launcher.launch" in launcher.cmdline():
            runner = launcher.parent()
            is_runner = runner and any("deepspeed" in word for word in runner.cmdline()[:3])
            return [launcher, runner] if runner and is_runner else [launcher]
    return []
