"""Defines the config of `recipe: llada`."""

import math
from typing import Annotated, Any, Literal, Self

from pydantic import Field, NonNegativeFloat, PositiveInt, model_validator

from monet_ds.config.fields import Fraction
from monet_ds.config.schema import ReplySection
from monet_ds.recipes.diffusion.config import DiffusionRun, LikelihoodSection, MethodSection
from monet_ds.recipes.rl.config import RL_CHART_GROUPS, RlRun, RlSection

Remasking = Literal["low_confidence", "random"]
Algorithm = Literal["origin", "maskgit_plus", "topk_margin", "entropy"]
Cache = Literal["none", "prefix", "dual"]
Rate = Annotated[float, Field(gt=0, le=1)]

MIN_MASK_RATE = 1e-3
_GRPO_DEFAULTS = {
    "advantage": "centred",
    "clip": (0.5, 0.5),
    "kl_weight": 0.04,
    "temperature": 0.9,
    "passes": 12,
}


class LladaSection(MethodSection):
    objective: Literal["sft", "pretrain"] = "sft"
    """Which tokens may be masked: with `sft` only those of the answer, and with `pretrain` all of a text."""
    pad_to_length: PositiveInt | None = None
    """Pad each SFT row with EOS up to this length."""
    pad_to_multiple: PositiveInt = 16
    """Pad an SFT row with EOS up to a multiple of this, if it is longer than `pad_to_length` or that is not
    set. With blocks, the block length is used instead."""
    random_length: float = Field(default=0.0, ge=0, le=1)
    """The fraction of pre-training steps in which all rows are cut to one random length, drawn uniformly up
    to `data.max_length`. The paper uses 0.01."""
    block_length: PositiveInt | None = None
    """Train [block diffusion](blocks.md) with blocks of this many tokens. The default is the model's own:
    blocks for LLaDA2 and SDAR, and full attention for most others."""
    shift: bool | None = None
    """Predict token i from the output at i - 1, as an autoregressive model does. A diffusion model keeps its
    own choice. For a Llama or Qwen the default is false."""
    noise: Literal["per_block", "per_row"] = "per_block"
    """Whether each block draws its own mask rate, or each row draws one. This matters only with blocks."""
    mask_rates: tuple[Rate, Rate] = (MIN_MASK_RATE, 1.0)
    """The range from which mask rates are drawn."""
    complementary: bool = False
    """Also train on a second copy of each row, which masks exactly the tokens that the first left clean."""
    weighting: Literal["elbo", "linear", "uniform", "cart"] = "elbo"
    """The [weight](llada.md#the-loss) of a token that was masked at the rate p: 1/p with `elbo`, 1 - p with
    `linear`, 1 with `uniform`, or Dream's `cart`, which grows with the clean tokens near it."""
    cart_decay: float = Field(default=0.1, gt=0, lt=1)
    """With `cart`, a clean token counts less by this fraction for each position of distance."""
    average: Literal["rows", "tokens", "masked"] | None = None
    """What the loss is a mean over: the global batch's `rows`, each a mean over its maskable tokens, all its
    maskable `tokens`, or its `masked` ones. The default is `rows` for SFT and `tokens` for pre-training."""
    balance_weight: NonNegativeFloat = 0.0
    """The weight of the [balancing loss](models.md#experts) of a model with experts."""

    @property
    def divisor(self) -> str:
        return self.average or ("rows" if self.has_prompts else "tokens")

    def as_bound(self) -> Self:
        """Returns the settings for held-out rows, under which the loss bounds the negative log-likelihood."""
        keys = ("mask_rates", "weighting", "average")
        return self.model_copy(update={key: LladaSection.model_fields[key].default for key in keys})

    @property
    def has_prompts(self) -> bool:
        return self.objective == "sft"

    @model_validator(mode="after")
    def _only_texts_are_cut(self) -> Self:
        if self.random_length and self.has_prompts:
            raise ValueError(
                "llada.random_length needs llada.objective=pretrain, since an answer is never cut"
            )
        return self

    @model_validator(mode="after")
    def _rates_are_in_order(self) -> Self:
        if self.mask_rates[0] > self.mask_rates[1]:
            raise ValueError("llada.mask_rates must give the lower rate first")
        return self


