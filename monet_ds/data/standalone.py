"""Provides the stream as a PyTorch IterableDataset, for use outside the trainer."""

import copy
import itertools
import logging
import operator
import os
import re
from collections.abc import Callable, Generator, Iterator, Mapping
from contextlib import closing
from typing import Any, Self, TypeVar

import torch
import torch.distributed as dist
from pydantic import NonNegativeInt, PositiveInt
from torch.utils.data import IterableDataset, get_worker_info

from monet_ds.config.data import StreamSection
from monet_ds.config.fields import Seed
from monet_ds.config.loader import check_arguments
from monet_ds.data.corpus import open_training
from monet_ds.data.failures import FailureCounter
from monet_ds.data.index.validation import RowRule
from monet_ds.data.loading import Batch, Decode, Loader
from monet_ds.data.order.balancing import MicroBatching
from monet_ds.data.order.planner import Planner, Position, Schedule
from monet_ds.data.order.state import save_state
from monet_ds.data.rows import Fields, Measure
from monet_ds.data.stream import Stream
from monet_ds.utils.errors import UserError

_IS_READ_BY_WORKERS, _STATE_LOADS = range(2)  # These are indices into `StandaloneStream._shared`.

Item = TypeVar("Item")
Checked = TypeVar("Checked", bound="Arguments")

_log = logging.getLogger("monet_ds.data")


class Arguments(StreamSection):
    batch_size: PositiveInt
    seed: Seed
    epochs: PositiveInt | None
    steps: PositiveInt | None
    rank: NonNegativeInt
    world_size: PositiveInt


class StandaloneStream(IterableDataset[Item]):
    """Implements the iteration, state and held-out set that DataStream and MediaStream share."""

    _has_ended: bool
    _failures: FailureCounter
    _state_loads: int
    _shared: torch.Tensor
    """This tensor is shared with DataLoader workers.

    It records whether a worker has read the stream, and how many times a state has been loaded.
    """

    def _open(self, settings: Arguments, rule: RowRule, loader: Loader) -> None:
        corpus = open_training(settings, rule)
        corpus.report_counts("sources", _log.warning if corpus.index.reasons or corpus.notes else _log.info)
        training, self._held_out = corpus.split(settings.holdout)
        schedule = Schedule(settings.seed, settings.batch_size, settings.epochs, settings.steps)
        self._use(Stream(Planner(training, settings, schedule), loader))

    def _batches(self) -> Generator[Batch, None, None]:
        """Continues after the last batch yielded. Once a loop has reached the end, the next loop restarts."""
        stream, worker = self._stream, get_worker_info()
        if self._has_ended:
            self._has_ended = False
            stream.rewind()
        batches: Any
        if worker is None:
            batches = stream.batches()
        else:
            if self._shared[_STATE_LOADS] != self._state_loads:
                raise UserError("A state was loaded after these workers had started. Make a new DataLoader.")
            self._shared[_IS_READ_BY_WORKERS] = 1
            plans = stream.planner.plans(stream.position)
            batches = stream.prefetch(itertools.islice(plans, worker.id, None, worker.num_workers))
        with closing(batches):
            for batch in batches:
                self._failures.note(batch.failures)
                yield batch
        self._has_ended = worker is None

    def __len__(self) -> int:
        """Returns the number of steps in the whole stream, which is the same on every rank."""
        length = self._stream.planner.total_steps(self._stream.position)
        if length is None:
            raise TypeError("This stream has no end. Give it epochs, steps or max_samples.")
        return length

    def __bool__(self) -> bool:
        return True  # Otherwise Python would call `__len__`, which raises for an endless stream.

    def _state_after(self, after: Batch | None) -> dict[str, Any]:
        if after is None and self._shared[_IS_READ_BY_WORKERS]:
            raise UserError(
                "A DataLoader's workers read copies of this stream, so it cannot know what you consumed. "
                "Call state_dict(after=batch) with the last batch that you used."
            )
        position: Position = self._stream.position if after is None else after._plan.after
        return save_state(self._stream.planner, position)

    def load_state_dict(self, state: Mapping[str, Any], *, allow_changes: bool = False) -> None:
        self._stream.load_state_dict(state, allow_changes)
        self._has_ended, self._state_loads = False, self._state_loads + 1
        self._shared[_IS_READ_BY_WORKERS], self._shared[_STATE_LOADS] = 0, self._state_loads

    def held_out(self) -> Self:
        """Returns a stream of the held-out rows, which yields each once, in order and with fixed noise."""
        if self._held_out is None:
            raise UserError("This stream holds no rows out. Pass holdout, such as 0.01 or 500.")
        planner, held_out = self._stream.planner, copy.copy(self)
        held_out._use(
            Stream.held_out(self._held_out, planner.settings, planner.schedule, self._stream.loader)
        )
        held_out._held_out = None
        return held_out

    def close(self) -> None:
        """Stops the threads of an unfinished loop. Leaving a `for` loop does so too."""
        self._stream.close()

    def _use(self, stream: Stream) -> None:
        planner = stream.planner
        self._stream, self._has_ended = stream, False
        self._failures = FailureCounter(planner.settings.max_failed_rows, len(planner.corpus), _log.warning)
        self._state_loads, self._shared = 0, torch.zeros(2, dtype=torch.int64, device="cpu").share_memory_()


