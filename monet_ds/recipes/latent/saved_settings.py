"""The settings that go with a saved model: without them, decoding would not match its training."""

from pathlib import Path
from typing import Any

from monet_ds.config.fields import Section
from monet_ds.errors import UserError
from monet_ds.files import read_json_object, write_json, writing

FILE, FORMAT_VERSION = "latent_config.json", 1
_SAVED = {"stage", "size", "image_budget", "masks", "train_vision"}


def save_settings(settings: Section, folder: Path) -> None:
    with writing(f"to {folder}"):
        write_json(folder / FILE, {"version": FORMAT_VERSION, **settings.model_dump(include=_SAVED)})


def read_settings(folder: Path) -> dict[str, Any]:
    """Keys of `latent`. A model from elsewhere has none."""
    if not (folder / FILE).is_file():
        return {}
    content = read_json_object(folder / FILE)
    if (version := content.pop("version", None)) != FORMAT_VERSION:
        raise UserError(f"{folder / FILE} has version {version}, unknown to this release. Upgrade monet-ds.")
    return content
