"""Starting from other weights: safetensors files, or another run's without its optimiser and progress."""

import shutil
from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor, nn

from monet_ds import distributed
from monet_ds.config.schema import PretrainedSection
from monet_ds.engine.checkpoints import store
from monet_ds.engine.checkpoints.manifest import MANIFEST_FILE, PRETRAINED_FOLDER, Damaged, Saved
from monet_ds.engine.checkpoints.reading import checkpoint_weights
from monet_ds.engine.learner import Learner
from monet_ds.engine.recipe import Recipe
from monet_ds.engine.run_folder import RunFolder
from monet_ds.engine.staging import staged_together
from monet_ds.engine.weights import Match, load_weights, match_weights, opened_on_first_rank, some
from monet_ds.errors import UserError
from monet_ds.models.weights import ADAPTER_FILE, Weight, open_weights, write_weights
from monet_ds.progress import say


class Source(NamedTuple):
    path: Path
    weights: Mapping[str, Weight]
    saved: Saved | None = None


def open_source(path: Path, choice: str, ema: bool) -> Source:
    """A run, one of its checkpoints, a folder of safetensors files, or one such file. For every rank."""
    run, saved = RunFolder(path), None
    is_checkpoint, has_checkpoints, has_final, is_run = distributed.on_first_rank(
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
    elif has_checkpoints or (is_run and not (has_final and choice in ("best", "last"))):
        saved = store.choose(run.checkpoints, choice)
    if saved is not None:
        return Source(saved.folder, opened_on_first_rank(lambda: checkpoint_weights(saved, ema)), saved)

    path = run.final if is_run else path
    if ema:
        raise UserError(f"{path} holds no EMA. Only a run's checkpoints do.")
    return Source(path, opened_on_first_rank(lambda: open_weights(_weight_files(path))))


def open_pretrained(settings: PretrainedSection | None) -> Source | None:
    try:
        return open_source(settings.path, settings.checkpoint, settings.ema) if settings else None
    except UserError as error:
        raise UserError(f"pretrained.path: {error}") from error


def match_pretrained(recipe: Recipe, model: nn.Module, source: Source) -> Match:
    try:
        match = match_weights(model, recipe.adopt_weights(model, source.weights))
    except UserError as error:
        raise UserError(f"{source.path}: {error}") from error
    if not match.found:
        raise UserError(
            f"No tensor in {source.path} has a place in the model.\n  It holds: {some(match.unexpected)}\n"
            f"  The model has: {some(match.missing)}"
        )
    total = len(match.found) + len(match.missing)
    lines = [f"{source.path}: loaded {len(match.found)} of the model's {total} tensors"]
    for label, names in (("missing", match.missing), ("unexpected", match.unexpected)):
        lines.append(f"  {len(names)} {label}" + f": {some(names)}" * bool(names))
    say("\n".join(lines))
    return match


def start_from(learner: Learner, source: Source | None, folder: RunFolder) -> None:
    """The weights and the EMA of a new run."""
    kept = folder.checkpoints / PRETRAINED_FOLDER
    distributed.on_first_rank(lambda: shutil.rmtree(kept, ignore_errors=True))
    if source is None:
        learner.start_ema()
        return
    model = learner.model
    match = match_pretrained(learner.recipe, model, source)
    report = {"loaded": list(match.found), "missing": match.missing, "unexpected": match.unexpected}
    distributed.on_first_rank(
        lambda: folder.write_report("pretrained.json", {"path": str(source.path), **report})
    )
    load_weights(model, match.found, learner.masters)

    averaged: Mapping[str, str] = {}
    if ema := learner.start_ema():
        averaged = ema.twins
        ema.load(
            {context: match.found[target] for target, context in averaged.items() if target in match.found}
        )
    # Checkpoints leave these out, and their source may be gone by the time that the run resumes.
    frozen = [
        name
        for name, parameter in model.named_parameters()
        if name in match.found and not parameter.requires_grad and name not in averaged
    ]
    if frozen:
        with staged_together(kept) as partial:
            write_weights(((name, _as_stored(match.found[name])) for name in frozen), partial)


def _as_stored(weight: Weight) -> Tensor:
    """Only rank 0 writes, so the others need no more than its size."""
    value = weight.read() if distributed.rank() == 0 else None
    dtype = distributed.from_first_rank(getattr(value, "dtype", None))
    return torch.empty(weight.shape, dtype=dtype, device="meta") if value is None else value


def _weight_files(path: Path) -> list[Path]:
    if path.is_file():
        return [path]
    if not path.is_dir():
        raise UserError(f"There is no file or folder at {path}.")
    files = sorted([*path.glob("model*.safetensors"), *path.glob(ADAPTER_FILE)])
    if not files:
        raise UserError(f"{path} holds no run, no model*.safetensors and no {ADAPTER_FILE}.")
    return files
