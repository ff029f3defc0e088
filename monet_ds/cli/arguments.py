"""The arguments that every command on a run config takes."""

import os
import re
import sys
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stdout
from pathlib import Path
from typing import Annotated

import typer

from monet_ds.config.fields import checkpoint_choice
from monet_ds.config.loader import load_config
from monet_ds.config.moved import CONFIG_FILE, RUN_FILE
from monet_ds.config.schema import RunConfig
from monet_ds.errors import UserError
from monet_ds.recipes.registry import find_schema

Config = Annotated[Path, typer.Argument(help="A YAML run config.")]
Overrides = Annotated[list[str] | None, typer.Argument(metavar="[KEY=VALUE]...")]
Ema = Annotated[bool | None, typer.Option(help="Take the moving average. Default: as ema.evaluate says.")]


def load(config: Path, overrides: list[str] | None) -> RunConfig:
    return load_config(config, overrides or [], find_schema)


def load_run(
    path: Path, overrides: list[str] | None, checkpoint: str | None, extra_choice: str | None = None
) -> tuple[RunConfig, str]:
    """The config that `path` stands for, and which of the run's checkpoints is meant."""
    if not path.exists():
        raise UserError(f"There is no run or config at {path}.")
    path = path.absolute()
    if (step := re.fullmatch("step-0*([0-9]+)", path.name)) and path.parent.name == "checkpoints":
        if checkpoint is not None:
            raise UserError(f"{path} is a checkpoint already. Leave out --checkpoint, or name the run.")
        path, checkpoint = path.parents[1], step[1]
    elif path.is_dir() and not (path / RUN_FILE).is_file():
        inside = [
            run.parent for run in (*path.glob(f"*/{RUN_FILE}"), path.parent / RUN_FILE) if run.is_file()
        ]
        raise UserError(f"{path} is not a run folder." + (f" Did you mean {inside[0]}?" if inside else ""))
    try:
        choice = "best" if checkpoint is None else checkpoint
        choice = choice if choice == extra_choice else checkpoint_choice(choice)
    except ValueError as error:
        raise UserError(f"--checkpoint: {error}, got {checkpoint!r}.") from error
    return load(path / CONFIG_FILE if path.is_dir() else path, overrides), choice


@contextmanager
def only_the_report() -> Iterator[None]:
    """Whatever is printed meanwhile goes to standard error, a library's log and C code included."""
    sys.stdout.flush()
    kept = os.dup(1)
    os.dup2(2, 1)
    try:
        with redirect_stdout(sys.stderr):
            yield
    finally:
        sys.stdout.flush()
        os.dup2(kept, 1)
        os.close(kept)
