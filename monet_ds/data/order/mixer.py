"""Which source each draw comes from.

A source of weight w has its j-th row due at time (j + u) / w, with u seeded in (0, 1), and rows are drawn
as they fall due. So the mix is right to within a row or two at every moment, sources weighted by their
sizes all end an epoch together, and any draw can be found without replaying those before it.
"""

import math
from collections.abc import Sequence

import numpy as np

from monet_ds.data.order.permutation import scramble


class Mixer:
    def __init__(
        self,
        weights: Sequence[float],
        pass_sizes: Sequence[int],
        starts: Sequence[int],
        keys: Sequence[int] | None,
        cycle: bool,
    ) -> None:
        """`starts` is how many rows each source gave before draw 0. Without `keys`, they take turns.

        Unless they `cycle`, a source that ends its pass waits until all have.
        """
        self._weights = np.ldexp(weights, -math.frexp(max(weights))[1]).clip(min=1e-100)  # scaled exactly
        self._sizes, self._starts = np.array(pass_sizes, np.int64), np.array(starts, np.int64)
        self._keys = None if keys is None else np.array(keys, np.uint64)
        self._cycle = cycle

    def draws(self, first: int, most: int) -> tuple[np.ndarray, np.ndarray]:
        """How many rows each source has given before draw `first`, and the sources of 1 to `most` draws."""
        starts, quotas, first = self._round(first)
        count, spare = int(min(most, quotas.sum() - first)), len(starts) + 1
        # Every row before `low` falls due before draw `first`, and none from `high` on before the last.
        low = (np.floor(self._weights * self._time(first - spare, quotas)) - 1).clip(0, quotas)
        high = (np.ceil(self._weights * self._time(first + count + spare, quotas)) + 1).clip(0, quotas)
        low, spans = low.astype(np.int64), (high - low).astype(np.int64)

        sources = np.repeat(np.arange(len(starts)), spans)
        steps = np.arange(len(sources)) + np.repeat(low - (spans.cumsum() - spans), spans)
        times = (steps + self._jitter(sources, starts[sources] + steps)) / self._weights[sources]
        due, before = sources[times.argsort(kind="stable")], first - int(low.sum())
        return starts + low + np.bincount(due[:before], minlength=len(starts)), due[before : before + count]

    def _round(self, draw: int) -> tuple[np.ndarray, np.ndarray, int]:
        """Each source's start and quota in the round that holds `draw`, and the draw's place in it."""
        if self._cycle:
            return self._starts, np.full(len(self._starts), np.inf), draw
        # The first round is what is left of the one that was under way at `starts`.
        passes, offsets = np.divmod(self._starts, self._sizes.clip(min=1))
        has_ended = (offsets == 0) & (passes > max(0, (passes - (offsets == 0)).max()))
        rest = np.where(has_ended, 0, self._sizes - offsets)
        if draw < rest.sum():
            return self._starts, rest, draw
        rounds, draw = divmod(draw - int(rest.sum()), int(self._sizes.sum()))
        return self._starts + rest + rounds * self._sizes, self._sizes, draw

    def _time(self, draws: int, quotas: np.ndarray) -> float:
        """When `draws` rows would have fallen due, if rows flowed evenly until each quota ran out."""
        by_end = (quotas / self._weights).argsort()
        spent = np.concatenate([[0], quotas[by_end].cumsum()[:-1]])
        flowing = self._weights[by_end][::-1].cumsum()[::-1]
        return float(((draws - spent) / flowing).max())

    def _jitter(self, sources: np.ndarray, positions: np.ndarray) -> np.ndarray:
        if self._keys is None:
            return (sources + 0.5) / len(self._weights)
        # Few bits, so that rounding cannot carry a row past the end of its epoch.
        return ((scramble(positions, self._keys[sources]) >> np.uint64(48)) + 0.5) / 2**16
