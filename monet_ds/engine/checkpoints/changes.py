"""Finds what has changed since a checkpoint was saved, and decides whether the run may resume from it."""

from collections.abc import Mapping, Sequence
from pathlib import Path

from monet_ds import distributed
from monet_ds.config.changes import changed_settings
from monet_ds.config.data import Split
from monet_ds.config.schema import Precision, RunConfig
from monet_ds.data.model_files import commit_of
from monet_ds.engine.checkpoints.manifest import Identity, Origin, Progress, SavedCheckpoint
from monet_ds.engine.dataloader import RankDataLoader
from monet_ds.engine.evaluation import Evaluator
from monet_ds.engine.recipe import Recipe
from monet_ds.utils.errors import UserError
from monet_ds.utils.hashing import digest
from monet_ds.utils.progress import say
from monet_ds.utils.versions import ROW_RULES

# These keys may never change: the stored tensors would not fit, or the change could have no effect.
_ADAPTER_KEYS = {"lora", "lora.rank", "lora.targets", "lora.also_train"}
_PRETRAINED_KEYS = {"pretrained", "pretrained.path", "pretrained.checkpoint", "pretrained.ema"}
_NEVER_ALLOWED = {"recipe", "mode", "rl", *_ADAPTER_KEYS, *_PRETRAINED_KEYS}
# These keys affect training but not the meaning of a score, so the best score stays comparable.
_SCORE_NEUTRAL_KEYS = (
    *("optimizer.", "schedule.", "train.", "lora.dropout", "ema.start", "ema.end", "data.shuffle"),
    *("data.mixing", "data.cycle", "data.skip_ratio", "data.modality_weights", "data.buckets"),
)
_LENGTH_KEYS = ("max_steps", "epochs", "warmup_epochs")
_RESTART_HINT = (
    "To start a new run from these weights, set pretrained.path to this folder and choose another output_dir."
)
_MERGE_HINT = "To train new adapters on top, run `monet-ds export --merge` and set model.path to its output."


def identify(
    config: RunConfig, recipe: Recipe, precision: Precision, evaluators: Mapping[Split, Evaluator]
) -> Identity:
    """Returns the settings, base models and held-out rows that a resumed run is compared with."""
    settings = config.model_dump(mode="json")
    settings["train"]["precision"] = precision
    held_out = evaluators["eval"].sets if "eval" in evaluators else {}
    rows = {name: dataloader.content for name, dataloader in held_out.items()}
    answers = evaluators["eval"].answers if "eval" in evaluators else None
    if answers and config.eval.metric in answers.keys:  # Otherwise they do not affect the run.
        rows["eval.answers"] = answers.fingerprint
    return Identity(settings=settings, origins=_origins(recipe), held_out=digest(rows), row_rules=ROW_RULES)


def check_resumable(
    config: RunConfig,
    saved: SavedCheckpoint,
    now: Identity,
    dataloader: RankDataLoader,
    evaluators: Mapping[Split, Evaluator],
) -> Progress:
    """Moves `dataloader` to the checkpoint's position, and returns the progress to resume from.

    Raises UserError if the run has changed in a way that is not allowed.
    """
    manifest, saved_identity = saved.manifest, saved.manifest.identity
    changes = _setting_changes(config, saved_identity, now) | _origin_changes(
        saved_identity.origins, now.origins
    )
    # What only the corrected reading of rows has changed is announced, and needs no permission.
    position, corrections, is_corrected = manifest.data, list[str](), saved_identity.row_rules < now.row_rules
    has_other_held_out = saved_identity.held_out != now.held_out
    held_out = list(evaluators["eval"].sets.values()) if "eval" in evaluators else []
    if is_corrected:
        position, corrections = dataloader.after_corrections(position)
    if is_corrected and any(
        each.corrections() or (has_other_held_out and each.corpus.index.reasons) for each in held_out
    ):
        has_other_held_out = True
        corrections.append("the held-out rows differ")
    elif has_other_held_out:
        changes["held_out"] = "the rows of data.eval differ" + ", or how eval.answers is scored" * bool(
            config.eval.answers
        )
    # If settings changed, keep only the stream's lines about its sources, since the rest would repeat them.
    lines = [line for line in dataloader.changes_since(position) if line.startswith("source ") or not changes]
    notes = dataloader.load_state_dict(position)

    step, total_steps = manifest.progress.step, dataloader.total_steps
    has_momentum_schedule = manifest.ema_twins is not None and not (
        config.ema and config.ema.start == config.ema.end
    )
    has_rate_schedule = config.schedule.decay != "constant" or config.schedule.warmup_ratio
    has_phases = len(set(map(config.first_comparable_step, (total_steps, manifest.total_steps)))) > 1
    if total_steps != manifest.total_steps and (has_rate_schedule or has_momentum_schedule or has_phases):
        length_key = "train.max_steps" if config.train.max_steps else "train.epochs"
        then, train = saved_identity.settings["train"], now.settings["train"]
        is_from_corrections = corrections and all(then.get(key) == train[key] for key in _LENGTH_KEYS)
        (corrections if is_from_corrections else lines).append(
            f"the run had {manifest.total_steps} steps and now has {total_steps} ({length_key}), "
            "which reshapes its schedule"
        )

    lines = [*changes.values(), *lines]
    heading = f"The run in {config.run_dir} has changed since step {step}:"
    if changes.keys() & _NEVER_ALLOWED:
        remedy = _MERGE_HINT if changes.keys() & _ADAPTER_KEYS else _RESTART_HINT
        raise UserError("\n  ".join([heading, *lines]) + f"\nIt cannot resume with these changes. {remedy}")
    if total_steps < step:
        raise UserError(
            f"The run in {config.run_dir} is at step {step}, but would now end at step {total_steps}. "
            f"{_RESTART_HINT}"
        )
    if lines and not config.checkpoint.allow_changes:
        remedy = f"Undo the changes, or accept them with checkpoint.allow_changes=true. {_RESTART_HINT}"
        raise UserError("\n  ".join([heading, *lines]) + f"\n{remedy}")
    if lines:
        say("\n  ".join([heading, *lines, *notes]))
    if corrections:
        heading = "An earlier release misread some of this run's rows. It goes on with the corrected ones:"
        say("\n  ".join([heading, *corrections]))

    state = manifest.progress.model_copy()
    if state.best and (has_other_held_out or not all(key.startswith(_SCORE_NEUTRAL_KEYS) for key in changes)):
        say("Scores are no longer comparable, so the best score is reset.")
        state.best, state.evaluations_without_gain, state.evaluated_step = None, 0, None
    return state


