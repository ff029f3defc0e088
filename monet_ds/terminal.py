"""Standard output and error as streams that cannot fail. A run must still save when its terminal is gone."""

import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import IO, Any, Literal


class Terminal:
    """It writes to the real stream, past a progress bar's proxy and the rank's log."""

    def __init__(self, name: Literal["stdout", "stderr"]) -> None:
        self._name = name

    def write(self, text: str) -> int:
        with surviving(self._stream):
            self._stream.write(text)
        return len(text)

    def flush(self) -> None:
        with surviving(self._stream):
            self._stream.flush()

    def __getattr__(self, name: str) -> Any:
        if name == "rich_proxied_file":  # or rich would write past this too
            raise AttributeError(name)
        return getattr(self._stream, name)

    @property
    def _stream(self) -> IO[str]:
        stream = getattr(sys, self._name)
        while hasattr(stream, "rich_proxied_file"):
            stream = stream.rich_proxied_file
        return stream


@contextmanager
def surviving(stream: IO[str]) -> Iterator[None]:
    """If the block cannot write to `stream`, it and all later output go nowhere."""
    try:
        yield
    except OSError:
        with suppress(OSError):
            os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())