class GenerateSection(ReplySection):
    length: PositiveInt = 128
    """The number of masks that follow the prompt, which is the maximum length of a reply."""
    steps: PositiveInt | None = None
    """The number of sampling steps over all blocks. It must be a multiple of the number of blocks. The
    default is `length`. A block model rounds each block's share up."""
    block_length: PositiveInt | None = None
    """The number of tokens in a block. Blocks are revealed from left to right. It must divide `length`.
    The default is `length`, or a block model's own. Such a model attends in the blocks given here."""
    threshold: float | None = Field(default=None, ge=0, le=1)
    """Each step reveals the block's most likely token, and every other one with at least this probability.
    `steps` then has no effect. Fast-dLLM uses 0.9."""
    cache: Cache = "none"
    """The [approximate cache](decoding.md#caches) of a model with full attention: `prefix` reuses the tokens
    before the block, and `dual` also those after it. A block model always uses its exact cache."""
    temperature: NonNegativeFloat = 0.0
    """The sampling temperature. 0 is greedy."""
    top_p: float = Field(default=1.0, gt=0, le=1)
    """Sample only from the likeliest tokens whose probabilities add up to this. With `alg` it also changes
    the ranking, even at temperature 0."""
    top_k: PositiveInt | None = None
    """Sample only from this many of the likeliest tokens. It changes `alg`'s ranking as `top_p` does."""
    guidance: NonNegativeFloat = 0.0
    """The scale of classifier-free guidance, against a copy whose prompt is masked. Any value above 0 doubles
    the work."""
    remasking: Remasking = "low_confidence"
    """Which predicted tokens each step keeps: `low_confidence` keeps the most likely ones and masks the rest
    again, and `random` chooses at random."""
    alg: Algorithm | None = None
    """Use Dream's schedule, and keep tokens by one of its rules: by probability with `maskgit_plus`, by the
    lead over the second token with `topk_margin`, by low `entropy`, or at random with `origin`."""
    alg_temp: NonNegativeFloat = 0.0
    """With `alg`, draw the positions to reveal at this temperature, instead of taking the most confident."""
    ban_eos: bool = False
    """Never generate EOS."""
    eos_last: bool = False
    """Reveal EOS and end-of-turn tokens after all other tokens of a block. This helps if replies stop too
    early."""
    max_tokens: PositiveInt | None = None
    """The maximum number of tokens in a reply. It replaces `length`, rounded up to whole blocks, and a step
    reveals as many tokens as before."""

    @property
    def blocks(self) -> int:
        return self.length // (self.block_length or self.length)

    @property
    def is_random(self) -> bool:
        return bool(self.temperature or self.alg_temp or self.remasking == "random" or self.alg == "origin")

    def steps_for(self, block_length: int) -> int:
        """Returns a block's share of the steps."""
        return math.ceil((self.steps or self.length) * block_length / self.length)

    def for_max_tokens(self) -> Self:
        """Returns the settings with the `length` and `steps` that follow from `max_tokens`."""
        if self.max_tokens is None:
            return self
        block = self.block_length or self.max_tokens
        blocks = math.ceil(self.max_tokens / block)
        steps = self.steps and blocks * math.ceil(self.steps * block / self.length)
        return self.model_copy(update={"length": blocks * block, "steps": steps})

    @model_validator(mode="after")
    def _blocks_fit(self) -> Self:
        if self.length % (self.block_length or 1):
            raise ValueError(f"block_length ({self.block_length}) must divide length ({self.length})")
        if (self.steps or 0) % self.blocks and self.threshold is None:
            raise ValueError(
                f"steps ({self.steps}) must be a multiple of the number of blocks ({self.blocks})"
            )
        return self

    @model_validator(mode="after")
    def _one_rule_reveals(self) -> Self:
        rules = {
            "threshold": self.threshold is not None,
            "alg": self.alg,
            "remasking": self.remasking == "random",
        }
        if len(chosen := [name for name, is_set in rules.items() if is_set]) > 1:
            raise ValueError(f"{chosen[0]} and {chosen[1]} both choose the tokens to reveal. Leave one out")
        if self.alg_temp and self.alg in (None, "origin"):
            raise ValueError("alg_temp needs alg to be maskgit_plus, topk_margin or entropy")
        if self.eos_last and self.alg == "origin":
            raise ValueError("eos_last ranks tokens, but alg=origin reveals them at random. Leave one out")
        return self


