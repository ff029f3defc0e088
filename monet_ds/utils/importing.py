"""Imports things that may be absent: an extra's libraries, and the classes that a config names."""

import importlib
import pkgutil
import sys
from pathlib import Path
from typing import Any

from monet_ds.utils.errors import UserError


def import_extra(module: str, extra: str) -> Any:
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        raise UserError(f"This needs {error.name}. Run: pip install 'monet-ds[{extra}]'") from error


def import_named(target: str, what: str) -> Any:
    """Imports `target`, given as `module:name`. `what` describes it in the error message."""
    # `deepspeed --module` finds modules in the working directory, so `monet-ds` should too.
    if not target.startswith("monet_ds.") and str(Path.cwd()) not in sys.path:
        sys.path.append(str(Path.cwd()))
    try:
        return pkgutil.resolve_name(target)
    except (ImportError, AttributeError, ValueError) as error:
        raise UserError(
            f"cannot import {what} '{target}': {error}. Install its package, run the command in its folder, "
            "or add that to PYTHONPATH."
        ) from error
