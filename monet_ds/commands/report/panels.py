"""Chooses the report's charts, and groups them under headings."""

import re
import statistics
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from monet_ds.commands.report.charts import Chart, Line, Mark
from monet_ds.commands.report.runs import Run
from monet_ds.recipes.registry import SCHEMAS

# Recipes define groups of charts. A binned group is plotted over bins from 0 to 1, instead of over steps.
_GROUPS = list(dict.fromkeys(group for schema in SCHEMAS.values() for group in schema.report_chart_groups))
_BINNED = [group for group in _GROUPS if group.is_binned]
_BIN_KEYS = "|".join(f"{group.pattern}/" for group in _BINNED)
# A metric goes to the first section whose pattern it matches. Each section has a heading, a note, and a flag
# that says whether its y axes start at 0.
_SECTIONS = {
    r"train/(lr/.*|grad_norm|ema_momentum)": ("Optimiser", "", False),
    r"train/(tokens_per_second|(rollout_)?seconds|mfu|peak_memory_gib)|data/(wait|encode)_seconds": (
        "Speed",
        "If the data wait is not near 0, loading is slowing the step: raise data.workers.",
        True,
    ),
    **{
        f"{each.split}/{each.pattern}": (each.heading, each.note, False)
        for each in _GROUPS
        if not each.is_binned
    },
    r"data/share/.*": ("Source mix", "Each source's share of the rows so far.", True),
    f"train/(?!skipped$|{_BIN_KEYS}).*": ("Loss", "", False),
    f"eval/(?!pass@1$|accuracy_(low|high)$|(.*/)?({_BIN_KEYS})).*": (
        "Evaluation",
        "A ring marks the step of the best checkpoint.",
        False,
    ),
}
_ORDER = (
    "Loss",
    "Evaluation",
    *(group.heading for group in sorted(_GROUPS, key=lambda group: not group.is_binned)),
    "Optimiser",
    "Speed",
    "Source mix",
)


class Panel(NamedTuple):
    heading: str
    note: str
    charts: list[Chart]


def panels_of(runs: Sequence[Run]) -> list[Panel]:
    panels = {heading: Panel(heading, note, []) for heading, note, _ in _SECTIONS.values()}
    for group in _BINNED:
        panels[group.heading] = Panel(group.heading, group.note, list(_binned_charts(runs, group.pattern)))
    steps = 0, max(run.step for run in runs)
    for key in dict.fromkeys(key for run in runs for key in run.series):
        if pattern := next((each for each in _SECTIONS if re.fullmatch(each, key, re.DOTALL)), None):
            heading, _, from_zero = _SECTIONS[pattern]
            lines = [Line(number, *run.series[key]) for number, run in enumerate(runs) if key in run.series]
            marks = [mark for line in lines for mark in _marks(line.run, runs[line.run], key)]
            is_learning_rate = key.startswith("train/lr/")
            panels[heading].charts.append(
                Chart(key, lines, marks, x_range=steps, from_zero=from_zero or is_learning_rate)
            )
    return [panels[heading] for heading in _ORDER if panels[heading].charts]


def _marks(number: int, run: Run, key: str) -> Iterator[Mark]:
    """Yields the marks for a run's restarts and, on an evaluation chart, for its best checkpoint."""
    for start in run.starts[1:]:
        if start["step"] <= run.step:
            yield Mark(number, start["step"], f"restart after step {start['step']}")
    if key.startswith("eval/") and (best := run.last("best/step")) is not None:
        for step, value in zip(*run.series[key], strict=True):
            if step == best:
                yield Mark(number, step, f"best: step {step:.0f}", value)


def _binned_charts(runs: Sequence[Run], name: str) -> Iterator[Chart]:
    """Yields the training and evaluation charts of a metric that is logged in bins between 0 and 1."""
    for split in ("train", "eval"):
        lines = [
            line
            for number, run in enumerate(runs)
            for line in _binned_lines(number, run, split, name)
            if line.xs
        ]
        if lines:
            yield Chart(f"{split}/{name}", lines, x_name=name, x_range=(0, 1), from_zero=True)


def _binned_lines(number: int, run: Run, split: str, name: str) -> Iterator[Line]:
    """Yields two lines over the bins: one for the start of the run, and one for its end.

    Training metrics are averaged over the first and the last tenth of the run. Evaluations are not averaged.
    """
    pattern = re.compile(rf"{split}/{name}/(\d\.\d)-(\d\.\d)")
    matches = ((pattern.fullmatch(key), series.values) for key, series in sorted(run.series.items()))
    bins = {(float(key[1]) + float(key[2])) / 2: values for key, values in matches if key}
    windows = [1 if split == "eval" else -(-len(values) // 10) for values in bins.values()]
    pairs = list(zip(bins.values(), windows, strict=True))
    yield Line(number, list(bins), [statistics.fmean(values[:window]) for values, window in pairs], "start")
    yield Line(number, list(bins), [statistics.fmean(values[-window:]) for values, window in pairs])
