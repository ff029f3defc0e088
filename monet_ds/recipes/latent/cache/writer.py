"""Collecting rows into shards, which a thread writes while the next are computed."""

import time
from concurrent.futures import Future, ThreadPoolExecutor

from torch import Tensor

from monet_ds.recipes.latent.cache.store import RowId, TeacherCache

SHARD_BYTES = 512 * 2**20
SHARD_SECONDS = 120
"""The most work that a killed rank loses."""


class ShardWriter:
    def __init__(self, cache: TeacherCache, origin: str) -> None:
        self._cache, self._origin = cache, origin
        self._thread = ThreadPoolExecutor(1, "monet-ds-shards")
        self._under_way: Future[None] | None = None
        self._start_shard()

    def add(self, row: RowId, targets: Tensor) -> None:
        self._rows[row] = targets
        self._bytes += targets.nbytes
        if self._bytes >= SHARD_BYTES or time.monotonic() - self._started >= SHARD_SECONDS:
            self._hand_over()

    def close(self) -> None:
        try:
            self._hand_over()
            self._wait()
        finally:
            self._thread.shutdown()

    def _start_shard(self) -> None:
        self._rows: dict[RowId, Tensor] = {}
        self._bytes, self._started = 0, time.monotonic()

    def _hand_over(self) -> None:
        """Waiting for the shard before keeps no more than two in memory."""
        self._wait()
        if self._rows:
            self._under_way = self._thread.submit(self._cache.write_shard, self._rows, self._origin)
        self._start_shard()

    def _wait(self) -> None:
        under_way, self._under_way = self._under_way, None
        if under_way:
            under_way.result()