class DataStream(StandaloneStream[Batch]):
    """Yields this rank's share of each global batch of `batch_size` rows. See docs/data.md.

    - `sources` and `options` are the config's `data.train` and its other `data.*` keys.
    - The rank comes from torch's process group, or else from `RANK` and `WORLD_SIZE`.
    - `steps` overrides `epochs`. With neither, a cycling stream has no end. A second loop repeats the order.
    - `decode(row, rng)` runs in threads, with a NumPy generator that belongs to the row's place in the run.
    - `measure(row)` gives a row's length at indexing. Change `measure_version` along with it.
    - Both may raise `BrokenRow` or `DroppedRow`. If `decode` does, the batch holds None for that row.
    - A `Batch` has `step`, `modality`, `key`, `rows`, `sources`, `locations` and `failures`.

    `load_state_dict` refuses changed rows or options. With `allow_changes=True` each source goes on where it
    was, unless its rows, the seed, `shuffle`, `skip_ratio` or `holdout` changed.

    If `decode` holds the GIL, use `DataLoader(stream, batch_size=None, num_workers=N)`, and save with
    `state_dict(after=batch)`. Persistent workers refuse a state that is loaded later.
    """

    def __init__(
        self,
        sources: Any = None,
        *,
        batch_size: int,
        seed: int = 42,
        epochs: int | None = 1,
        steps: int | None = None,
        rank: int | None = None,
        world_size: int | None = None,
        decode: Decode | None = None,
        measure: Callable[[Fields], int] | None = None,
        measure_version: str | None = None,
        **options: Any,
    ) -> None:
        named = {"train": sources, "batch_size": batch_size, "seed": seed, "epochs": epochs, "steps": steps}
        settings = checked_arguments(Arguments, named | options, rank, world_size)
        if (measure is None) != (measure_version is None):
            raise UserError("Pass measure and measure_version together. The index is stored under that name.")
        measure_row = None if measure is None else lambda fields: Measure(operator.index(measure(fields)))
        rule = RowRule(measure_row, repr(measure_version), settings.buckets.by_key)
        self._open(
            settings,
            rule,
            Loader(settings.rank, settings.world_size, MicroBatching(settings.batch_size), decode),
        )

    def __iter__(self) -> Iterator[Batch]:
        return self._batches()

    def state_dict(self, after: Batch | None = None) -> dict[str, Any]:
        """Returns the position after the last batch yielded, or after the batch `after`.

        The state is plain JSON, and is the same on all ranks. It grows by about 20 bytes for each row that
        waits in a bucket.
        """
        return self._state_after(after)


def checked_arguments(
    schema: type[Checked], arguments: dict[str, Any], rank: int | None, world_size: int | None
) -> Checked:
    """Validates a stream's arguments. By default, the rank and world size come from the launcher."""
    if rank is None and world_size is None:
        rank, world_size = _default_rank_and_world_size()
    elif rank is None or world_size is None:
        raise UserError("Pass rank and world_size together, or neither to take the launcher's.")
    try:
        settings = check_arguments(schema, {"rank": rank, "world_size": world_size} | arguments)
    except UserError as error:
        # The config's key `train` is the argument `sources` here.
        raise UserError(re.sub(r"(?<![\w./])(data\.)?train\b(?=[.: ])", "sources", str(error))) from None
    if settings.rank >= settings.world_size:
        raise UserError(f"rank ({rank}) must be below world_size ({world_size}).")
    return settings


def _default_rank_and_world_size() -> tuple[int, int]:
    if dist.is_available() and dist.is_initialized():
        return dist.get_rank(), dist.get_world_size()
    return int(os.environ.get("RANK", "0")), int(os.environ.get("WORLD_SIZE", "1"))
