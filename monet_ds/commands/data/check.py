"""Implements `monet-ds data check`, which reports how a run would use its rows."""

from collections import deque
from collections.abc import Sequence
from contextlib import closing
from typing import Any, get_args

import numpy as np

from monet_ds.config.data import Split
from monet_ds.config.schema import RunConfig
from monet_ds.data.corpus import Corpus, open_held_out, open_training
from monet_ds.data.index.fetch import RowFetcher
from monet_ds.data.notes import key_in
from monet_ds.data.order.planner import Planner, Position
from monet_ds.data.pool import default_workers, in_parallel
from monet_ds.data.run_data import AnyReader, decode_rows, rule_of, schedule_of
from monet_ds.utils.errors import UserError
from monet_ds.utils.progress import side_progress

REPORT_VERSION = 1

_PERCENTILES = {"min": 0, "p50": 50, "p90": 90, "p99": 99, "max": 100}
_ROWS_PER_TASK = 256
_MAX_PLANNED_ROWS = 10**8

Report = dict[str, Any]


def check_data(config: RunConfig, reader: AnyReader) -> Report:
    """Returns the report that docs/data.md describes. Its `problems` lists whatever would stop the run."""
    data, rule, problems = config.data_in_use, rule_of(config, reader), list[str]()
    corpus = open_training(data, rule, read_all=True)
    report = {"version": REPORT_VERSION, **_describe("data.train", corpus, config, reader, problems)}
    problems += corpus.problems
    if all(corpus.sizes):
        try:
            training, held_out = corpus.split(data.holdout)
        except UserError as error:
            problems.append(str(error))
        else:
            report |= {"held_out": len(held_out or ()), **_mix(Planner(training, data, schedule_of(config)))}
            report["steps"] = config.steps_from(report["steps"])
    for split in get_args(Split):
        if getattr(data, split):
            held_out = open_held_out(data, split, rule, corpus, read_all=True)
            report[split] = _describe(f"data.{split}", held_out, config, reader, problems)
    return report | {"problems": problems}


def _describe(name: str, corpus: Corpus, config: RunConfig, reader: AnyReader, problems: list[str]) -> Report:
    """Returns the report on one corpus, and appends that corpus's problems to `problems`."""
    index, data = corpus.index, config.data
    failures = _decode_all(corpus, reader, data.index_workers or default_workers())
    if index.broken > data.max_broken_rows:
        first = next(reason.examples[0] for reason in index.reasons if reason.is_broken)
        problems.append(
            f"{first['location']}: {first['message']}.\nBroken rows in {name}: {index.broken}. Fix them, or "
            f"skip them with data.max_broken_rows={index.broken}."
        )
    elif 0 in corpus.sizes:
        problems.append(f"Source '{corpus.sources[corpus.sizes.index(0)].name}' in {name} has no usable row.")
    if len(failures) > data.max_failed_rows or 0 < len(failures) == len(corpus):
        problems.append(
            f"Rows in {name} that cannot be decoded: {len(failures)} of {len(corpus)}, where "
            f"data.max_failed_rows is {data.max_failed_rows}. Fix them."
        )
    lengths = index.records["length"][corpus.selection.values]
    percentiles: Any = (
        np.percentile(lengths, list(_PERCENTILES.values()), method="inverted_cdf") if len(corpus) else []
    )
    return {
        "kept": len(corpus),
        "dropped": sum(reason.count for reason in index.reasons),
        "broken": index.broken,
        "missing_images": sum(reason.count for reason in index.reasons if reason.reason == "a missing image"),
        "reasons": [reason.model_dump() for reason in index.reasons],
        "all_dropped": str(index.rejected_listing),
        "undecodable": [{"location": location, "message": message} for location, message in failures.items()],
        "lengths": dict(zip(_PERCENTILES, map(int, percentiles), strict=False)),
        "unread_keys": {key: each.count for note, each in index.notes.items() if (key := key_in(note))},
        "notes": list(corpus.notes),
    }


def _decode_all(corpus: Corpus, reader: AnyReader, workers: int) -> dict[str, str]:
    """Decodes every row, and returns the error of each row that fails, by location.

    This is needed because indexing reads only the headers of the files that rows refer to.
    """
    index, rows = corpus.index, corpus.selection.values
    if not (getattr(reader, "reads_images", False) or any(file.names_files for file in index.files)):
        return {}
    starts: Sequence[int] = range(0, len(rows), _ROWS_PER_TASK)
    fetcher = RowFetcher(index)

    def decode(number: int) -> dict[str, str]:
        chunk, failures = rows[starts[number] :][:_ROWS_PER_TASK], dict[str, str]()
        # This exhausts the iterator and discards the samples. Only the failures matter.
        deque(decode_rows(reader, index, fetcher, chunk, failures), maxlen=0)
        return failures

    failures: dict[str, str] = {}
    with (
        side_progress("decoding", len(rows)) as show,
        closing(in_parallel(decode, len(starts), workers)) as results,
    ):
        for start, chunk_failures in zip(starts, results, strict=True):
            failures |= chunk_failures
            show(min(len(rows), start + _ROWS_PER_TASK))
    return failures


def _mix(planner: Planner) -> Report:
    """Returns each source's share of the rows and tokens, from the run's actual order up to its last step."""
    corpus, steps = planner.corpus, planner.total_steps(Position())
    assert steps is not None
    rows = int(min(planner.end, steps * planner.schedule.batch_size))
    final_position = Position(steps, rows)
    # Rows left in buckets at the end are never trained on. Finding them means planning every step, so a very
    # long run, in which they are negligible, skips that.
    if planner.buckets.count > 1 and planner.schedule.steps and rows <= _MAX_PLANNED_ROWS:
        final_position = deque(planner.plans(Position()), maxlen=1)[0].after
    drawn = planner.consumed(final_position).tolist()
    tokens = [
        rows * float(corpus.index.records["length"][corpus.rows_of(number)].mean())
        for number, rows in enumerate(drawn)
    ]
    sources = {
        source.name: {
            "modality": source.modality,
            "weight": source.weight,
            "files": len(source.files),
            "rows": corpus.sizes[number],
            "drawn": drawn[number],
            "passes": drawn[number] / planner.draws.pass_sizes[number],
            "share": drawn[number] / sum(drawn),
            "token_share": tokens[number] / (sum(tokens) or 1),
        }
        for number, source in enumerate(corpus.sources)
    }
    return {"steps": steps, "left_in_buckets": len(final_position.waiting), "sources": sources}
