"""The files of a run. Only rank 0 writes them."""

import itertools
import json
from collections.abc import Callable, Mapping
from pathlib import Path

from monet_ds import distributed
from monet_ds.config.loader import dump_config
from monet_ds.config.schema import RunConfig
from monet_ds.errors import UserError
from monet_ds.files import staged, write_json, write_text

FORMAT_VERSION = 1


class RunFolder:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.config = path / "config.yaml"
        self.metrics = path / "metrics.jsonl"
        self.final = path / "final"
        self._manifest = path / "run.json"

    def check_usable(self) -> None:
        """Refuse a folder in which the run would overwrite something."""
        remedy = "Choose another output_dir, or remove it."
        if self.final.exists():
            raise UserError(f"{self.path} already holds a finished run. {remedy}")
        for file in (self.config, self.metrics):
            if file.exists() and not self._manifest.exists():
                raise UserError(f"The run would overwrite {file}, which no run wrote. {remedy}")

    def start(self, config: RunConfig) -> Path | None:
        """Returns the folder to which an unfinished attempt's files were moved, if there was one."""
        try:
            self.path.mkdir(parents=True, exist_ok=True)
            earlier = self._set_aside() if self.metrics.exists() else None
            write_json(self._manifest, {"version": FORMAT_VERSION})
            write_text(self.config, dump_config(config))
        except OSError as error:
            raise UserError(f"Cannot write to output_dir {self.path}: {error.strerror}.") from error
        return earlier

    def log(self, record: Mapping[str, float | None]) -> None:
        if distributed.rank() == 0:
            with self.metrics.open("a", encoding="utf-8") as file:
                file.write(json.dumps(record) + "\n")

    def save_final(self, write: Callable[[Path], None]) -> None:
        """Every rank calls `write`, which gathers. The folder gets its name only when it is whole."""
        if distributed.rank() == 0:
            with staged(self.final) as partial:
                partial.mkdir()
                write(partial)
        else:
            write(self.final)

    def _set_aside(self) -> Path:
        candidates = (self.path / f"attempt-{number}" for number in itertools.count(1))
        folder = next(candidate for candidate in candidates if not candidate.exists())
        folder.mkdir()
        for file in (self.config, self.metrics):
            if file.exists():
                file.rename(folder / file.name)
        return folder
