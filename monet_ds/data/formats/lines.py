"""The lines of a file that start within a range of bytes, so that many processes can share one file."""

import codecs
from collections.abc import Iterator
from pathlib import Path
from typing import IO

from monet_ds.data.rows import MAX_ROW_BYTES

_BLOCK_BYTES = 2**20
_LONGEST_READ = MAX_ROW_BYTES + 64  # room for a line's ending, and for its number in a converted file


def lines_between(path: Path, start: int, end: int) -> Iterator[tuple[int, bytes]]:
    """Each line's offset and text, without the space around it. A line above the limit is cut past it."""
    with path.open("rb", buffering=_BLOCK_BYTES) as file:
        offset = start
        if start:
            file.seek(start - 1)
            offset = _end_of_line(file, end)
        while offset < end and (line := file.readline(_LONGEST_READ)):
            if len(line) == _LONGEST_READ and not line.endswith(b"\n"):
                yield offset, line
                offset = _end_of_line(file, end)
            else:
                margin, text = trimmed(line)
                yield offset + margin, text
                offset += len(line)


def trimmed(line: bytes) -> tuple[int, bytes]:
    """How much was cut at the front, and the rest. Joined files have byte-order marks on any line."""
    rest = line.removeprefix(codecs.BOM_UTF8).lstrip()
    return len(line) - len(rest), rest.rstrip()


def _end_of_line(file: IO[bytes], limit: int) -> int:
    while file.tell() < limit and (block := file.readline(_BLOCK_BYTES)) and not block.endswith(b"\n"):
        pass
    return file.tell()
