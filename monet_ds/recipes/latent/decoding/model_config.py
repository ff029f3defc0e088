"""The config with which a run, a model or an adapter decodes."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from monet_ds.config.fields import is_hub_model
from monet_ds.config.loader import FindSchema, build_config
from monet_ds.config.moved import RUN_FILE
from monet_ds.config.stored_runs import MANIFEST_FILE, UNTRAINED, Wanted, load_run
from monet_ds.environment import prepare_process
from monet_ds.errors import UserError
from monet_ds.files import read_json_object
from monet_ds.progress import say
from monet_ds.recipes.latent.config import LatentRun
from monet_ds.recipes.latent.saved_settings import read_settings

_ADAPTER_CONFIG = "adapter_config.json"


def load_for_decoding(
    wanted: Wanted, overrides: Sequence[str], find_schema: FindSchema
) -> tuple[LatentRun, Wanted]:
    """It has no teacher."""
    if _is_model(wanted.path):
        if wanted.checkpoint or wanted.ema:
            raise UserError(f"{wanted.path} is a model, not a run. Leave out --checkpoint and --ema.")
        config = build_config(
            _settings_of(wanted.path), {}, wanted.path / "config.json", overrides, find_schema
        )
        wanted = wanted._replace(checkpoint=UNTRAINED)
    else:
        config, wanted = load_run(wanted, overrides, find_schema)
    if not isinstance(config, LatentRun):
        raise UserError(f"Only the latent recipe can generate, but this is a run of {config.recipe}.")
    return config.without_teacher(), wanted


def _is_model(path: Path) -> bool:
    if not path.exists():
        return is_hub_model(str(path), Path.cwd()) and not path.parent.exists()
    if (path / RUN_FILE).is_file() or (path / MANIFEST_FILE).is_file():
        return False
    return (
        (path / _ADAPTER_CONFIG).is_file() or any(path.glob("config.json")) or any(path.glob("*/config.json"))
    )


def _settings_of(path: Path) -> dict[str, Any]:
    source = str(path.absolute() if path.exists() else path)
    settings: dict[str, Any] = {"model": {"path": source}}
    if (path / _ADAPTER_CONFIG).is_file():
        adapter = read_json_object(path / _ADAPTER_CONFIG)
        lora = {"rank": "r", "alpha": "lora_alpha", "targets": "target_modules"}
        settings = {
            "model": {"path": adapter.get("base_model_name_or_path")},
            "lora": {key: adapter.get(name) for key, name in lora.items()},
            "pretrained": {"path": source},
        }
    else:
        prepare_process("auto")
        from monet_ds.models.checkpoint import Checkpoint

        path = Checkpoint(source, fetch_weights=False).folder
    if not (trained := read_settings(path)):
        say(f"{source} does not say how it was trained. The defaults are stage 3's, with K = 8.")
        trained = {"train_vision": "visual." in str(settings.get("lora"))}
    return settings | {
        "recipe": "latent",
        "latent": {"stage": 3, **trained, "alignment_weight": 0},
        # A run must name these. Nothing is written there, and the rows come from the command.
        "mode": "test",
        "output_dir": str(Path.cwd()),
        "data": {"test": "unused.jsonl", "image_root": str(Path.cwd())},
    }
