"""The arguments that every command on a run config takes."""

from pathlib import Path
from typing import Annotated

import typer

from monet_ds.config.loader import load_config
from monet_ds.config.schema import RunConfig
from monet_ds.recipes.registry import SCHEMAS

Config = Annotated[Path, typer.Argument(help="A YAML run config.")]
Overrides = Annotated[list[str] | None, typer.Argument(metavar="[KEY=VALUE]...")]


def load(config: Path, overrides: list[str] | None) -> RunConfig:
    return load_config(config, overrides or [], SCHEMAS)
