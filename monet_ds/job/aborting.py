"""A second Ctrl-C to `monet-ds launch`, which reaches rank 0 as a file: no signal crosses ssh."""

import os
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

from monet_ds.environment import is_first_rank
from monet_ds.job.variables import ABORT_REQUEST, SIGNALS_FOLDER

INTERRUPTED = 130
_POLL_SECONDS = 0.5


@contextmanager
def on_abort(end: Callable[[], object]) -> Iterator[None]:
    """In a thread of its own, since the disk may hang."""
    folder, is_over = os.environ.get(SIGNALS_FOLDER), threading.Event()

    def watch(request: Path) -> None:
        while not is_over.wait(_POLL_SECONDS):
            if os.path.exists(request):  # noqa: PTH110 (never raises)
                end()

    if folder and is_first_rank():
        threading.Thread(target=watch, args=[Path(folder) / ABORT_REQUEST], daemon=True).start()
    try:
        yield
    finally:
        is_over.set()
