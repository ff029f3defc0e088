"""Derives the row rule, loader and schedule from a run config, for both training and the data commands."""

import itertools
from collections.abc import Iterator
from functools import partial
from typing import Any

import numpy as np

from monet_ds.config.schema import RunConfig
from monet_ds.data.index.fetch import RowFetcher
from monet_ds.data.index.table import Index
from monet_ds.data.index.validation import RowRule
from monet_ds.data.loading import Loader, try_decode
from monet_ds.data.media.loading import MediaLoader
from monet_ds.data.media.reader import MediaReader
from monet_ds.data.order.balancing import MicroBatching
from monet_ds.data.order.planner import Schedule
from monet_ds.data.reader import RowReader

AnyReader = RowReader | MediaReader


def rule_of(config: RunConfig, reader: AnyReader) -> RowRule:
    if isinstance(reader, MediaReader):
        return reader._samples.rule
    return RowRule(
        reader.measure, reader.fingerprint, config.data.buckets.by_key, advice=getattr(reader, "advice", {})
    )


def micro_batching_of(config: RunConfig, reader: AnyReader) -> MicroBatching:
    train = config.train
    return MicroBatching(train.micro_batch_size, train.micro_batch_tokens, getattr(reader, "shortest_row", 0))


def loader_of(reader: AnyReader, rank: int, world_size: int, batching: MicroBatching) -> Loader:
    if isinstance(reader, MediaReader):
        return MediaLoader(rank, world_size, batching, collate=reader.collate, samples=reader._samples)
    in_batch = getattr(reader, "decode_in_batch", None)
    return Loader(rank, world_size, batching, reader.decode, reader.collate, decode_in_batch=in_batch)


def decode_rows(
    reader: AnyReader, index: Index, fetcher: RowFetcher, ids: np.ndarray, failures: dict[str, str]
) -> Iterator[Any]:
    """Decodes rows outside any stream and without model weights. It yields None for a row that fails."""
    rows = (fields for row in ids[:, None] for fields in fetcher.parsed(row))
    if isinstance(reader, MediaReader):
        samples = reader._samples
        clips = (
            samples.clip(fields, *sample) for fields, sample in zip(rows, index.samples(ids), strict=True)
        )
        decoders = (partial(samples.supplier.decode, clip) for clip in clips)
    else:
        rngs = map(np.random.default_rng, itertools.count())
        decoders = (partial(reader.decode, fields, rng) for fields, rng in zip(rows, rngs, strict=False))
    for decode, location in zip(decoders, index.locations(ids), strict=True):
        yield try_decode(decode, location, failures)


def schedule_of(config: RunConfig) -> Schedule:
    return Schedule(config.seed, config.train.global_batch_size, config.epochs, config.max_batches)
