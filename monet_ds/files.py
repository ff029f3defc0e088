"""Reading users' text files, and writing so that a killed run leaves nothing half-written."""

import json
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from monet_ds.errors import UserError


def read_text(path: Path) -> str:
    """UTF-8, with or without a byte-order mark."""
    try:
        content = path.read_bytes()
    except OSError as error:
        raise UserError(f"Cannot read {path}: {error.strerror}.") from error
    try:
        return content.decode("utf-8-sig")
    except UnicodeDecodeError as error:
        line = content.count(b"\n", 0, error.start) + 1
        raise UserError(f"{path}:{line}: this is not UTF-8 text. Save the file as UTF-8.") from error


def read_json_object(path: Path) -> dict[str, Any]:
    text = read_text(path)
    try:
        content = json.loads(text)
    except json.JSONDecodeError as error:
        raise UserError(
            f"{path}:{error.lineno}: invalid JSON at column {error.colno}: {error.msg}."
        ) from error
    except (RecursionError, ValueError) as error:
        raise UserError(f"{path}:1: the JSON is nested too deeply or holds a huge number.") from error
    if not isinstance(content, dict):
        raise UserError(f"{path} must hold one JSON object.")
    return content


@contextmanager
def staged(path: Path) -> Iterator[Path]:
    """A place to write a file or folder, renamed to `path` once the block has succeeded."""
    partial = path.with_name(f"{path.name}.partial")
    shutil.rmtree(partial, ignore_errors=True)
    yield partial
    partial.replace(path)


def write_text(path: Path, text: str) -> None:
    with staged(path) as partial:
        partial.write_text(text, encoding="utf-8")


def write_json(path: Path, content: Any) -> None:
    write_text(path, json.dumps(content, indent=2) + "\n")
