"""The order of one source's rows, pass after pass."""

import zlib

import numpy as np

from monet_ds.config.data import UNNAMED
from monet_ds.data.order.permutation import LARGEST_TABLE, ComputedPermutation, shuffled
from monet_ds.data.order.seeds import Purpose


class SourceOrder:
    def __init__(self, name: str, size: int, seed: int, shuffle: bool, skip_ratio: float) -> None:
        self._size, self._seed, self._shuffle = size, seed, shuffle
        # By name, so that adding a source leaves the others as they were.
        self.salt = 0 if name == UNNAMED else zlib.crc32(name.encode(errors="surrogatepass"))
        self.pass_size = min(size, max(1, round(size * (1 - skip_ratio))))
        self._current: tuple[int, np.ndarray | ComputedPermutation] | None = None

    @property
    def skips_rows(self) -> bool:
        return self.pass_size < self._size

    def picks(self, start: int, stop: int) -> np.ndarray:
        """Which of the source's rows its draws `start` to `stop` are."""
        pieces = []
        while start < stop:
            number, offset = divmod(start, self.pass_size)
            count = min(stop - start, self.pass_size - offset)
            if self._shuffle or self.skips_rows:
                pieces.append(self._pass(number)[offset : offset + count])
            else:
                pieces.append(np.arange(offset, offset + count))
            start += count
        return np.concatenate(pieces, dtype=np.int64)

    def _pass(self, number: int) -> np.ndarray | ComputedPermutation:
        if (current := self._current) and current[0] == number:
            return current[1]
        entropy = [self._seed, Purpose.SHUFFLE, number, self.salt]
        order: np.ndarray | ComputedPermutation
        if self._shuffle and self._size > LARGEST_TABLE:
            order = ComputedPermutation(self._size, entropy)
        else:
            order = shuffled(self._size, entropy)[: self.pass_size]
            if not self._shuffle:
                order.sort()
        self._current = (number, order)
        return order
