"""The run as one sequence of rows. A row's place in it decides its noise."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from monet_ds.config.data import StreamSection
from monet_ds.data.corpus import Corpus
from monet_ds.data.order.mixer import Mixer
from monet_ds.data.order.passes import SourceOrder
from monet_ds.data.order.seeds import Purpose
from monet_ds.data.sources.catalogue import draw_weights

_CHUNK_ROWS, _CHUNK_ROWS_A_SOURCE = 4096, 64


class Origin(NamedTuple):
    """Where the present mix began: at zero, unless the run was resumed with other sources or weights."""

    place: int
    counts: Sequence[int]


class Draws:
    def __init__(
        self, corpus: Corpus, settings: StreamSection, seed: int, origin: Origin | None = None
    ) -> None:
        self.corpus = corpus
        self.origin = origin or Origin(0, [0] * len(corpus.sources))
        self.orders = [
            SourceOrder(source.name, size, seed, settings.shuffle, settings.skip_ratio)
            for source, size in zip(corpus.sources, corpus.sizes, strict=True)
        ]
        self.pass_sizes = [order.pass_size for order in self.orders]
        keys = [
            np.random.SeedSequence([seed, Purpose.MIXING, order.salt]).generate_state(1, np.uint64)[0]
            for order in self.orders
        ]
        weights = draw_weights(corpus.sources, self.pass_sizes, settings)
        # Sources mixed by size end their passes together anyway. Saying so keeps that true after a change.
        self.cycles = settings.cycle and weights != self.pass_sizes
        self._mixer = Mixer(
            weights,
            self.pass_sizes,
            self.origin.counts,
            keys if settings.mixing == "weighted" else None,
            self.cycles,
        )

    def end_of(self, epochs: int) -> int:
        return self.origin.place - sum(self.origin.counts) + epochs * sum(self.pass_sizes)

    def counts(self, place: int) -> np.ndarray:
        """How many rows each source has given before `place`."""
        return self._mixer.draws(place - self.origin.place, 1)[0]

    def chunks(self, place: int, end: float) -> Iterator[np.ndarray]:
        """The ids of the rows from `place` to `end`, many at a time."""
        most = max(_CHUNK_ROWS, _CHUNK_ROWS_A_SOURCE * len(self.orders))
        while place < end:
            counts, sources = self._mixer.draws(place - self.origin.place, int(min(most, end - place)))
            taken = np.bincount(sources)
            by_source = [
                self.rows(source, int(counts[source]), int(counts[source] + taken[source]))
                for source in taken.nonzero()[0].tolist()
            ]
            rows = np.empty(len(sources), np.int64)
            rows[sources.argsort(kind="stable")] = np.concatenate(by_source)
            yield rows
            place += len(rows)

    def rows(self, source: int, start: int, stop: int) -> np.ndarray:
        return self.corpus.rows_of(source)[self.orders[source].picks(start, stop)]
