"""Handles requests to save and exit. Any rank may receive one, and all act on it at the same point."""

import os
import signal
import threading
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from pathlib import Path
from types import FrameType

from monet_ds import distributed
from monet_ds.utils import activity
from monet_ds.utils.errors import TrainingError
from monet_ds.utils.launchers import is_alive, launcher_processes
from monet_ds.utils.variables import REQUEUE_FILE, SIGNALS_FOLDER, STOP_REQUEST

_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGUSR1)
_LAUNCHER_GONE, _STOP_FILE, _JOB_SIGNAL = "the end of the launcher", "STOP", "a signal to the job"
# If several reasons apply, the one listed last wins.
_REASONS = (None, _LAUNCHER_GONE, _JOB_SIGNAL, *(number.name for number in reversed(_SIGNALS)), _STOP_FILE)


class Stopped(Exception):
    """Reports a request to stop, with its reason. Every rank raises it together."""


class StopRequests:
    """Watches for signals, stop files and the launcher's exit."""

    def __init__(self, stop_file: Path) -> None:
        self._files = {_STOP_FILE: stop_file}
        if folder := os.environ.get(SIGNALS_FOLDER):
            self._files[_JOB_SIGNAL] = Path(folder) / STOP_REQUEST
        self._signalled: set[str] = set()
        # On one node, the `deepspeed` command dies of a signal without passing it on to the ranks.
        self._launchers = launcher_processes()

    @contextmanager
    def listening(self) -> Iterator[None]:
        """Records SIGINT, SIGTERM and SIGUSR1 as stop requests for the duration of the block."""
        is_main_thread = threading.current_thread() is threading.main_thread()
        old_handlers = {
            number: signal.signal(number, self._on_signal) for number in _SIGNALS if is_main_thread
        }
        old_mask = signal.pthread_sigmask(signal.SIG_UNBLOCK, old_handlers)  # See cluster/shield.py.
        try:
            yield
        finally:
            signal.pthread_sigmask(signal.SIG_SETMASK, old_mask)
            for number, handler in old_handlers.items():
                signal.signal(number, handler)

    @contextmanager
    def saving_work(self, saving: AbstractContextManager[object]) -> Iterator[None]:
        """Wraps a resumable command that calls `check`.

        However the command ends, all ranks first exit the `saving` context.
        """
        stopped = None
        with self.listening(), activity.stage("writing", "save"), distributed.failing_together(), saving:
            try:
                yield
            except Stopped as reason:
                stopped = reason
        if stopped:
            self.ask_to_be_requeued(stopped, has_advanced=True)
            self.remove_stop_file()
            raise TrainingError(f"Stopped for {stopped}. Run the same command to continue.")

    def check(self) -> None:
        """Raises Stopped on all ranks if any has been asked to stop. Every rank must call this."""
        reasons = {None, *self._own_reasons(reads_files=distributed.rank() == 0)}
        # The ranks agree on a reason by all-reducing its index in _REASONS.
        if reason := _REASONS[distributed.all_reduce_max(max(map(_REASONS.index, reasons)))]:
            raise Stopped(reason)

    def is_seen(self) -> bool:
        """Returns whether this rank can see a request, without waiting for the others."""
        return bool(self._own_reasons(reads_files=True))

    def _own_reasons(self, reads_files: bool) -> set[str]:
        reasons = {reason for reason, file in self._files.items() if reads_files and file.exists()}
        if not all(map(is_alive, self._launchers)):
            reasons.add(_LAUNCHER_GONE)
        return reasons | self._signalled

    def remove_stop_file(self) -> None:
        """Removes the STOP file after it has been obeyed. Every rank must call this."""
        distributed.run_on_rank0(lambda: self._files[_STOP_FILE].unlink(missing_ok=True))

    def ask_to_be_requeued(self, reason: Stopped, has_advanced: bool) -> None:
        """Requests a requeue if SLURM stopped the run. Call this once the run is saved."""
        if REQUEUE_FILE not in os.environ:
            return
        if str(reason) == _JOB_SIGNAL and not has_advanced:
            raise TrainingError(
                "The job's time ran out before it had trained a step, and the same would happen to a "
                "requeued job. Submit it with a longer --time."
            )
        if str(reason) in (_JOB_SIGNAL, signal.SIGTERM.name, signal.SIGUSR1.name):
            distributed.run_on_rank0(Path(os.environ[REQUEUE_FILE]).touch)

    def _on_signal(self, number: int, frame: FrameType | None) -> None:
        if number == signal.SIGINT and signal.SIGINT.name in self._signalled:
            raise KeyboardInterrupt  # A second Ctrl-C exits without saving.
        self._signalled.add(signal.Signals(number).name)
