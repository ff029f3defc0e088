"""Defines the config of `recipe: flexmdm`."""

from typing import Any, Literal

from pydantic import Field, NonNegativeFloat, PositiveInt, model_validator

from monet_ds.config.schema import ReplySection
from monet_ds.recipes.diffusion.config import DiffusionRun, MethodSection, TextDataSection

ScheduleName = Literal["linear", "geometric"]

_MODEL_KEYS = ("insertion_schedule", "unmasking_schedule", "pads", "layers_per_modulation")


class FlexDataSection(TextDataSection):
    max_length: PositiveInt = 1024


class FlexSection(MethodSection):
    objective: Literal["prompted", "transfer", "infilling"] = "prompted"
    """[Which tokens are noised](flexmdm.md#rows): the answer with `prompted`, a whole text with `transfer`,
    or a span inside a text with `infilling`."""
    insertion_schedule: ScheduleName = "linear"
    """The schedule of the times at which tokens are inserted as masks."""
    unmasking_schedule: ScheduleName = "linear"
    """The schedule of the times at which masks are revealed."""
    low_discrepancy: bool = True
    """Stratify the noise times: each row of a global batch, or of a held-out set, draws its time from an
    interval of its own, which is assigned at random."""
    pads: Literal["all", "one"] = "all"
    """Which pad tokens the model sees. With `all`, rows are padded to `data.max_length` + 1, as in the
    authors' model. With `one`, a row has only the pad at which its last gap is predicted, which saves the
    work on the others."""
    layers_per_modulation: PositiveInt = 8
    """The number of consecutive layers that share one AdaLN modulation."""
    initial_gap: float | None = Field(default=1.0, ge=1e-3, le=10**5)
    """The gap size that a newly initialised length head predicts. `null` uses the authors' initialisation,
    which predicts about 710, so that the insertion loss dominates the clipped gradient."""
    train_head: bool = False
    """With LoRA, also train the full weights of the token head."""

    @property
    def has_prompts(self) -> bool:
        return self.objective == "prompted"


class GenerateSection(ReplySection):
    steps: int = Field(default=1024, ge=2)
    """The number of sampling steps. With fewer steps, the sampler inserts the wrong number of masks more
    often."""
    unmasking: Literal["margin", "probability", "entropy", "leftmost", "tau_leaping"] = "margin"
    """Which masks a step reveals: those with the largest `margin` between the two likeliest tokens, the
    highest `probability` or the lowest `entropy`; the `leftmost` ones; or, with `tau_leaping`, random
    ones."""
    window: PositiveInt | None = 32
    """A step chooses among at most this many of the leftmost masks. With `null` it chooses among all."""
    window_factor: float = Field(default=5.0, ge=1)
    """A step that reveals K masks chooses among at most `window_factor` times K of the leftmost masks. It
    applies only if `window` is set."""
    insertion: Literal["poisson", "rounded"] = "poisson"
    """How many masks a step inserts into a gap. `poisson` draws the number. `rounded` rounds the expected
    number up or down at random, which has the same mean but inserts too many less often."""
    temperature: NonNegativeFloat | None = None
    """The sampling temperature. The default is 0, or 1 with `tau_leaping`. Greedy decoding [distorts the
    lengths of replies](results.md#answers-of-varying-length)."""
    ban_eos: bool = True
    """Never generate EOS. Turn this off if the training rows had EOS inside them."""
    max_tokens: PositiveInt | None = None
    """Cut a reply after this many tokens. That saves no time, since the model decides on the length."""


class FlexRun(DiffusionRun):
    pretraining_override = "flexmdm.objective=transfer"

    data: FlexDataSection
    flexmdm: FlexSection = Field(default_factory=FlexSection)
    """The settings of the [variable-length objective](flexmdm.md)."""
    generate: GenerateSection = Field(default_factory=GenerateSection)
    """The settings of [`generate` and `eval --answers`](decoding.md#flexmdm)."""

    @model_validator(mode="before")
    @classmethod
    def _is_not_reinforced(cls, values: Any) -> Any:
        if isinstance(values, dict) and values.get("rl") is not None:
            raise ValueError(
                "rl: FlexMDM cannot be trained by reinforcement learning. ESPO and diffu-GRPO estimate the "
                "probability of a reply of fixed length, and neither scores FlexMDM's insertions. Use "
                "recipe: llada"
            )
        return values

    @property
    def method_name(self) -> str:
        return "flexmdm"

    @property
    def model_keys(self) -> list[str]:
        """Returns the keys that must not change after training, because the weights depend on them."""
        keys = [f"flexmdm.{key}" for key in _MODEL_KEYS]
        return [*keys, "data.max_length"] if self.flexmdm.pads == "all" else keys
