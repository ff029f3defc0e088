"""Manages the files in a run's output folder. Only rank 0 writes them."""

import itertools
import json
import os
import secrets
import shutil
from collections.abc import Mapping
from contextlib import suppress
from datetime import datetime
from pathlib import Path
from typing import Any

from monet_ds.config.loader import dump_config
from monet_ds.config.moved import CONFIG_FILE, RUN_FILE
from monet_ds.config.schema import LOGS_FOLDER, RunConfig
from monet_ds.utils.errors import UserError
from monet_ds.utils.files import (
    PARTIAL,
    nearest_folder,
    read_versioned,
    sync,
    unused_name,
    write_json,
    write_text,
    writing,
)
from monet_ds.utils.locking import FolderLock
from monet_ds.utils.progress import say
from monet_ds.utils.versions import ROW_RULES

FORMAT_VERSION = 1
_MAX_SAVED_REPLIES = 32
_ELSEWHERE = "Choose another output_dir, or remove it."
_UNKNOWN_START = {"time": "", "ranks": "", "step": 0}


class RunFolder:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.config = path / CONFIG_FILE
        self.metrics = path / "metrics.jsonl"
        self.checkpoints = path / "checkpoints"
        self.final = path / "final"
        self.logs = path / LOGS_FOLDER
        self.results = path / "results"
        self.stop_file = path / "STOP"
        self.lines = 0
        """Counts the lines in metrics.jsonl."""
        self._manifest = path / RUN_FILE
        remedy = f"Stop it by creating {self.stop_file}, or choose another output_dir."
        self._lock = FolderLock(path / "run.lock", "output_dir", remedy)

    @property
    def exists(self) -> bool:
        return self._manifest.is_file()

    def check_usable(self, claim: bool = True) -> None:
        """Refuses the folder if the run would overwrite other files, or if another run is using it."""
        for file in (self.config, self.metrics):
            if file.exists() and not self.exists:
                raise UserError(f"The run would overwrite {file}, which is not from a run. {_ELSEWHERE}")
        if self.exists:
            self._read_manifest()  # This checks the format version.
        if self.exists and claim:
            self.claim()

    def check_writable(self) -> None:
        nearest = nearest_folder(self.path)
        if not (nearest.is_dir() and os.access(nearest, os.W_OK | os.X_OK)):
            raise UserError(f"Cannot write to output_dir {self.path}: {nearest} is not a writable folder.")

    def check_unfinished(self) -> None:
        if self.final.exists():
            raise UserError(f"{self.path} already holds a finished run. {_ELSEWHERE}")

    def describe_finished(self, step: int) -> str:
        return f"This run has finished, at step {step}. Its weights are in {self.final}."

    def claim(self) -> None:
        self._lock.claim()

    def is_in_use(self) -> bool:
        return self._lock.is_taken()

    def starts(self) -> list[dict[str, Any]]:
        """Returns each start's `time`, `ranks`, last finished `step` and any `commits` on the Hub.

        Runs of the first release recorded no starts.
        """
        return self._read_manifest().get("starts", []) if self.exists else []

    def first_row_rules(self) -> int:
        """Returns the version of the rules for reading rows under which the run began."""
        return self._read_manifest().get("row_rules", 1) if self.exists else ROW_RULES

    def release(self) -> None:
        self._lock.close()

    def clear(self) -> None:
        """Removes the files of an earlier debug run, and refuses to remove any other run."""
        if self.exists and self._read_manifest().get("is_debug"):
            with writing(self.path):
                for entry in set(self.path.iterdir()) - {self._lock.file, self._manifest}:
                    shutil.rmtree(entry) if entry.is_dir() and not entry.is_symlink() else entry.unlink()
        elif self.exists:
            raise UserError(f"A debug run would replace the run in {self.path}. Choose another output_dir.")

    def start(self, config: RunConfig, ranks: int, commits: Mapping[str, str]) -> str:
        """Prepares the folder for a run from step 1, and returns the run's id.

        The id of an earlier attempt that saved no checkpoint is reused.
        """
        self.check_unfinished()
        run_id = (self._read_manifest().get("run_id") if self.exists else None) or secrets.token_hex(8)
        with writing(f"to output_dir {self.path}"):
            if self.metrics.exists():
                earlier = self._set_aside()
                say(f"An unfinished run has no checkpoint to continue from. Its log is now in {earlier}.")
            self._write_manifest_and_config(config, run_id, [_start_record(0, ranks, commits)], ROW_RULES)
        return run_id

    def resume(
        self, config: RunConfig, run_id: str, step: int, lines: int, ranks: int, commits: Mapping[str, str]
    ) -> None:
        """Truncates the log to the checkpoint's `lines`, so that each step appears in it once."""
        with writing(f"to output_dir {self.path}"):
            if self.final.exists():
                renamed = self.final.rename(unused_name(self.path / "final-earlier"))
                say(f"The run continues from step {step}. Its earlier final/ is now {renamed}.")
            if self.metrics.exists():
                with self.metrics.open("r+b") as log:
                    complete_lines = [line for line in itertools.islice(log, lines) if line.endswith(b"\n")]
                    log.truncate(sum(map(len, complete_lines)))
                self.lines = len(complete_lines)
            self._write_manifest_and_config(
                config,
                run_id,
                [*(self.starts() or [_UNKNOWN_START]), _start_record(step, ranks, commits)],
                self.first_row_rules(),
            )

    def log(self, record: Mapping[str, float | None]) -> None:
        with writing(self.metrics), self.metrics.open("a", encoding="utf-8") as file:
            file.write(json.dumps(record) + "\n")
        self.lines += 1

    def held_out_records(self) -> list[dict[str, Any]]:
        """Returns the log's records of evaluations and tests."""
        records = []
        with suppress(OSError), self.metrics.open("rb") as log:
            for line in (line for line in log if b'"eval/' in line or b'"test/' in line):
                with suppress(ValueError):  # A run may be writing the last line.
                    records.append(json.loads(line))
        return records

    def sync_log(self) -> int:
        """Flushes the log to disk, and returns its number of lines."""
        if self.metrics.exists():
            with writing(self.metrics):
                sync(self.metrics)
        return self.lines

    def next_result(self, name: str) -> str:
        """Returns `results/NAME-N.json` with the first free N, as a name for `write_report`."""
        numbered = (f"{self.results.name}/{name}-{number}.json" for number in itertools.count(1))
        return next(file for file in numbered if not (self.path / file).exists())

    def write_report(self, name: str, content: Mapping[str, Any]) -> Path:
        path = self.path / name
        with writing(path):
            path.parent.mkdir(parents=True, exist_ok=True)
            write_json(path, {"version": FORMAT_VERSION, **content})
        return path

    def write_replies(self, name: str, report: Mapping[str, Any]) -> Path:
        """Writes a report on generated replies for `monet-ds report`, with only its first rows."""
        shortened = {**report, "rows": report["rows"][:_MAX_SAVED_REPLIES]}
        # The round trip through JSON turns values such as paths into strings.
        return self.write_report(name, json.loads(json.dumps(shortened, default=str)))

    def _write_manifest_and_config(
        self, config: RunConfig, run_id: str, starts: list[dict[str, Any]], row_rules: int
    ) -> None:
        for leftover in self.checkpoints.glob(f"*{PARTIAL}"):
            shutil.rmtree(leftover, ignore_errors=True)
        write_json(
            self._manifest,
            {
                "version": FORMAT_VERSION,
                "run_id": run_id,
                "is_debug": config.debug,
                "starts": starts,
                "row_rules": row_rules,
            },
        )
        # `allow_changes` applies only to the command that set it, so it is not saved.
        checkpoint = config.checkpoint.model_copy(update={"allow_changes": False})
        write_text(self.config, dump_config(config.model_copy(update={"checkpoint": checkpoint})))

    def _read_manifest(self) -> dict[str, Any]:
        return read_versioned(self._manifest, FORMAT_VERSION)

    def _set_aside(self) -> Path:
        """Moves an earlier attempt's config and log into a new `attempt-N` folder, and returns it."""
        candidates = (self.path / f"attempt-{number}" for number in itertools.count(1))
        folder = next(candidate for candidate in candidates if not candidate.exists())
        folder.mkdir()
        for file in (self.config, self.metrics):
            if file.exists():
                file.rename(folder / file.name)
        return folder


def _start_record(step: int, ranks: int, commits: Mapping[str, str]) -> dict[str, Any]:
    time = datetime.now().astimezone().isoformat(" ", "seconds")
    return {"time": time, "ranks": ranks, "step": step} | ({"commits": dict(commits)} if commits else {})
