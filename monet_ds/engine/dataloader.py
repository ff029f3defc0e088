"""Adapts the data stream to the training loop, so that all ranks get each step's rows or fail together."""

import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, get_args

import numpy as np

from monet_ds import distributed
from monet_ds.config.data import OVERFIT_ROWS, UNNAMED, Split
from monet_ds.config.schema import RunConfig
from monet_ds.data import loading
from monet_ds.data.conversations.keys import UnusableMedia
from monet_ds.data.corpus import Corpus, open_held_out, open_training
from monet_ds.data.failures import FailureCounter
from monet_ds.data.index.validation import RowRule
from monet_ds.data.loading import Loader
from monet_ds.data.notes import CORRECTED
from monet_ds.data.order.balancing import MicroBatching
from monet_ds.data.order.planner import Planner
from monet_ds.data.order.state import after_corrections, changes_since
from monet_ds.data.rows import DroppedRow, Fields, Measure
from monet_ds.data.run_data import AnyReader, loader_of, micro_batching_of, rule_of, schedule_of
from monet_ds.data.stream import Stream
from monet_ds.engine.recipe import Batch
from monet_ds.engine.run_folder import RunFolder
from monet_ds.utils.errors import UserError
from monet_ds.utils.hashing import digest
from monet_ds.utils.progress import say
from monet_ds.utils.versions import ROW_RULES

_CYCLE_ALL_ROWS: dict[str, Any] = {
    "cycle": True,
    "skip_ratio": 0.0,
    "max_samples": None,
    "modality_weights": {},
}

_MAX_ROWS_NAMED = 8


class LoadingFailed(UserError):
    """Reports that a step's rows could not be read. Every rank raises it, and the run can still be saved."""

    @classmethod
    def caused_by(cls, error: UserError) -> "LoadingFailed":
        failure = cls(str(error))
        failure.exit_code = error.exit_code
        return failure


