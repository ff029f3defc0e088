"""Times one choice of options at growing token budgets: python -m monet_ds.commands.tune.trial FOLDER

`search.py` starts this module in new processes, and reads the results that it appends to a file in FOLDER.
Running out of memory therefore ends only this trial, and its earlier measurements still count.
"""

import gc
import json
import math
import statistics
import sys
import time
from collections.abc import Iterator
from contextlib import closing
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from monet_ds.commands.plan.measurements import with_reserve
from monet_ds.commands.train import on_all_ranks
from monet_ds.config.loader import load_config
from monet_ds.recipes.registry import find_schema
from monet_ds.utils.errors import UserError
from monet_ds.utils.files import read_json_object

if TYPE_CHECKING:
    from monet_ds.engine.dataloader import RankDataLoader
    from monet_ds.engine.train_module import TrainModule

CONFIG_FILE, REQUEST_FILE, RESULTS_FILE = "trial.yaml", "request.json", "results.jsonl"
_LONGEST_ROWS = 16
"""To find the peak memory, a rank runs about this many of the longest rows, or two micro-batches if more."""
_MIN_GAIN, _PATIENCE = 0.02, 2
"""The budget doubles until `_PATIENCE` doublings in a row have each saved less than `_MIN_GAIN`."""


def run_trial(folder: Path) -> None:
    config = load_config(folder / CONFIG_FILE, [], find_schema)
    request = read_json_object(folder / REQUEST_FILE)
    with on_all_ranks(config) as recipe:
        import torch

        from monet_ds import distributed
        from monet_ds.engine.dataloader import open_dataloaders
        from monet_ds.engine.performance import total_bytes
        from monet_ds.engine.setup import build_trainer

        def write_result(**fields: Any) -> None:
            if distributed.rank() == 0:
                with (folder / RESULTS_FILE).open("a") as file:
                    print(json.dumps(fields), file=file)

        if torch.cuda.is_available():
            torch.cuda.set_per_process_memory_fraction(min(1.0, request["memory"] / total_bytes()))
        trainer = build_trainer(config, recipe)
        assert trainer is not None
        trainer.train_module.engine.train()
        longest = recipe.adapt_dataloader(open_dataloaders(config, recipe.reader, True)[0], longest_only=True)
        longest.attach(trainer.train_module.model)
        configured = trainer.dataloader.stream.loader.micro_batching
        best_seconds, without_gain = math.inf, 0
        budgets = _budgets(
            trainer.dataloader,
            configured.shortest_row,
            config.train.global_batch_size // distributed.world_size(),
        )
        choices = [configured._replace(rows=None, tokens=budget) for budget in budgets]
        for batching in [configured] if request["as_configured"] else choices:
            settings = {"train.micro_batch_size": batching.rows, "train.micro_batch_tokens": batching.tokens}
            write_result(settings=settings)
            for dataloader in (trainer.dataloader, longest):
                dataloader.stream.loader = replace(dataloader.stream.loader, micro_batching=batching)
            seconds, peak = _measure(trainer.train_module, trainer.dataloader, longest, request["steps"])
            write_result(settings=settings, seconds=seconds, peak=peak)
            trainer.compiled.save_if_grown()
            without_gain = 0 if seconds < (1 - _MIN_GAIN) * best_seconds else without_gain + 1
            best_seconds = min(best_seconds, seconds)
            # The ranks' clocks differ, and all must stop at the same budget.
            has_stalled = distributed.broadcast_object(without_gain == _PATIENCE)
            if has_stalled or with_reserve(peak) > request["memory"]:
                break


def _budgets(dataloader: "RankDataLoader", shortest_row: int, rows_per_rank: int) -> Iterator[int]:
    """Yields token budgets: the longest row's length, doubled until it holds a rank's share of a step."""
    lengths = dataloader.corpus.index.records["length"][dataloader.corpus.selection.values].clip(
        min=max(1, shortest_row)
    )
    budget = int(lengths.max())
    yield budget
    while budget < lengths.mean() * rows_per_rank:
        budget *= 2
        yield budget


def _measure(
    train_module: "TrainModule", dataloader: "RankDataLoader", longest_loader: "RankDataLoader", steps: int
) -> tuple[float, int]:
    """Returns the mean seconds of a step on the run's first rows, and the peak memory in bytes.

    The peak also covers a step on the longest rows.
    """
    from monet_ds import distributed
    from monet_ds.utils import activity

    def step(batches: list[Any]) -> tuple[float, float]:
        """Runs one step, and returns its seconds and its peak memory in bytes."""
        if not batches:
            raise UserError("None of a step's rows can be decoded. Run `monet-ds data check`.")
        started, compilations_before = time.perf_counter(), activity.compilations()
        with activity.stage("a trial's step", "step"):
            peak = train_module.step(
                batches, train_module.engine.steps_taken + 1, dataloader.total_steps
            ).peak_bytes
        seconds = time.perf_counter() - started
        # If any rank compiled, the time includes the compilation, so repeat the step.
        if distributed.all_reduce_max(activity.compilations() > compilations_before):
            return step(batches)[0], peak
        return seconds, peak

    gc.collect()
    with closing(longest_loader):
        longest_loader.rewind()
        batches = longest_loader.next()
    share = _LONGEST_ROWS * distributed.world_size() / len(longest_loader.lengths)
    # This step also warms up: ZeRO-3 records its trace, and Adam allocates its state.
    peak = step(batches[: max(2, round(share * len(batches)))])[1]
    with closing(dataloader):
        dataloader.rewind()
        times, peaks = zip(
            *(step(dataloader.next()) for _ in range(min(steps, dataloader.total_steps))), strict=True
        )
    return statistics.mean(times) + dataloader.generation_seconds_a_step, int(max(peak, *peaks))


if __name__ == "__main__":
    try:
        run_trial(Path(sys.argv[-1]))
    except UserError as error:
        print(f"error: {error}", file=sys.stderr)
        sys.exit(error.exit_code)