class GuidedLikelihoodSection(LikelihoodSection):
    guidance: NonNegativeFloat = 0.0
    """The scale of classifier-free guidance when scoring, as `generate.guidance` is when sampling."""


class DiffusionRlSection(RlSection):
    method: Literal["espo", "grpo"] = "espo"
    """How a reply's probability is [estimated](reinforcement.md#masked-diffusion): by `espo`, or by `grpo`
    for diffu-GRPO. It chooses the defaults of other keys; those shown here are ESPO's."""
    draws: PositiveInt = 2
    """With `espo`, the number of pairs of complementary masks that estimate a reply's probability."""
    prompt_mask_rate: Fraction = 0.15
    """With `grpo`, the probability that a pass masks a token of the prompt."""

    @model_validator(mode="before")
    @classmethod
    def _with_the_methods_defaults(cls, values: Any) -> Any:
        return (
            _GRPO_DEFAULTS | values if isinstance(values, dict) and values.get("method") == "grpo" else values
        )


class LladaRun(DiffusionRun, RlRun):
    report_chart_groups = DiffusionRun.report_chart_groups + RL_CHART_GROUPS
    pretraining_override = "llada.objective=pretrain"

    llada: LladaSection = Field(default_factory=LladaSection)
    """The settings of the [masked-diffusion objective](llada.md)."""
    generate: GenerateSection = Field(default_factory=GenerateSection)
    """The settings of [`generate` and `eval --answers`](decoding.md#masked-diffusion)."""
    likelihood: GuidedLikelihoodSection = Field(default_factory=GuidedLikelihoodSection)
    rl: DiffusionRlSection | None = None
    """Train by [reinforcement learning](reinforcement.md). `{}` takes the defaults."""

    @property
    def method_name(self) -> str:
        return "llada"

    @property
    def model_keys(self) -> list[str]:
        """Returns the keys that decide what the trained weights mean."""
        return ["llada.shift", "llada.block_length"]

    def speed_options(self, has_gpu: bool, is_gathered: bool) -> dict[str, list[Any]]:
        options = super().speed_options(has_gpu, is_gathered)
        return options | ({"train.compile": [False]} if self.llada.balance_weight else {})

    @model_validator(mode="after")
    def _routers_can_be_read(self) -> Self:
        if self.llada.balance_weight and self.train.compile:
            raise ValueError(
                "llada.balance_weight reads the routers' outputs, which train.compile hides. Turn one off"
            )
        return self

    @model_validator(mode="after")
    def _suits_reinforcement(self) -> Self:
        if self.rl and self.llada.balance_weight:
            raise ValueError("llada.balance_weight has no effect under rl. Set it to 0")
        return self

    @model_validator(mode="after")
    def _padding_fits(self) -> Self:
        if (self.llada.pad_to_length or 0) > self.data.max_length:
            raise ValueError(
                f"llada.pad_to_length ({self.llada.pad_to_length}) is above data.max_length "
                f"({self.data.max_length}). Lower the first or raise the second"
            )
        return self
