"""Writing one rank's files of a checkpoint."""

import os
import zlib
from pathlib import Path
from typing import IO, Any

import torch
from torch import Tensor

from monet_ds.engine.checkpoints.manifest import StoredFile
from monet_ds.engine.checkpoints.store import describe_file
from monet_ds.files import sync, writing
from monet_ds.models.weights import write_file


class _Summing:
    """A file that takes its checksum on the way, so that a shard need not be read back."""

    def __init__(self, file: IO[bytes]) -> None:
        self._file, self.flush = file, file.flush
        self.size = self.checksum = 0
        self.failure: OSError | None = None

    def write(self, chunk: Any) -> int:
        try:
            written = self._file.write(chunk)
        except OSError as error:
            self.failure = self.failure or error
            raise
        self.size, self.checksum = self.size + written, zlib.crc32(chunk, self.checksum)
        return written


def write_state(state: Any, path: Path) -> StoredFile:
    with writing(path), path.open("wb") as file:
        summing: Any = _Summing(file)
        try:
            torch.save(state, summing)
        except RuntimeError as error:  # torch hides the cause behind an error of its own
            raise summing.failure or error from None
        file.flush()
        os.fsync(file.fileno())
    return StoredFile(size=summing.size, crc32=summing.checksum)


def write_tensors(tensors: dict[str, Tensor], path: Path) -> StoredFile:
    write_file(tensors, path)
    with writing(path):
        sync(path)
        return describe_file(path)
