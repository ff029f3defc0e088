"""Lists the presets by name, and writes them to a folder."""

import pkgutil
from pathlib import Path

import yaml

from monet_ds.config.editors import SCHEMA_FILE, explained, json_schema
from monet_ds.recipes.registry import SCHEMAS
from monet_ds.utils.environment import prepare_process
from monet_ds.utils.errors import UserError, suggestion
from monet_ds.utils.files import write_json, write_text

# These presets share monet.yaml, and differ only in their model.
_PAPER_MODELS = {
    "monet-qwen3-vl-2b": "Qwen/Qwen3-VL-2B-Instruct",
    "monet-qwen3-vl-4b": "Qwen/Qwen3-VL-4B-Instruct",
    "monet-qwen3-vl-8b": "Qwen/Qwen3-VL-8B-Instruct",
    "monet-qwen3-vl-30b-a3b": "Qwen/Qwen3-VL-30B-A3B-Instruct",
    "monet-qwen2.5-vl-7b": "Qwen/Qwen2.5-VL-7B-Instruct",
}
# Each preset maps to the function that writes its model and data, if it includes any. These functions need
# torch, so they are imported on demand.
PRESETS: dict[str, str | None] = {
    "tiny-latent": "monet_ds.presets.colours:write",
    "tiny-llada": "monet_ds.presets.sums:write",
    "tiny-blocks": "monet_ds.presets.sums:write_for_blocks",
    "tiny-flexmdm": "monet_ds.presets.sums:write",
    "tiny-latent-rl": "monet_ds.presets.colours:write",
    "tiny-llada-rl": "monet_ds.presets.sums:write",
    "tiny-media": "monet_ds.presets.clips:write",
    "alphabet-flexmdm": "monet_ds.presets.alphabet:write",
    "alphabet-llada": "monet_ds.presets.alphabet:write",
    "chains-llada": "monet_ds.presets.chains:write",
    "digits-latent": "monet_ds.presets.digits:write",
    "digits-pipeline": "monet_ds.presets.digits:write_for_pipeline",
    "digits-bottleneck": "monet_ds.presets.digits:write_for_bottleneck",
    "pointers-pipeline": "monet_ds.presets.pointers:write",
    "digits-rl": "monet_ds.presets.digits:write_for_reinforcement",
    "sorting-rl": "monet_ds.presets.sorting:write",
    **dict.fromkeys(["smollm2-gsm8k", "llada-8b-base", "llada-8b-instruct", "flexmdm-8b-transfer"]),
    **dict.fromkeys(
        ["llada-1.5", "dream-7b-instruct", "llada-moe-7b-instruct", "llada2-mini", "sdar-8b-chat"]
    ),
    **dict.fromkeys([*_PAPER_MODELS, "monet-rl", "llada-8b-gsm8k-rl"]),
}


def write_preset(name: str, folder: Path) -> Path:
    """Writes a preset's config, its JSON Schema and any model and data, and returns the config's path."""
    if name not in PRESETS:
        raise UserError(f"There is no preset '{name}'. {suggestion(name, PRESETS)}")
    config, writer = folder / "config.yaml", PRESETS[name]
    for path in (config, *((folder / "model", folder / "data") if writer else ())):
        if path.exists():
            raise UserError(f"{path} already exists. Choose another folder, or remove it.")
    try:
        folder.mkdir(parents=True, exist_ok=True)
        if writer:
            prepare_process(kernels="auto")
            pkgutil.resolve_name(writer)(folder)
        write_json(folder / SCHEMA_FILE, json_schema(SCHEMAS))
        write_text(config, settings_of(name))
    except OSError as error:
        raise UserError(f"Cannot write to {folder}: {error.strerror}.") from error
    return config


def summary_of(name: str) -> str:
    """Returns the first sentence of the comment that opens the preset's YAML file."""
    return _template(name).removeprefix("# ").replace("\n#", "").partition(". ")[0].partition(".\n")[0]


def _template(name: str) -> str:
    model = _PAPER_MODELS.get(name)
    text = Path(__file__).with_name("monet.yaml" if model else f"{name}.yaml").read_text(encoding="utf-8")
    return text.replace("MODEL", model) if model else text


def settings_of(name: str) -> str:
    """Returns the preset's YAML, with a comment that explains each key."""
    text = _template(name)
    return explained(text, SCHEMAS[yaml.safe_load(text)["recipe"]])
