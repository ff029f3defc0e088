"""From a planned global batch to one rank's share of it: read, decoded and collated."""

import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import numpy as np

from monet_ds.data.corpus import Corpus
from monet_ds.data.index.fetch import RowFetcher
from monet_ds.data.order.dealing import deal
from monet_ds.data.order.planner import Plan
from monet_ds.data.order.seeds import Purpose
from monet_ds.data.reader import Seat
from monet_ds.data.rows import BrokenRow, DroppedRow, Fields, parse_row

Decode = Callable[[Fields, np.random.Generator], Any]

STAGES = ("plan", "read", "decode", "collate")


@dataclass(frozen=True)
class Batch:
    """One rank's share of a step."""

    step: int
    """From 1."""
    rows: list[Any]
    """A row that could not be decoded keeps its slot, as None."""
    sources: list[str]
    locations: list[str]
    modality: str
    key: Any
    """The value of `buckets.by_key` that the rows share."""
    failures: dict[str, str]
    """Why each row that is None failed, by its location."""

    _micro_batches: list[Any] = field(repr=False, compare=False)
    _shares: list[np.ndarray] = field(repr=False, compare=False)
    _plan: Plan = field(repr=False, compare=False)
    _seconds: dict[str, float] = field(repr=False, compare=False)


@dataclass(frozen=True)
class Loader:
    rank: int
    world_size: int
    micro_batch_size: int
    decode: Decode | None = None
    collate: Callable[[Sequence[Any]], Any] | None = None
    """With it, a batch holds micro-batches in place of rows."""
    noise: Purpose = Purpose.TRAINING_NOISE
    decode_seated: Callable[..., Any] | None = None
    """In place of `decode`."""

    def load(self, plan: Plan, plan_seconds: float, corpus: Corpus, fetcher: RowFetcher, seed: int) -> Batch:
        clock, index = [time.perf_counter()], corpus.index
        shares = deal(index.records["length"][plan.rows], self.micro_batch_size, self.rank, self.world_size)
        own = np.concatenate(shares)
        ids = plan.rows[own]
        rows, locations = list(map(parse_row, fetcher.fetch(ids))), index.locations(ids)
        clock.append(time.perf_counter())

        failures: dict[str, str] = {}
        if self.decode:
            decoders = self._seated(plan, own, len(corpus), seed) or [self.decode] * len(own)
            for slot, place in enumerate(plan.places[own].tolist()):
                rng = np.random.default_rng([seed, self.noise, place])
                rows[slot] = decode_or_note(decoders[slot], rows[slot], rng, locations[slot], failures)
        clock.append(time.perf_counter())

        micro_batches = []
        if self.collate:
            for share in shares:
                samples, rows = rows[: len(share)], rows[len(share) :]
                micro_batches.append(self.collate([sample for sample in samples if sample is not None]))
        clock.append(time.perf_counter())

        first = plan.rows[0]
        return Batch(
            step=plan.after.steps,
            rows=rows,
            sources=[corpus.sources[number].name for number in corpus.source_numbers(ids).tolist()],
            locations=locations,
            modality=corpus.sources[int(corpus.source_numbers(first))].modality,
            key=index.keys[index.records["key"][first]] if index.keys else None,
            failures=failures,
            _micro_batches=micro_batches,
            _shares=shares,
            _plan=plan,
            _seconds=dict(zip(STAGES, [plan_seconds, *np.diff(clock).tolist()], strict=True)),
        )

    def _seated(self, plan: Plan, own: np.ndarray, corpus_rows: int, seed: int) -> list[Decode]:
        if self.decode_seated is None:
            return []
        # A held-out set is seated as one batch, so that its noise does not depend on the batch size.
        is_held_out = self.noise == Purpose.EVALUATION_NOISE
        first, rows, slots = (
            (0, corpus_rows, plan.places[own]) if is_held_out else (plan.places[0], len(plan.rows), own)
        )
        rng = np.random.default_rng([seed, Purpose.BATCH_NOISE, self.noise, int(first)])
        numbers, shared_seed = rng.permutation(rows), int(rng.integers(2**63))
        return [
            partial(self.decode_seated, seat=Seat(number, rows, shared_seed, is_held_out))
            for number in numbers[slots].tolist()
        ]


def decode_or_note(
    decode: Decode, fields: Fields, rng: np.random.Generator, location: str, failures: dict[str, str]
) -> Any:
    try:
        sample = decode(fields, rng)
    except BrokenRow as error:
        failures[location] = str(error)
    except DroppedRow as reason:
        failures[location] = f"the row has {reason}"
    except StopIteration as error:  # it would pass for the end of the stream
        raise RuntimeError(f"decoding {location} raised StopIteration") from error
    except Exception as error:
        error.add_note(f"while decoding {location}")
        raise
    else:
        if sample is None:
            raise TypeError(f"decoding {location} returned None. Return a sample, or raise BrokenRow.")
        return sample
    return None
