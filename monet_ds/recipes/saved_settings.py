"""The settings that go with a saved model: without them, decoding would not match its training."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from monet_ds.errors import UserError
from monet_ds.files import read_json_object, write_json, writing

FORMAT_VERSION = 1


def settings_file(recipe: str, folder: Path) -> Path:
    return folder / f"{recipe}_config.json"


def save_settings(recipe: str, settings: Mapping[str, Any], folder: Path) -> None:
    with writing(f"to {folder}"):
        write_json(settings_file(recipe, folder), {"version": FORMAT_VERSION, **settings})


def read_settings(recipe: str, folder: Path) -> dict[str, Any]:
    """A model from elsewhere, or of another recipe, has none."""
    if not (file := settings_file(recipe, folder)).is_file():
        return {}
    content = read_json_object(file)
    if (version := content.pop("version", None)) != FORMAT_VERSION:
        raise UserError(f"{file} has version {version}, unknown to this release. Upgrade monet-ds.")
    return content
