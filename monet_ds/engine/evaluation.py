"""Scores the held-out sets. Each row is scored once, with the same noise in every evaluation."""

import re
from collections.abc import Callable, Mapping
from contextlib import closing
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from monet_ds import distributed
from monet_ds.config.data import UNNAMED
from monet_ds.config.schema import EvalSection, RunConfig
from monet_ds.engine.checkpoints.manifest import Best, Progress
from monet_ds.engine.dataloader import RankDataLoader
from monet_ds.engine.recipe import GeneratedScores, Recipe
from monet_ds.engine.run_folder import RunFolder
from monet_ds.engine.totals import LossTotals, Record, prefixed
from monet_ds.models.modes import inference
from monet_ds.utils import activity
from monet_ds.utils.errors import TrainingError, UserError, suggestion
from monet_ds.utils.progress import progress, say
from monet_ds.utils.randomness import fixed_randomness

_HIGHER_IS_BETTER = re.compile(r"accuracy(_low|_high)?|pass@\d+")


def check_metric(settings: EvalSection, recipe: Recipe, evaluator: "Evaluator") -> None:
    metric, known = settings.metric, evaluator.keys
    if metric not in known:
        nearest = suggestion(metric.removeprefix("eval/"), known)
        raise UserError(f"eval.metric: this run's evaluation has no '{metric}'. {nearest}")
    own_names = [*recipe.metric_names, *recipe.held_out_metric_names]
    is_own = any(f"/{metric}".endswith(f"/{name}") for name in own_names)
    is_generated = evaluator.answers and metric in evaluator.answers.keys
    if settings.better is None and (is_own or (is_generated and not _is_accuracy(settings))):
        raise UserError(f"eval.metric '{metric}' is not a loss, so set eval.better to higher or lower.")


def _is_accuracy(settings: EvalSection) -> bool:
    return bool(settings.answers and _HIGHER_IS_BETTER.fullmatch(settings.metric))


def note_evaluation(settings: EvalSection, state: Progress, metrics: Record) -> None:
    """Records a new best score in `state`, or counts an evaluation without improvement."""
    is_higher_better = settings.better == "higher" if settings.better else _is_accuracy(settings)
    value, sign = metrics[settings.metric], 1 if is_higher_better else -1
    if value is not None and (state.best is None or sign * (value - state.best.value) > settings.min_delta):
        state.best, state.evaluations_without_gain = Best(step=state.step, value=value), 0
    else:
        state.evaluations_without_gain += 1


def is_out_of_patience(settings: EvalSection, state: Progress) -> bool:
    return settings.patience is not None and state.evaluations_without_gain >= settings.patience


class NotFinite(TrainingError):
    """Reports that the held-out loss is NaN or infinite."""


class Scores(NamedTuple):
    metrics: Record
    """Holds the means over all rows, and under `NAME/` the means of each named set."""
    rows: list[dict[str, Any]]
    """Holds each row's scores if `eval.save_rows` is set."""
    answers: dict[str, Any] | None = None
    """Holds the report on the generated answers if `eval.answers` is set."""

    def summary(self) -> str:
        """Formats the metrics as one line, without the breakdown by noise level that the report plots."""
        shown = (
            (key, value) for key, value in self.metrics.items() if not re.search("(^|/)noise/|^pass@1$", key)
        )
        return ", ".join(f"{key} {'none' if value is None else f'{value:.4f}'}" for key, value in shown)


class Evaluator:
    """Scores a model on all sets of one split."""

    def __init__(
        self,
        config: RunConfig,
        recipe: Recipe,
        sets: Mapping[str, RankDataLoader],
        answers: GeneratedScores | None = None,
    ) -> None:
        self._config, self._recipe, self.sets, self.answers = config, recipe, sets, answers
        self._totals = LossTotals(recipe, is_held_out=True)

    @property
    def keys(self) -> list[str]:
        base_keys = self._set_keys() if self.sets else []
        of_sets = (f"{name}/{key}" for name in self.sets if name != UNNAMED for key in base_keys)
        return [*base_keys, *of_sets, *(self.answers.keys if self.answers else ())]

    def score(self, module: nn.Module, between_batches: Callable[[], None] = lambda: None) -> Scores:
        tallies, rows = {}, list[dict[str, Any]]()
        for name, dataloader in self.sets.items():
            with inference(module), fixed_randomness(self._config.seed), closing(dataloader):
                dataloader.rewind()
                self._recipe.start_scoring()
                tallies[name] = self._score_set(module, name, between_batches, rows)
        metrics = self._means(list(tallies.values())) if tallies else {}
        for name, tally in tallies.items():
            metrics |= prefixed(name, self._means([tally])) if name != UNNAMED else {}
        if self.answers is None:
            return Scores(metrics, rows)
        with inference(module), fixed_randomness(self._config.seed):
            report = self.answers.score(module.model, between_batches)
        return Scores(metrics | report["metrics"], rows, report)

    def _set_keys(self) -> list[str]:
        return self._totals.keys

    def _means(self, tallies: list[Any]) -> Record:
        return self._totals.means(torch.stack(tallies).sum(0))

    def _score_set(
        self, module: Any, name: str, between_batches: Callable[[], None], rows: list[dict[str, Any]]
    ) -> Any:
        """Returns the set's tally over all ranks. With `eval.save_rows`, it also appends to `rows`."""
        dataloader, tallies = self.sets[name], list[tuple[np.ndarray, Tensor]]()
        with activity.stage("evaluation", "step"), progress("held-out batch", dataloader.total_steps) as show:
            for done in range(1, dataloader.total_steps + 1):
                between_batches()
                batches = dataloader.next()  # The list is empty if no row can be decoded.
                for batch, ids in zip(
                    batches and module.prepare(batches, None), dataloader.own_rows, strict=False
                ):
                    tallies.append((ids, self._totals.tally(batch, module(batch=batch, backprop=None))))
                    activity.tick()
                show(done)

        total = distributed.all_reduce_and_gather(torch.stack([tally for _, tally in tallies]).sum(0), [])[0]
        if not self._totals.is_finite(total):
            suspects = [ids for ids, tally in tallies if not self._totals.is_finite(tally)]
            raise NotFinite(f"The held-out loss is not finite, at {dataloader.name_rows(suspects)}.")
        if self._config.eval.save_rows:  # Each micro-batch then holds a single row.
            local_rows = [(int(ids[0]), self._totals.means(tally)) for ids, tally in tallies if len(ids)]
            scores_by_row = dict(
                row for rank_rows in distributed.all_gather_object(local_rows) for row in rank_rows
            )
            ids = np.array(sorted(scores_by_row))
            rows += [
                {"set": None if name == UNNAMED else name, "location": location, **scores_by_row[row]}
                for row, location in zip(ids.tolist(), dataloader.locations(ids), strict=True)
                if location not in dataloader.failed_rows
            ]
        return total


def save_rows(folder: RunFolder, name: str, scored: Mapping[str, Any], scores: Scores, replace: bool) -> None:
    """Writes the per-row scores, if any. `scored` describes the weights. Every rank must call this."""

    def write() -> Path:
        file = f"results/{name}.json" if replace else folder.next_result(name)
        return folder.write_report(file, {**scored, "metrics": scores.metrics, "rows": scores.rows})

    if answers := scores.answers:
        distributed.run_on_rank0(
            lambda: folder.write_replies(f"results/answers-{name}.json", {**scored, **answers})
        )
    if scores.rows:
        say(f"Each row's scores: {distributed.run_on_rank0(write)}")
