"""Collecting rows into shards, which a thread writes while the next are computed."""

import time
import zlib
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Generic, TypeVar

import torch
from torch import Tensor

SHARD_BYTES = 512 * 2**20
SHARD_ROWS = 1024
"""Reading one row parses the names of all."""
SHARD_SECONDS = 120
"""The most work that a killed rank loses."""

Key = TypeVar("Key")
Row = TypeVar("Row")


class ShardWriter(Generic[Key, Row]):
    def __init__(self, write: Callable[[dict[Key, Row]], None]) -> None:
        self._write = write
        self._thread = ThreadPoolExecutor(1, "monet-ds-shards")
        self._under_way: Future[None] | None = None
        self._start_shard()

    def add(self, key: Key, row: Row, size: int) -> None:
        self._rows[key] = row
        self._bytes += size
        is_full = self._bytes >= SHARD_BYTES or len(self._rows) >= SHARD_ROWS
        if is_full or time.monotonic() - self._started >= SHARD_SECONDS:
            self._hand_over()

    def close(self) -> None:
        try:
            self._hand_over()
            self._wait()
        finally:
            self._thread.shutdown()

    def _start_shard(self) -> None:
        self._rows: dict[Key, Row] = {}
        self._bytes, self._started = 0, time.monotonic()

    def _hand_over(self) -> None:
        """Waiting for the shard before keeps no more than two in memory."""
        self._wait()
        if self._rows:
            self._under_way = self._thread.submit(self._write, self._rows)
        self._start_shard()

    def _wait(self) -> None:
        under_way, self._under_way = self._under_way, None
        if under_way:
            under_way.result()


def checksum(*tensors: Tensor) -> int:
    total = 0
    for tensor in tensors:
        total = zlib.crc32(tensor.contiguous().view(torch.uint8).numpy().data, total)
    return total
