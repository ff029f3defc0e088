"""Which charts the runs get, under which headings."""

import re
import statistics
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from monet_ds.report.charts import Chart, Line, Mark
from monet_ds.report.runs import Run

_NOISE = re.compile(r"(train|eval)/noise/(\d\.\d)-(\d\.\d)")
_LATENT_NOTE = (
    "Latents that have collapsed have a rank near 1, a cosine above 0.9 or a slot cosine above 0.99. Then "
    "they say little about their rows."
)
_NOISE_NOTE = (
    "The cross-entropy of a masked token, by its row's noise: LLaDA's mask rate, or one minus FlexMDM's "
    "time. The dashed line is the start of the run, and the solid one its end."
)
# A key goes to the first whose pattern it matches. A heading, its note, and whether its axes start at 0.
_SECTIONS = {
    r"train/(lr/.*|grad_norm|ema_momentum)": ("Optimiser", "", False),
    r"train/(tokens_per_second|seconds|mfu|peak_memory_gib)|data/(wait|encode)_seconds": (
        "Speed",
        "A data wait that is not near 0 holds the step up: raise data.workers.",
        True,
    ),
    r"train/latent_(rank|cosine|slot_cosine)": ("Latent health", _LATENT_NOTE, False),
    r"data/share/.*": ("Source mix", "Each source's share of the rows so far.", True),
    r"train/(?!skipped$|noise/).*": ("Loss", "", False),
    r"eval/(?!(.*/)?noise/).*": ("Evaluation", "A ring marks the step of the best checkpoint.", False),
}
_ORDER = ("Loss", "Evaluation", "Loss by noise level", "Latent health", "Optimiser", "Speed", "Source mix")


class Panel(NamedTuple):
    heading: str
    note: str
    charts: list[Chart]


def panels_of(runs: Sequence[Run]) -> list[Panel]:
    panels = {heading: Panel(heading, note, []) for heading, note, _ in _SECTIONS.values()}
    panels["Loss by noise level"] = Panel("Loss by noise level", _NOISE_NOTE, list(_noise_charts(runs)))
    steps = 0, max(run.step for run in runs)
    for key in dict.fromkeys(key for run in runs for key in run.series):
        if pattern := next((each for each in _SECTIONS if re.fullmatch(each, key, re.DOTALL)), None):
            heading, _, from_zero = _SECTIONS[pattern]
            lines = [Line(number, *run.series[key]) for number, run in enumerate(runs) if key in run.series]
            marks = [mark for line in lines for mark in _marks(line.run, runs[line.run], key)]
            is_rate = key.startswith("train/lr/")
            panels[heading].charts.append(
                Chart(key, lines, marks, x_range=steps, from_zero=from_zero or is_rate)
            )
    return [panels[heading] for heading in _ORDER if panels[heading].charts]


def _marks(number: int, run: Run, key: str) -> Iterator[Mark]:
    for start in run.starts[1:]:
        if start["step"] <= run.step:
            yield Mark(number, start["step"], f"restart after step {start['step']}")
    if key.startswith("eval/") and (best := run.last("best/step")) is not None:
        for step, value in zip(*run.series[key], strict=True):
            if step == best:
                yield Mark(number, step, f"best: step {step:.0f}", value)


def _noise_charts(runs: Sequence[Run]) -> Iterator[Chart]:
    for split in ("train", "eval"):
        lines = [
            line for number, run in enumerate(runs) for line in _noise_lines(number, run, split) if line.xs
        ]
        if lines:
            yield Chart(f"{split}/noise", lines, x_name="noise", x_range=(0, 1), from_zero=True)


def _noise_lines(number: int, run: Run, split: str) -> Iterator[Line]:
    """In training, over a tenth of the steps at each end."""
    found = ((_NOISE.fullmatch(key), series.values) for key, series in sorted(run.series.items()))
    levels = {(float(key[2]) + float(key[3])) / 2: values for key, values in found if key and key[1] == split}
    counts = [1 if split == "eval" else -(-len(values) // 10) for values in levels.values()]
    pairs = list(zip(levels.values(), counts, strict=True))
    yield Line(number, list(levels), [statistics.fmean(values[:count]) for values, count in pairs], "start")
    yield Line(number, list(levels), [statistics.fmean(values[-count:]) for values, count in pairs])