class RankDataLoader:
    """Gives this rank its micro-batches step by step, and counts the rows that fail to decode.

    A subclass may make the micro-batches with the model, as reinforcement learning does.
    """

    generation_seconds_a_step = 0.0
    """This is the mean time that making the micro-batches with the model has added to a step."""

    def __init__(self, stream: Stream) -> None:
        planner = stream.planner
        self.stream = stream
        self.own_rows: list[np.ndarray] = []
        """Holds the row ids of each of this rank's micro-batches in the last step."""
        self._failures = FailureCounter(planner.settings.max_failed_rows, len(planner.corpus), say)
        self._batches: Iterator[loading.Batch] | None = None
        self._rows = np.empty(0, np.int64)
        self._loading_metrics: dict[str, float] = {}

    @property
    def corpus(self) -> Corpus:
        return self.stream.planner.corpus

    @property
    def total_steps(self) -> int:
        total = self.stream.planner.total_steps(self.stream.position)
        assert total is not None
        return total

    @property
    def epochs_done(self) -> int:
        planner = self.stream.planner
        return int(planner.consumed(self.stream.position).sum()) // sum(planner.draws.pass_sizes)

    @property
    def lengths(self) -> list[int]:
        """Returns the lengths of the last step's rows, on all ranks."""
        return self.corpus.index.records["length"][self._rows].tolist()

    @property
    def failed_rows(self) -> set[str]:
        return self._failures.locations

    @property
    def content(self) -> str:
        """Returns a hash of the rows that does not depend on where their files are."""
        files = self.corpus.index.files
        columns = [file.columns for file in files if file.columns]
        return digest(len(self.corpus), [(file.content, file.validity) for file in files], *columns)

    def attach(self, model: Any) -> None:
        """Receives the model, before any weights of a checkpoint are loaded into it."""

    def prepare(self, is_stopping: Callable[[], bool] = lambda: False) -> bool:
        """Works towards the next step, and returns whether it is ready. Every rank must call this.

        Long work is given up once `is_stopping` returns true on any rank.
        """
        return True

    def next(self) -> list[Batch]:
        """Returns this rank's micro-batches for the next step.

        If no row of the step can be decoded, every rank gets an empty list.
        """
        batch = self.next_global_batch()
        return batch._micro_batches if batch else []

    def next_global_batch(self) -> loading.Batch | None:
        """Returns this rank's share of the stream's next batch, or None if no rank can decode a row of it."""
        self._batches = self._batches or self.stream.batches()
        ready, started = self.stream.ready, time.perf_counter()
        position = self.stream.position
        try:
            with distributed.failing_together(may_be_slow=False):
                batch = next(self._batches)
                waited = time.perf_counter() - started
        except UserError as error:
            self.stream.position = position  # The ranks that could read their rows have moved on.
            raise LoadingFailed.caused_by(error) from error
        self._rows = batch._plan.rows
        self.own_rows = [self._rows[share] for share in batch._shares]

        # The slowest rank sets the pace, so its figures are logged. Negating `ready` gives its minimum.
        max_failures, minus_ready, *seconds = distributed.all_reduce_max_each(
            [len(batch.failures), -ready, waited, *batch._seconds.values()]
        )
        self._loading_metrics = {
            "data/batches_ready": int(-minus_ready),
            **{
                f"data/{stage}_seconds": value
                for stage, value in zip(("wait", *batch._seconds), seconds, strict=True)
            },
        }
        if not max_failures:
            return batch
        outcomes = distributed.all_gather_object(
            (batch.failures, set(batch.locations) == set(batch.failures))
        )
        for failures, _ in outcomes:
            self._failures.note(failures)
        return None if all(all_failed for _, all_failed in outcomes) else batch

    def metrics(self) -> dict[str, float]:
        """Returns the last step's data metrics. Source shares, failed rows and the epoch are cumulative."""
        planner, position = self.stream.planner, self.stream.position
        consumed = planner.consumed(position).tolist()
        total, shares = sum(consumed), zip(planner.corpus.sources, consumed, strict=True)
        return {
            **self._loading_metrics,
            "data/tokens": sum(self.lengths),
            **(
                {"data/micro_batches": len(self.own_rows)} if self.stream.loader.micro_batching.tokens else {}
            ),
            "data/rows_in_buckets": sum(length for _, length in position.buckets),
            "data/failed_rows": len(self._failures),
            "data/epoch": total / sum(planner.draws.pass_sizes),
            **{f"data/share/{source.name}": rows / total for source, rows in shares},
        }

    def take_replies(self) -> list[dict[str, Any]]:
        """Returns any of the model's replies that are to be logged with the last step."""
        return []

    def locations(self, rows: np.ndarray) -> list[str]:
        return self.corpus.index.locations(rows)

    def name_rows(self, suspects: Sequence[np.ndarray]) -> str:
        """Formats the locations of all ranks' `suspects` or, if there are none, of the last step's rows.

        Every rank must call this.
        """
        suspect_ids = [
            ids
            for rank_suspects in distributed.all_gather_object(list(suspects))
            for ids in rank_suspects
            if len(ids)
        ]
        rows = np.unique(np.concatenate(suspect_ids or [self._rows]))
        more = len(rows) - _MAX_ROWS_NAMED
        return ", ".join(self.locations(rows[:_MAX_ROWS_NAMED])) + f" and {more} more" * (more > 0)

    def state_dict(self) -> dict[str, Any]:
        return {"stream": self.stream.state_dict(), "failed_rows": sorted(self.failed_rows)}

    def files_to_save(self) -> dict[str, Any]:
        """Returns, by file name, the part of the state that is too large for a checkpoint's manifest."""
        return {}

    def load_files(self, folder: Path) -> None:
        """Reads those files from a checkpoint, after `load_state_dict`."""

    def changes_since(self, state: Mapping[str, Any]) -> list[str]:
        return changes_since(state["stream"], self.stream.planner)

    def corrections(self) -> list[str]:
        """Returns a line on the rows that are kept, but that the first release read differently."""
        counted = self.corpus.index.notes.get(CORRECTED)
        return (
            [f"rows that are now read differently: {counted.count} (first: {counted.first})"]
            if counted
            else []
        )

    def after_corrections(self, state: Mapping[str, Any]) -> tuple[dict[str, Any], list[str]]:
        """Adapts a state that was saved under older rules for reading rows, and says what has changed."""
        stream, notes = after_corrections(state["stream"], self.stream.planner)
        return {**state, "stream": stream}, self.corrections() + notes

    def load_state_dict(self, state: Mapping[str, Any]) -> list[str]:
        """Restores the position even if the data changed, and returns the warnings."""
        notes: list[str] = []
        self.stream.load_state_dict(state["stream"], allow_changes=True, warn=notes.append)
        self._batches = None
        # An earlier failed row still counts only if its file is at the same path.
        paths = tuple(file.path for file in self.corpus.index.files)
        self._failures.locations = {row for row in state["failed_rows"] if row.startswith(paths)}
        return notes

    def rewind(self) -> None:
        self.stream.rewind()
        self._batches = None

    def close(self) -> None:
        self.stream.close()
        self._batches = None


Sets = dict[str, RankDataLoader]
"""Holds the held-out sets of one split, by name."""


def open_dataloaders(
    config: RunConfig, reader: AnyReader, longest_only: bool = False
) -> tuple[RankDataLoader, dict[Split, Sets]]:
    data, schedule = config.data_in_use, schedule_of(config)
    corpus, held_out = _open_training(config, reader)
    if corpus.problems:
        raise UserError("\n".join(corpus.problems))
    loader = _loader(reader, micro_batching_of(config, reader))
    if longest_only:  # The longest rows form a single source, which is cycled.
        data = data.model_copy(update=_CYCLE_ALL_ROWS)
    training = _checked_dataloader(
        Stream(Planner(_limited(corpus, config, longest_only), data, schedule), loader)
    )
    if training.total_steps < (schedule.steps or 0):
        cause = (
            "data.max_samples" if training.stream.planner.end == data.max_samples else "data.cycle = false"
        )
        steps = config.steps_from(training.total_steps)
        say(f"With {cause}, the rows end after {steps} steps, before train.max_steps.")
    if config.mode != "train":
        return training, {split: {} for split in get_args(Split)}
    return training, {
        split: _open_sets(config, reader, split, corpus, held_out, longest_only) for split in get_args(Split)
    }


