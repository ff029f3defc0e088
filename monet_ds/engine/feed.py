"""The data stream as the loop uses it: all ranks get each step together, or all fail together."""

import time
from collections.abc import Iterator

import numpy as np

from monet_ds import distributed
from monet_ds.config.schema import RunConfig
from monet_ds.data import loading
from monet_ds.data.corpus import open_held_out, open_training
from monet_ds.data.failures import FailureTally
from monet_ds.data.loading import STAGES, Loader
from monet_ds.data.order.planner import Planner
from monet_ds.data.order.state import changes_since
from monet_ds.data.reader import RowReader
from monet_ds.data.run_data import rule_of, schedule_of
from monet_ds.data.stream import Stream
from monet_ds.engine.recipe import Batch
from monet_ds.errors import UserError
from monet_ds.progress import say

_MOST_ROWS_NAMED = 8


class Feed:
    def __init__(self, stream: Stream) -> None:
        planner = stream.planner
        total_steps = planner.total_steps(stream.position)
        assert total_steps is not None
        self.stream, self.total_steps = stream, total_steps
        self._failures = FailureTally(planner.settings.max_failed_rows, len(planner.corpus), say)
        self._batches: Iterator[loading.Batch] | None = None
        self._rows = np.empty(0, np.int64)
        self._measured: dict[str, float] = {}

    def next(self) -> list[Batch]:
        """This rank's micro-batches of the next step. No rank gets any if none of its rows decodes."""
        self._batches = self._batches or self.stream.batches()
        ready, started = self.stream.ready, time.perf_counter()
        with distributed.failing_together():
            batch = next(self._batches)
            waited = time.perf_counter() - started
        self._rows = batch._plan.rows

        # The slowest rank sets the pace, so its figures are the ones to log.
        failed, minus_ready, *seconds = distributed.largest_over_ranks(
            [len(batch.failures), -ready, waited, *batch._seconds.values()]
        )
        self._measured = {
            "data/batches_ready": int(-minus_ready),
            **{
                f"data/{stage}_seconds": value
                for stage, value in zip(("wait", *STAGES), seconds, strict=True)
            },
        }
        if not failed:
            return batch._micro_batches
        outcomes = distributed.from_every_rank((batch.failures, set(batch.locations) == set(batch.failures)))
        for failures, _ in outcomes:
            self._failures.note(failures)
        return [] if all(lost_all for _, lost_all in outcomes) else batch._micro_batches

    def metrics(self) -> dict[str, float]:
        """Of the last step. Shares and counts are those of the run so far."""
        planner, position = self.stream.planner, self.stream.position
        consumed = planner.consumed(position).tolist()
        total, shares = sum(consumed), zip(planner.corpus.sources, consumed, strict=True)
        return {
            **self._measured,
            "data/rows_in_buckets": sum(length for _, length in position.buckets),
            "data/failed_rows": len(self._failures),
            "data/epoch": total / sum(planner.draws.pass_sizes),
            **{f"data/share/{source.name}": rows / total for source, rows in shares},
        }

    def locations(self) -> str:
        """Of the last step's rows, on all ranks."""
        named = ", ".join(self.stream.planner.corpus.index.locations(self._rows[:_MOST_ROWS_NAMED]))
        more = len(self._rows) - _MOST_ROWS_NAMED
        return named + f" and {more} more" * (more > 0)

    def rewind(self) -> None:
        self.stream.rewind()
        self._batches = None

    def close(self) -> None:
        self.stream.close()
        self._batches = None


def open_feeds(config: RunConfig, reader: RowReader) -> tuple[Feed, Feed | None]:
    """The training rows and the held-out ones. Threads start only with the first batch."""
    data, rule, schedule = config.data, rule_of(config, reader), schedule_of(config)
    loader = Loader(
        distributed.rank(),
        distributed.world_size(),
        config.train.micro_batch_size,
        reader.decode,
        reader.collate,
    )
    with distributed.failing_together():
        corpus, held_out = open_training(data, rule).announced("data.train", say).split(data.holdout)
        if held_out:
            say(f"data.holdout: {len(held_out)} of these rows are held out")
        if data.eval:
            held_out = open_held_out(data, rule, corpus).announced("data.eval", say)
    training = _agreed(Stream(Planner(corpus, data, schedule), loader))
    if training.total_steps < (schedule.steps or 0):
        cause = (
            "data.max_samples" if training.stream.planner.end == data.max_samples else "data.cycle = false"
        )
        say(f"With {cause}, the rows end after {training.total_steps} steps, before train.max_steps.")
    return training, _agreed(Stream.held_out(held_out, data, schedule, loader)) if held_out else None


def _agreed(stream: Stream) -> Feed:
    """Ranks plan on their own, so nodes with different copies of the data would part ways, or hang."""
    own_lengths = stream.planner.corpus.index.lengths_digest
    state, lengths = distributed.from_first_rank((stream.state_dict(), own_lengths))
    with distributed.failing_together():
        changes = changes_since(state, stream.planner)
        if changes or lengths != own_lengths:
            heading = f"Rank {distributed.rank()} sees other data than rank 0. Give all nodes the same files:"
            raise UserError("\n  ".join([heading, *(changes or ["the rows' lengths differ"])]))
    return Feed(stream)
