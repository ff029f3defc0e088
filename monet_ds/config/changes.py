"""Which differences between two configs would alter a run."""

import json
from collections.abc import Collection, Iterator, Mapping
from pathlib import Path
from typing import Any

from pydantic import BaseModel

_FREE = {
    # Where and how it runs.
    *("output_dir", "deepspeed", "deepspeed_overrides", "kernels", "deterministic", "checkpoint", "tracking"),
    *("train.micro_batch_size", "train.activation_checkpointing", "train.max_skipped_steps"),
    *("data.workers", "data.prefetch", "data.index_dir", "data.index_workers"),
    *("data.max_broken_rows", "data.max_failed_rows", "debug", "debug_rows"),
    *("train.eval_every", "train.eval_every_epochs", "eval.patience", "eval.min_delta", "eval.save_rows"),
    # What is compared by its effect: the run's length, and the rows themselves.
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
    then: Mapping[str, Any], now: Mapping[str, Any], config: BaseModel, ignored: Collection[str] = ()
) -> dict[str, str]:
    """A sentence for each key. `now` is `config` as plain data. A path may move, as a run folder may."""
    return {
        key: f"{key} was {_show(old)} and is now {_show(new)}"
        for key, old, new in _differences(then, now, config, "", _FREE | set(ignored))
    }


def _differences(
    then: Mapping[str, Any], now: Mapping[str, Any], section: Any, prefix: str, free: set[str]
) -> Iterator[tuple[str, Any, Any]]:
    is_model = isinstance(section, BaseModel)
    for name in now if is_model else {**then, **now}:
        key, old, new = prefix + name, then.get(name), now.get(name)
        value = getattr(section, name) if is_model else section.get(name)
        if key in free or (isinstance(value, Path) and old is not None):
            continue
        if is_model and name not in then:  # a key that a later release or recipe added
            default = type(section).model_fields[name].get_default(call_default_factory=True)
            if value == default:
                continue
        if isinstance(old, dict) and isinstance(new, dict):
            yield from _differences(old, new, value, f"{key}.", free)
        elif old != new:
            yield key, old, new


def _show(value: Any) -> str:
    return "set" if isinstance(value, dict) else json.dumps(value, ensure_ascii=False)
