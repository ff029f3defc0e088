"""Reads run folders for the report. A run may still be writing to its folder."""

import json
import os
from array import array
from collections import defaultdict
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from rich.filesize import decimal

from monet_ds.config.fields import by_dotted_key
from monet_ds.config.loader import read_yaml
from monet_ds.config.moved import RUN_FILE
from monet_ds.engine.run_folder import RunFolder
from monet_ds.recipes.registry import SCHEMAS
from monet_ds.utils.errors import UserError
from monet_ds.utils.files import read_json_object
from monet_ds.utils.progress import side_progress

_PROGRESS_EVERY_LINES = 4096
_MAX_SEARCH_DEPTH = 2
_MAX_PLOTTED_VALUE = 1e300


class Series(NamedTuple):
    steps: Sequence[float]
    values: Sequence[float]


@dataclass
class Run:
    """Holds everything that the report shows about one run."""

    name: str
    folder: Path
    state: str
    settings: dict[str, Any]
    """This maps the config's dotted keys to their values."""
    starts: list[dict[str, Any]]
    """This holds a record for the first start, and one for each restart."""
    generations: list[dict[str, Any]]
    series: dict[str, Series] = field(default_factory=dict)
    unreadable_lines: int = 0

    def last(self, key: str) -> float | None:
        return self.series[key].values[-1] if key in self.series else None

    @property
    def warnings(self) -> list[str]:
        schema = SCHEMAS.get(str(self.settings.get("recipe")))
        history = {key: series.values for key, series in self.series.items()}
        return schema.warnings_from(self.settings, history) if schema else []

    @property
    def tokens(self) -> float | None:
        """Returns the total number of tokens, or None unless the log has counted them from the first step."""
        counts = self.series.get("data/tokens")
        return sum(counts.values) if counts and counts.steps[0] == 1 else None

    @property
    def step(self) -> int:
        return int(max((series.steps[-1] for series in self.series.values()), default=0))


def find_runs(paths: Sequence[Path]) -> list[Path]:
    """Returns the run folders at `paths`. A folder of runs, such as a pipeline's, expands to all of them."""
    folders = []
    for path in (Path(os.path.normpath(each.absolute())) for each in paths):
        by_depth = (sorted(path.glob("*/" * depth + RUN_FILE)) for depth in range(_MAX_SEARCH_DEPTH + 1))
        if files := path.is_dir() and next(filter(None, by_depth), None):
            folders += [file.parent for file in files]
        else:
            problem = "is not a run folder" if path.exists() else "does not exist"
            raise UserError(f"{path} {problem}. Name the output_dir of a run that has started.")
    return list(dict.fromkeys(folders))


def read_runs(folders: Sequence[Path]) -> list[Run]:
    """Reads the runs, and names each by the shortest ending of its path that is distinct.

    The presets all call their folder "run", so that name alone does not count as distinct.
    """
    for depth in range(1, max(len(folder.parts) for folder in folders) + 1):
        names = [str(Path(*folder.parts[-depth:])) for folder in folders]
        if len(set(names)) == len(folders) and "run" not in names:
            break
    return list(map(_read_run, names, folders))


def _read_run(name: str, path: Path) -> Run:
    folder = RunFolder(path)
    state = "finished" if folder.final.exists() else "running" if folder.is_in_use() else "stopped"
    settings = by_dotted_key(read_yaml(folder.config)[0]) if folder.config.is_file() else {}
    run = Run(name, path, state, settings, folder.starts(), _generations(folder))
    if folder.metrics.is_file():
        try:
            _read_log(folder.metrics, run)
        except OSError as error:
            raise UserError(f"Cannot read {folder.metrics}: {error.strerror}.") from error
    return run


def _read_log(path: Path, run: Run) -> None:
    """Reads the metrics log into `run.series`, and counts the lines that cannot be parsed."""
    series: dict[str, Any] = defaultdict(lambda: Series(array("d"), array("d")))
    with path.open("rb") as log, side_progress("reading the log", path.stat().st_size, unit=decimal) as show:
        for number, line in enumerate(log):
            try:
                record = json.loads(line)
                step = float(int(record.pop("step")))
            except (ValueError, LookupError, TypeError, AttributeError, OverflowError):
                is_complete = line.endswith(b"\n")  # The last line may be half-written.
                run.unreadable_lines += is_complete and not line.isspace()
                continue
            for key, value in record.items():
                if type(value) in (int, float) and abs(value) < _MAX_PLOTTED_VALUE:
                    series[key].steps.append(step)
                    series[key].values.append(value)
            if number % _PROGRESS_EVERY_LINES == 0:
                show(log.tell())
    run.series = dict(series)


def _generations(folder: RunFolder) -> list[dict[str, Any]]:
    """Returns the reports of `generate` and `eval --answers`, newest first. The newest scored one leads."""
    dated_reports = []
    for path in folder.results.glob("*.json"):
        with suppress(UserError, OSError):
            report = read_json_object(path)
            if "generate" in report and isinstance(report.get("rows"), list):
                dated_reports.append((path.stat().st_mtime_ns, path.name, report))
    reports = [report | {"name": name} for _, name, report in sorted(dated_reports, reverse=True)]
    scored = next((report for report in reports if "metrics" in report), None)
    return sorted(reports, key=lambda report: report is not scored)