def open_sets(config: RunConfig, reader: AnyReader, split: Split) -> Sets:
    """Opens a split's sets. It opens the training rows only if the split is held out from them."""
    is_held_out = split == "eval" and config.data.scores_from_train
    return _open_sets(config, reader, split, *_open_training(config, reader) if is_held_out else (None, None))


def open_corpora(config: RunConfig, reader: AnyReader) -> list[Corpus]:
    """Returns every corpus that the run could read: for training or, in test mode, for scoring."""
    if config.mode == "test":
        return corpora_of(None, *(open_sets(config, reader, split) for split in get_args(Split)))
    dataloader, held_out = open_dataloaders(config, reader)
    return corpora_of(dataloader, *held_out.values())


def corpora_of(training: RankDataLoader | None, *sets: Mapping[str, RankDataLoader]) -> list[Corpus]:
    return [
        dataloader.corpus
        for dataloader in (
            training,
            *(dataloader for split_sets in sets for dataloader in split_sets.values()),
        )
        if dataloader
    ]


def rule_in_run(config: RunConfig, reader: AnyReader) -> RowRule:
    """Returns the rule for the run's rows.

    The first release trained on rows without the media that it could not use. A run that it began drops such
    rows, where a new run would stop.
    """
    rule, folder = rule_of(config, reader), RunFolder(config.run_dir)
    is_old = distributed.run_on_rank0(
        lambda: folder.first_row_rules() < ROW_RULES and any(folder.checkpoints.glob("step-*"))
    )
    if not (is_old and (measure := rule.measure)):
        return rule

    def dropping_unusable(fields: Fields) -> Measure:
        try:
            return measure(fields)
        except UnusableMedia as error:
            raise DroppedRow(error.reason) from error

    return replace(
        rule, measure=dropping_unusable, fingerprint=digest(rule.fingerprint, "drops unusable media")
    )


def _open_training(config: RunConfig, reader: AnyReader) -> tuple[Corpus, Corpus | None]:
    data = config.data_in_use
    name = f"data.{config.mode if data.train is not config.data.train else 'train'}"
    rule = rule_in_run(config, reader)
    with distributed.failing_together():
        corpus, held_out = open_training(data, rule).report_counts(name, say).split(data.holdout)
    if data.overfit:
        corpus = corpus.first(-(-OVERFIT_ROWS // len(corpus.sources)))
        say(f"data.overfit: only {len(corpus)} of these rows are trained on, and they stand in for data.eval")
        return corpus, corpus
    if held_out:
        say(f"data.holdout: {len(held_out)} of these rows are held out")
    return corpus, held_out


def _open_sets(
    config: RunConfig,
    reader: AnyReader,
    split: Split,
    training: Corpus | None,
    held_out: Corpus | None,
    longest_only: bool = False,
) -> Sets:
    data, corpora = config.data, {UNNAMED: held_out} if held_out and split == "eval" else {}
    rule = rule_in_run(config, reader)
    with distributed.failing_together():
        for name, source in sorted({} if corpora else getattr(data, split).items()):
            single_set = data.model_copy(update={split: {name: source}})
            label = f"data.{split}" + f".{name}" * (name != UNNAMED)
            corpora[name] = open_held_out(single_set, split, rule, training).report_counts(label, say)
    loader = _loader(reader, MicroBatching(1) if config.eval.save_rows else micro_batching_of(config, reader))
    return {
        name: _checked_dataloader(
            Stream.held_out(_limited(corpus, config, longest_only), data, schedule_of(config), loader)
        )
        for name, corpus in corpora.items()
    }


def _limited(corpus: Corpus, config: RunConfig, longest_only: bool) -> Corpus:
    """Keeps only the longest rows for a smoke test (a short trial run), or the first for a debug run."""
    if longest_only:
        return corpus.longest(config.train.global_batch_size)
    return corpus.first(config.debug_rows) if config.debug else corpus


def _loader(reader: AnyReader, batching: MicroBatching) -> Loader:
    return loader_of(reader, distributed.rank(), distributed.world_size(), batching)


def _checked_dataloader(stream: Stream) -> RankDataLoader:
    """Wraps the stream, after checking that this rank sees the same data as rank 0.

    Each rank plans its batches independently, so nodes with different copies of the data would diverge or
    hang.
    """
    local_lengths = stream.planner.corpus.index.lengths_digest
    state, lengths = distributed.broadcast_object((stream.state_dict(), local_lengths))
    with distributed.failing_together():
        changes = changes_since(state, stream.planner)
        if changes or lengths != local_lengths:
            heading = (
                f"Rank {distributed.rank()} and rank 0 see different data. Give all nodes the same files:"
            )
            raise UserError("\n  ".join([heading, *(changes or ["the rows' lengths differ"])]))
    return RankDataLoader(stream)