def check_same_model(config: RunConfig, recipe: Recipe, saved: SavedCheckpoint) -> None:
    """Checks that the config describes the checkpoint's model, for scoring and export.

    Changes to the training settings are ignored.
    """
    before, current = saved.manifest.identity, _model_identity(config, recipe)
    changes = {
        key: line
        for key, line in _setting_changes(config, before, current).items()
        if key in {"recipe", "lora.alpha", *_ADAPTER_KEYS, *_PRETRAINED_KEYS, *_model_keys(config)}
        or key in getattr(config, "decoding_keys", ())
        or (key == "seed" and not recipe.bases)  # The recipe may initialise its frozen weights at random.
    }
    _refuse_other_model(config, saved, changes | _origin_changes(before.origins, current.origins))


def check_same_base(config: RunConfig, recipe: Recipe, saved: SavedCheckpoint) -> None:
    """Checks that this run has the same base model as the run whose weights it starts from.

    That run's checkpoint omits the weights that it kept frozen.
    """
    before, current = saved.manifest.identity, _model_identity(config, recipe)
    changes = _setting_changes(config, before, current) | _origin_changes(before.origins, current.origins)
    keys = {"model.path", *_model_keys(config)}
    _refuse_other_model(config, saved, {key: line for key, line in changes.items() if key in keys})


def _model_identity(config: RunConfig, recipe: Recipe) -> Identity:
    return Identity(settings=config.model_dump(mode="json"), origins=_origins(recipe), held_out="")


def _model_keys(config: RunConfig) -> Sequence[str]:
    """Returns the recipe's config keys that determine what its weights mean."""
    return getattr(config, "model_keys", ())


def _refuse_other_model(config: RunConfig, saved: SavedCheckpoint, changes: Mapping[str, str]) -> None:
    if changes and not config.checkpoint.allow_changes:
        heading = f"{saved.folder} was trained with different model settings:"
        remedy = "Undo the changes, or accept them with checkpoint.allow_changes=true."
        raise UserError("\n  ".join([heading, *changes.values()]) + f"\n{remedy}")


def _origins(recipe: Recipe) -> dict[str, Origin]:
    return distributed.run_on_rank0(
        lambda: {
            key: Origin(source=base.source, folder=str(base.folder), fingerprint=base.fingerprint())
            for key, base in recipe.bases.items()
        }
    )


def _setting_changes(config: RunConfig, before: Identity, current: Identity) -> dict[str, str]:
    return changed_settings(
        before.settings, current.settings, config, ignored=before.origins.keys() & current.origins.keys()
    )


def _origin_changes(before: Mapping[str, Origin], current: Mapping[str, Origin]) -> dict[str, str]:
    changes = {}
    for key in sorted(before.keys() & current.keys()):
        old, new = before[key].fingerprint, current[key].fingerprint
        if parts := [part for part in old | new if old.get(part) != new.get(part)]:
            changes[key] = (
                f"{key}: {current[key].source} is not the model that the run read from {before[key].folder}; "
                f"it differs in {', '.join(parts)}"
            )
            if commit := commit_of(before[key].source, Path(before[key].folder)):
                changes[key] += f". The run used its revision {commit}"
    return changes
