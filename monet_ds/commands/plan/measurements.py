"""Defines the measurements that `monet-ds tune` stores and `monet-ds plan` reads."""

from pathlib import Path
from typing import Any, Literal

from pydantic import BaseModel, ValidationError

from monet_ds.config.changes import changed_settings
from monet_ds.config.schema import RunConfig
from monet_ds.utils.errors import UserError
from monet_ds.utils.files import read_versioned

FORMAT_VERSION, CPU = 1, "CPU"
# Beside its tensors, a process needs CUDA's context, NCCL's buffers and room for fragmentation.
_RESERVE_BYTES, _RESERVE_SHARE = 3 * 2**30, 0.15
_BATCH_KEYS = ("train.micro_batch_size", "train.micro_batch_tokens")
# `changed_settings` ignores these keys, because a resumed run may change them, but they affect its speed.
_ALSO_COMPARED = (
    *("deepspeed", "deepspeed_overrides", "kernels", "deterministic"),
    *("data.train", "train.attention", "train.liger"),
)

Settings = dict[str, Any]
"""Settings map dotted config keys to their values."""


class Trial(BaseModel):
    """Holds the result of training with one combination of settings."""

    settings: Settings
    status: Literal["fits", "too little headroom", "out of memory", "failed"]
    seconds: float | None = None
    """This is the mean time of a step on the run's first rows."""
    peak: int | None = None
    """This is the peak memory of any rank in bytes, on the first rows and on the longest rows."""


class Measurements(BaseModel):
    """Holds the trials of one `tune` search, with the hardware and the config that they ran on."""

    version: int = FORMAT_VERSION
    device: str
    ranks: int
    memory: int
    """This is the memory of each device, in bytes."""
    config: dict[str, Any]
    trials: list[Trial] = []

    @classmethod
    def read(cls, config: RunConfig) -> "Measurements | None":
        """Returns the measurements in the config's output_dir, or None if there are none."""
        if not (path := measurements_file(config)).is_file():
            return None
        try:
            return cls.model_validate(read_versioned(path, FORMAT_VERSION))
        except ValidationError as error:
            raise UserError(f"{path} is damaged. Remove it, or run `monet-ds tune` again.") from error

    @property
    def is_of_gpus(self) -> bool:
        return self.device != CPU

    @property
    def fastest(self) -> Trial | None:
        fitting = (trial for trial in self.trials if trial.status == "fits")
        return min(fitting, key=lambda trial: trial.seconds or 0, default=None)

    def trial_of(self, config: RunConfig) -> Trial | None:
        """Returns a trial of exactly this config: one that completed, or else one that ran out of memory."""
        current = config.model_dump(mode="json")
        tunable, free_keys = tunable_settings(config), config.recipe_free_keys()
        # Free keys, which a resumed run may change, can also affect the speed. The exceptions have no dot:
        # they name whole sections that only other commands read.
        compared = [*_ALSO_COMPARED, *(key for key in free_keys if "." in key and key not in tunable)]
        differs = (_lookup(current, key) != _lookup(self.config, key) for key in compared)
        if any(differs) or changed_settings(self.config, current, config):
            return None
        trials = (trial for trial in self.trials if trial.settings == tunable and trial.status != "failed")
        return max(trials, key=lambda trial: bool(trial.seconds), default=None)


def measurements_file(config: RunConfig) -> Path:
    return config.output_dir / "tune.json"


def tunable_settings(config: RunConfig) -> Settings:
    """Returns the config's values of the keys that `tune` may vary."""
    values = config.model_dump(mode="json")
    return {key: _lookup(values, key) for key in (*_BATCH_KEYS, *config.speed_options(True, True))}


def with_reserve(peak: int) -> int:
    """Returns the device memory that a process needs if its tensors peak at `peak` bytes."""
    return round(peak * (1 + _RESERVE_SHARE)) + _RESERVE_BYTES


def _lookup(settings: Any, key: str) -> Any:
    for name in key.split("."):
        settings = settings.get(name) if isinstance(settings, dict) else None
    return settings
