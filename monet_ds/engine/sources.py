"""Opens stored weights from a run, a single checkpoint or weight files. Every rank must take part."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

from monet_ds import distributed
from monet_ds.config.adapters import untied_modules
from monet_ds.config.schema import RunConfig
from monet_ds.config.stored_runs import MANIFEST_FILE, CheckpointSelector
from monet_ds.engine.checkpoints import store
from monet_ds.engine.checkpoints.changes import check_same_base, check_same_model
from monet_ds.engine.checkpoints.manifest import Damaged, SavedCheckpoint
from monet_ds.engine.checkpoints.reading import checkpoint_weights
from monet_ds.engine.recipe import Recipe
from monet_ds.engine.run_folder import RunFolder
from monet_ds.engine.weights import open_on_rank0
from monet_ds.models.checkpoint import Checkpoint
from monet_ds.models.lora import PEFT_PREFIX
from monet_ds.models.weights import ADAPTER_FILE, TORCH_FILE, Weight, open_torch_weights, open_weights
from monet_ds.utils.errors import UserError
from monet_ds.utils.files import read_json_object
from monet_ds.utils.progress import say

_UNSUPPORTED_LORA = ("use_rslora", "use_dora", "alpha_pattern", "rank_pattern")


class Source(NamedTuple):
    """Holds opened weights and where they came from."""

    path: Path
    weights: Mapping[str, Weight]
    is_ema: bool
    saved: SavedCheckpoint | None = None

    @property
    def step(self) -> int | None:
        return self.saved.manifest.progress.step if self.saved else None


def open_own(config: RunConfig, recipe: Recipe, selector: CheckpointSelector) -> Source:
    """Opens the weights that a run of this config has trained, and tells the recipe their step."""
    ema = config.evaluates_ema if selector.ema is None else selector.ema
    source = _open(selector.path, selector.checkpoint or "best", ema, final_is_ema=config.evaluates_ema)
    if source.saved:
        check_same_model(config, recipe, source.saved)
        recipe.set_step(source.saved.manifest.progress.step, source.saved.manifest.total_steps)
    else:
        recipe.set_step(1, 1)  # The final weights are those of the last step.
        recipe.check_final(source.path)
    return source


def open_pretrained(
    config: RunConfig, recipe: Recipe, selector: CheckpointSelector | None = None
) -> Source | None:
    """Opens `pretrained.path`, if it is set. `selector` can override its checkpoint and EMA choice."""
    if (settings := config.pretrained) is None:
        return None
    choice = (selector.checkpoint if selector else None) or settings.checkpoint
    ema = settings.ema if selector is None or selector.ema is None else selector.ema
    try:
        source = _open(settings.path, choice, ema, final_is_ema=False)
        if source.saved:
            _check_lora(config, source.path, source.saved.manifest.identity.settings["lora"])
            check_same_base(config, recipe, source.saved)
        elif recipe.bases:
            distributed.run_on_rank0(lambda: _check_adapter(config, recipe, source.path))
        source = source._replace(weights=recipe.vet_pretrained(source.path, source.weights))
    except UserError as error:
        raise UserError(f"pretrained.path: {error}") from error
    return source


def _open(path: Path, choice: str, ema: bool, final_is_ema: bool) -> Source:
    run, saved = RunFolder(path), None
    is_checkpoint, has_checkpoints, has_final, is_run = distributed.run_on_rank0(
        lambda: (
            (path / MANIFEST_FILE).is_file(),
            bool(store.stored_steps(run.checkpoints)),
            run.final.is_dir(),
            run.exists,
        )
    )
    if is_checkpoint:
        try:
            saved = store.verified(path)
        except Damaged as damage:
            raise UserError(f"{path} is damaged: {damage}. Choose another checkpoint.") from damage
    elif has_checkpoints or (is_run and not has_final):
        saved = store.choose(run.checkpoints, choice)
    if choice.isdigit() and (saved is None or saved.manifest.progress.step != int(choice)):
        raise UserError(f"{path} has no checkpoint of step {choice}.")
    if saved is not None:
        return Source(saved.folder, open_on_rank0(lambda: checkpoint_weights(saved, ema)), ema, saved)

    path = run.final if is_run else path
    if ema != final_is_ema:
        raise UserError(f"{path} holds {'no' if ema else 'only the'} EMA, and there is no checkpoint.")
    return Source(path, open_on_rank0(lambda: _unprefix_full_layers(path, _open_files(path))), ema)


def _unprefix_full_layers(path: Path, stored: dict[str, Weight]) -> dict[str, Weight]:
    """Strips PEFT's prefix from the layers that an adapter trained in full, so they load as model weights."""
    config_path = _adapter_config_of(path)
    adapter = read_json_object(config_path) if config_path.is_file() else {}
    markers = [f".{module}." for module in untied_modules(adapter)]
    return {
        name.removeprefix(PEFT_PREFIX) if any(marker in name for marker in markers) else name: weight
        for name, weight in stored.items()
    }


def _adapter_config_of(path: Path) -> Path:
    return (path.parent if path.name == ADAPTER_FILE else path) / "adapter_config.json"


def _open_files(path: Path) -> dict[str, Weight]:
    if path.is_file():
        return open_torch_weights(path) if path.suffix in (".bin", ".pt") else open_weights([path])
    if not path.is_dir():
        raise UserError(f"There is no file or folder at {path}.")
    if files := sorted([*path.glob("model*.safetensors"), *path.glob(ADAPTER_FILE)]):
        return open_weights(files)
    if (path / TORCH_FILE).is_file():
        return open_torch_weights(path / TORCH_FILE)
    raise UserError(f"{path} holds no run, no model*.safetensors, no {ADAPTER_FILE} and no {TORCH_FILE}.")


def _check_lora(config: RunConfig, path: Path, stored: Mapping[str, Any] | None) -> None:
    """Checks that the config has the adapter's rank and alpha, since another alpha would rescale it."""
    lora = config.lora
    if stored and (lora is None or (lora.rank, lora.alpha) != (stored["rank"], stored["alpha"])):
        raise UserError(
            f"{path} is an adapter with lora.rank={stored['rank']} and lora.alpha={stored['alpha']:g}. Set "
            "those, or merge it with `monet-ds export --merge` and name the result as model.path."
        )


def _check_adapter(config: RunConfig, recipe: Recipe, path: Path) -> None:
    """Checks that a PEFT adapter uses supported options and was trained on this run's base model."""
    config_path = _adapter_config_of(path)
    if not config_path.is_file():
        return
    adapter = read_json_object(config_path)
    if unsupported := [key for key in _UNSUPPORTED_LORA if adapter.get(key)]:
        raise UserError(
            f"{config_path} sets {unsupported[0]}. Merge it with PEFT, and name the result as model.path."
        )
    _check_lora(config, path, {"rank": adapter.get("r", 8), "alpha": adapter.get("lora_alpha", 8)})

    base, adapter_base = recipe.bases["model.path"], adapter.get("base_model_name_or_path")
    if adapter_base == base.source:
        if adapter.get("revision") not in (None, base.commit):
            say(
                f"{path} was trained on revision {adapter['revision']} of its base. Set model.revision to it."
            )
        return
    problem = f"{path} is an adapter for {adapter_base}, but model.path is {base.source}"
    if not (adapter_base and Path(adapter_base).is_dir()):
        say(f"{problem}. Make sure that they are the same model.")
    elif not config.checkpoint.allow_changes and (
        Checkpoint(adapter_base).fingerprint()["weights"] != base.fingerprint()["weights"]
    ):
        raise UserError(f"{problem}. Change model.path, or set checkpoint.allow_changes=true.")
