"""Defines the config keys of reinforcement learning that both families have."""

import re
from collections.abc import Sequence
from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, Field, NonNegativeFloat, PositiveInt, field_validator, model_validator

from monet_ds.config.fields import Fraction, Seconds, Section, as_list
from monet_ds.config.schema import ChartGroup, RunConfig
from monet_ds.utils.errors import suggestion

Advantage = Literal["normalised", "centred", "leave_one_out"]

SHIPPED_REWARDS = ("accuracy", "format", "length")
RL_CHART_GROUPS = (
    ChartGroup("Rewards", "Each is a mean over all replies of the latest rollout.", "reward(/.*)?"),
    ChartGroup(
        "Reinforcement learning",
        "A group is usable if its rewards differ. A falling trigger rate or swap gap means that the model is "
        "dropping its latents.",
        "kl|clipped|reply_tokens|unfinished|usable_groups|skipped_batches|trigger_rate|swap_gap",
    ),
)
_FREE_KEYS = (
    *("generate.batch_size", "generate.swap_test"),
    *("rl.reward_seconds", "rl.max_skipped_batches", "rl.log_replies_every"),
)
_TRL_NAMES = {
    "beta": "kl_weight",
    "epsilon": "clip",
    "num_generations": "group_size",
    "num_iterations": "passes",
    "reward_funcs": "rewards",
    "reward_weights": "rewards",
}


def _with_weights(value: Any) -> Any:
    return value if isinstance(value, dict) else dict.fromkeys(map(str, as_list(value)), 1.0)


class RlSection(Section):
    rewards: Annotated[
        dict[str, float],
        BeforeValidator(_with_weights, json_schema_input_type=dict[str, float] | list[str] | str),
    ] = Field(default={"accuracy": 1.0}, min_length=1)
    """The [rewards](reinforcement.md#rewards) with their weights: `accuracy`, `format`, `length`, or your own
    as `module:function`. In a list, each has the weight 1."""
    format: str = r"\\boxed\{.*\}"
    """The reward `format` is 1 if this regular expression occurs in the reply. A dot matches line breaks."""
    reward_seconds: Seconds = 120.0
    """The seconds that a reward function may take for one group. If it takes longer, the run ends."""
    prompt_suffix: str | None = None
    """A text that is added to the last question of each row."""
    group_size: int = Field(default=6, ge=2, le=1024)
    """The number of replies to each prompt (G)."""
    temperature: float = Field(default=1.0, ge=0.01)
    """The temperature at which the replies are sampled. The other options are those of `generate`."""
    passes: PositiveInt = 8
    """The number of optimiser steps that each global batch of a rollout gives."""
    batches: PositiveInt = 1
    """The number of global batches that a rollout samples at once, on the same weights."""
    advantage: Advantage = "leave_one_out"
    """A reply's advantage is its reward minus the mean of its group with `centred`, and that over their
    standard deviation with `normalised`. `leave_one_out` subtracts the mean of the other replies."""
    clip: tuple[Fraction, NonNegativeFloat] = (0.2, 0.2)
    """The ratio of new to old probabilities is clipped this far below 1, and this far above."""
    dual_clip: float | None = Field(default=None, gt=1)
    """With a negative advantage, the ratio counts as at most this."""
    kl_weight: NonNegativeFloat = 0.001
    """The weight of the KL term against the starting model (beta). At 0 that model is not run."""
    filter: bool = True
    """Leave out the groups whose rewards are all equal, and so teach nothing."""
    max_accuracy: float | None = Field(default=None, gt=0, le=1)
    """Train only on the groups with a right reply, and at most this share of right ones. Monet uses 0.6."""
    max_skipped_batches: PositiveInt = 50
    """The number of consecutive batches that may have no usable group. One more ends the run."""
    log_replies_every: PositiveInt = 10
    """Log a few replies of the first rollout, and then of one in this many."""

    @property
    def needs_answers(self) -> bool:
        return bool(self.max_accuracy or {"accuracy", "length"} & self.rewards.keys())

    @property
    def own_rewards(self) -> list[str]:
        return [name for name in self.rewards if name not in SHIPPED_REWARDS]

    @model_validator(mode="before")
    @classmethod
    def _has_no_names_of_trl(cls, values: Any) -> Any:
        for name in _TRL_NAMES.keys() & values.keys() if isinstance(values, dict) else ():
            raise ValueError(f"TRL's '{name}' is called rl.{_TRL_NAMES[name]} here")
        return values

    @model_validator(mode="after")
    def _can_keep_a_group(self) -> Self:
        if self.max_accuracy and self.max_accuracy < 1 / self.group_size:
            raise ValueError(
                f"rl.max_accuracy would keep no group, since one right reply of {self.group_size} exceeds it"
            )
        return self

    @field_validator("rewards")
    @classmethod
    def _are_named_well(cls, rewards: dict[str, float]) -> dict[str, float]:
        for name in rewards:
            if name not in SHIPPED_REWARDS and not re.fullmatch(r"[\w.]+:[\w.]+", name):
                raise ValueError(
                    f"'{name}' is no reward. {suggestion(name, SHIPPED_REWARDS)} Name your own as "
                    "module:function"
                )
        if not any(rewards.values()):
            raise ValueError("all weights are 0, so there is nothing to learn")
        return rewards

    @field_validator("format")
    @classmethod
    def _is_a_pattern(cls, pattern: str) -> str:
        try:
            re.compile(pattern)
        except re.error as error:
            raise ValueError(f"this is no regular expression: {error}") from error
        return pattern


class RlRun(RunConfig):
    """Serves as the base class of the configs whose recipes can train by reinforcement learning."""

    rl: RlSection | None = None

    @property
    def max_batches(self) -> int | None:
        """Returns how many batches `train.max_steps` takes if none is skipped."""
        if not (self.rl and self.train.max_steps):
            return self.train.max_steps
        return -(-self.train.max_steps // (self.rl.passes * self.rl.batches)) * self.rl.batches

    def steps_from(self, batches: int) -> int:
        steps = batches * (self.rl.passes if self.rl else 1)
        return min(steps, self.train.max_steps or steps)

    def recipe_free_keys(self) -> Sequence[str]:
        """Under `rl`, the settings of `generate` decide the replies that train."""
        keys = super().recipe_free_keys()
        return [*(key for key in keys if key != "generate"), *_FREE_KEYS] if self.rl else keys

    def without_teacher(self) -> Self:
        return self.model_copy(update={"rl": None})

    def for_trials(self) -> tuple[Self, list[str]]:
        if not (self.rl and (self.rl.filter or self.rl.max_accuracy)):
            return self, []
        unfiltered = self.rl.model_copy(update={"filter": False, "max_accuracy": None})
        return self.model_copy(update={"rl": unfiltered}), ["Every group trained, whatever its rewards."]

    @model_validator(mode="after")
    def _ratios_are_sound(self) -> Self:
        if self.rl and self.lora and self.lora.dropout:
            raise ValueError("rl compares a reply's probabilities between passes, so set lora.dropout=0")
        if self.rl and self.rl.kl_weight and self.pretrained and self.mode != "test":
            raise ValueError(
                "the KL term's reference is model.path, so rl cannot start from pretrained.path. Run "
                "`monet-ds export --merge` and name its output as model.path, or set rl.kl_weight=0"
            )
        return self
