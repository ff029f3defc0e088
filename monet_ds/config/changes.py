"""Finds the differences between two configs that would change a run's result, as when it resumes."""

import json
import os
from collections.abc import Collection, Iterator, Mapping
from pathlib import Path
from typing import Any

from pydantic import BaseModel

from monet_ds.config.schema import RunConfig

# A resumed run may change these keys. A recipe adds more in its config's `free_keys`.
_FREE_KEYS = {
    # These decide only where and how a run executes.
    *("output_dir", "deepspeed", "deepspeed_overrides", "kernels", "deterministic", "checkpoint", "tracking"),
    *("train.micro_batch_size", "train.activation_checkpointing", "train.max_skipped_steps"),
    *("train.max_loss", "train.attention", "train.liger", "train.compile", "train.micro_batch_tokens"),
    *("data.workers", "data.prefetch", "data.index_dir", "data.index_workers"),
    *("data.max_broken_rows", "data.max_failed_rows", "debug", "debug_rows", "timeouts"),
    *("train.eval_every", "train.eval_every_epochs", "eval.patience", "eval.min_delta", "eval.save_rows"),
    # These are compared elsewhere, by their effect on the run's model, its length and its rows.
    *("model.revision", "data.columns", "eval.answers", "eval.scorer", "eval.samples"),
    *("train.max_steps", "train.epochs", "train.warmup_epochs", "data.max_samples"),
    *(
        "data.train",
        "data.pretrain",
        "data.warmup",
        "data.eval",
        "data.test",
        "data.file_list",
        "data.weight_list",
    ),
}


def changed_settings(
    then: Mapping[str, Any], now: Mapping[str, Any], config: RunConfig, ignored: Collection[str] = ()
) -> dict[str, str]:
    """Returns a sentence for each key whose change matters.

    `then` holds the stored settings, and `now` is `config` as plain data.
    """

    def has_moved(key: str, old: Any, new: Any) -> bool:
        """Returns whether a changed path is a data path, or has only moved along with the run folder."""
        if not (isinstance(old, str) and isinstance(new, Path)):
            return False
        relative_paths = os.path.relpath(old, then["output_dir"]), os.path.relpath(new, now["output_dir"])
        return key.startswith("data.") or relative_paths[0] == relative_paths[1]

    free_keys = {*_FREE_KEYS, *ignored, *config.recipe_free_keys()}
    return {
        key: f"{key} was {_show(old)} and is now {_show(new)}"
        for key, old, new, value in _differences(then, now, config, "", free_keys)
        if not has_moved(key, old, value)
    }


def _differences(
    then: Mapping[str, Any], now: Mapping[str, Any], section: Any, prefix: str, free_keys: set[str]
) -> Iterator[tuple[str, Any, Any, Any]]:
    """Yields each changed key, its old and new plain values, and its typed value in the config."""
    is_pydantic = isinstance(section, BaseModel)
    for name in now if is_pydantic else {**then, **now}:
        key, old, new = prefix + name, then.get(name), now.get(name)
        value = getattr(section, name) if is_pydantic else section.get(name)
        if key in free_keys:
            continue
        if is_pydantic and name not in then:  # a later release or recipe added this key
            default = type(section).model_fields[name].get_default(call_default_factory=True)
            if value == default:
                continue
        if isinstance(old, dict) and isinstance(new, dict):
            yield from _differences(old, new, value, f"{key}.", free_keys)
        elif old != new:
            yield key, old, new, value


def _show(value: Any) -> str:
    return "set" if isinstance(value, dict) else json.dumps(value, ensure_ascii=False)
