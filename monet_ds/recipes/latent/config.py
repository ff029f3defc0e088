"""Defines the config of `recipe: latent`. docs/keys.md lists the keys."""

import math
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import BeforeValidator, Field, NonNegativeFloat, PositiveFloat, PositiveInt, model_validator

from monet_ds.config.data import ChatDataSection
from monet_ds.config.fields import Fraction, LocalPath, ModelPath, Revision, Section, merged
from monet_ds.config.schema import DECODER_OPTIONS, ChartGroup, ModelSection, ReplySection, RunConfig
from monet_ds.recipes.latent.bypass import ROW_GAP, SWAP_METRICS, bypass_warnings
from monet_ds.recipes.rl.config import RL_CHART_GROUPS, Advantage, RlRun, RlSection
from monet_ds.recipes.saved_settings import read_settings
from monet_ds.utils.errors import UserError


def _as_number(value: Any) -> Any:
    return int(value) if value in ("1", "2", "3") else value


Stage = Annotated[Literal[1, 2, 3, "plain"], BeforeValidator(_as_number)]
TeacherStage = Annotated[Literal[1, 2], BeforeValidator(_as_number)]
Alignment = Literal["pooled", "observations", "latent_ends", "latents"]
Layers = Literal["all", "last"]
Bottleneck = Literal["none", "slots", "strict"]
BoxUnits = Literal["pixels", "fractions", "thousandths"]

INHERITED_KEYS = {"size", "masks", "pause_tokens"}
"""Under `rl`, these keys of `latent` default to those that the starting model was trained with."""

_ALIGNMENTS_WITH_TEACHER_LATENTS = ("latent_ends", "latents")
# The fields default to Monet's stage 2 settings. The other stages override them as follows.
_WITHOUT_LATENTS = {"alignment_weight": 0.0, "image_budget": {"row_tokens": 2000}}
_DEFAULTS: dict[str, dict[str, Any]] = {
    "plain": {**_WITHOUT_LATENTS, "observation_weight": 1.0},
    "1": {**_WITHOUT_LATENTS, "observation_weight": 2.0},
    "3": {
        "alignment": "latents",
        "alignment_weight": 2.0,
        "alignment_gradient": "full",
        "image_budget": {"row_tokens": 2000, "image_tokens": 2000},
    },
}


class ImageDataSection(ChatDataSection):
    image_root: LocalPath = Field(default=".", validate_default=True)
    """The folder or [zip archive](formats.md#images) in which the rows' relative image paths start."""


class ImageBudgetSection(Section):
    rule: Literal["global", "clear_question"] = "global"
    """How images share tokens. `global` has one budget for all images of a row. `clear_question` has one for
    the question's images and one for the auxiliary images."""
    row_tokens: PositiveInt = 1500
    """With the `global` rule, if a row's images have more tokens than this in total, they all shrink by the
    same ratio. The default depends on the stage."""
    image_tokens: PositiveInt = 1280
    """With the `global` rule, the maximum number of tokens of one image in a row that was over `row_tokens`.
    The default depends on the stage."""
    question_tokens: PositiveInt = 1280
    """With the `clear_question` rule, the maximum number of tokens of all the question's images together."""
    auxiliary_tokens: PositiveInt = 800
    """With the `clear_question` rule, the maximum number of tokens of all auxiliary images together."""
    min_tokens: PositiveInt | None = None
    """An image with fewer tokens than this is enlarged. The default is the image processor's own minimum."""


class MaskSection(Section):
    bottleneck: Bottleneck = "none"
    """With `slots`, [only the latent slots](bypass.md#the-bottleneck) attend to the question's images. With
    `strict`, they do so only in the rollout."""
    hide_slots: bool = False
    """Hide the latent slots from all tokens except slots."""
    hide_question_images: bool = False
    """Hide the question's images from all tokens outside them."""
    confine_observations: bool = False
    """Let the tokens in an observation attend only to the question's text and the latent slots."""
    show_auxiliary_images: bool = False
    """In stage 2, let every later token attend to an auxiliary image, and not only the slots of its block."""

    @property
    def has_bottleneck(self) -> bool:
        return self.bottleneck != "none"

    @model_validator(mode="after")
    def _image_reaches_the_answer(self) -> Self:
        if self.has_bottleneck and (self.hide_slots or self.hide_question_images):
            raise ValueError(
                "the bottleneck passes the question's images through the slots, so with hide_slots or "
                "hide_question_images the answer could not see them. Turn one off"
            )
        return self


class BlankingSection(Section):
    share: float = Field(default=0.0, ge=0, le=1)
    """The share of the training rows with a `bbox` in which that part of the question's image is
    [blanked](bypass.md#blanking)."""
    units: BoxUnits = "pixels"
    """Whether a box is in `pixels` of the stored image, or in `fractions` or `thousandths` of its sides."""


class AverageSection(Section):
    cross_entropy: Literal["token", "row"] = "token"
    """How the cross-entropy is averaged: `token` takes one mean over the global batch, and `row` the mean of
    the rows' own means."""
    alignment: Literal["token", "row"] = "row"
    """How the alignment loss is averaged: `token` takes one mean over the global batch, and `row` the mean of
    the rows' own means."""


def _for_both_losses(value: Any) -> Any:
    return dict.fromkeys(AverageSection.model_fields, value) if isinstance(value, str) else value


class LatentSection(Section):
    stage: Stage = 2
    """Monet's training [stage](latent.md#stages), or `plain` for ordinary SFT. It chooses the layout of a row
    and the defaults of some keys; the defaults shown here are stage 2's."""
    size: PositiveInt = 8
    """The number of latents in a block (K)."""
    observation_weight: NonNegativeFloat = 4.0
    """The cross-entropy weight of the tokens inside observation tags, which is Monet's gamma. The default
    depends on the stage."""
    only_observations: bool = False
    """Compute the cross-entropy only on the tokens inside observation tags."""
    require_observations: bool = False
    """Drop rows without an observation, as Monet does."""
    turns: Literal["last", "all"] = "last"
    """[Which answers](formats.md#which-answers-train) of a dialogue are trained on: the `last`, or `all`."""
    merge_crops: bool = False
    """Read a [trajectory](formats.md#crops-from-a-tool) in which a tool returns crops as one answer, whose
    auxiliary images are the crops."""
    average: Annotated[
        AverageSection,
        BeforeValidator(_for_both_losses, json_schema_input_type=AverageSection | Literal["token", "row"]),
    ] = Field(default_factory=AverageSection)
    """How the cross-entropy and the alignment loss are averaged. A plain `row` or `token` sets both."""
    masks: MaskSection = Field(default_factory=MaskSection)
    """Changes to the [attention mask](latent.md#ablations)."""
    lift_bottleneck_after: Fraction | None = Field(default=None, gt=0)
    """Train without `latent.masks.bottleneck` after this share of the steps."""
    blanking: BlankingSection = Field(default_factory=BlankingSection)
    """Hide what an auxiliary image shows in the question's image, in stages 1 and 2."""
    pause_tokens: bool = False
    """Feed the slots a [learnt embedding](bypass.md#pause-tokens) instead of latents, as a control."""
    image_budget: ImageBudgetSection = Field(default_factory=ImageBudgetSection)
    """How many [tokens the images get](latent.md#image-budgets)."""
    train_vision: bool = False
    """Also train the vision tower, its merger and the DeepStack mergers."""
    resident_weights: Literal["auto", "always", "never"] = "auto"
    """Whether ZeRO-3's weights [stay gathered during the rollout](performance.md#latent-steps). `auto` keeps
    them gathered if there is enough free memory."""
    rollout_rows: PositiveInt | None = None
    """The maximum number of rows that a rank rolls out together, in whole micro-batches. The default is as
    many of the step's rows as fit in memory."""
    cuda_graph: bool = False
    """Replay the rollout's rounds as a [CUDA graph](performance.md#latent-steps). This needs the weights to
    stay gathered (see `latent.resident_weights`)."""

    alignment: Alignment = "pooled"
    """[Which hidden states are aligned](latent.md#alignment) with the teacher's. The default depends on the
    stage."""
    alignment_weight: NonNegativeFloat = 4.0
    """The weight of the alignment loss: Monet's alpha times lambda in stage 2, and its beta in stage 3. At 0
    no teacher is needed. The default depends on the stage."""
    alignment_layers: Layers = "all"
    """Whether the hidden states of `all` layers are aligned, or only those of the `last`."""
    alignment_gradient: Literal["latents", "full"] = "latents"
    """With `latents`, the gradient of the alignment loss reaches the weights only through the latents. `full`
    is ordinary backpropagation. The default depends on the stage."""
    cosine: Literal["features", "positions"] = "features"
    """The axis along which the alignment's cosine is taken: `features` as in the paper, or `positions` as in
    Monet's code."""

    teacher: ModelPath | None = None
    """The folder or Hub name of the [teacher](teachers.md) model. The default is `model.path`."""
    teacher_revision: Revision | None = None
    """The branch, tag or commit of a teacher on the Hub."""
    teacher_cache: LocalPath | None = None
    """The folder in which `monet-ds precompute` stores the teacher's targets. Without it, the teacher runs
    during training."""
    teacher_batch_tokens: PositiveInt = 16384
    """The maximum number of tokens, including padding, in a batch of `precompute`."""
    teacher_ema: bool = False
    """Use a moving average of the student as the teacher."""
    teacher_stage: TeacherStage = 1
    """The stage in whose layout the teacher reads a row. The default is 2 if stage 3 aligns `latents` or
    `latent_ends`. With 2, the teacher rolls out K latents of its own, and `latent.teacher` or
    `latent.teacher_ema` must be set."""
    teacher_masks: MaskSection = Field(default_factory=MaskSection)
    """The attention ablations of a stage 2 teacher. It has the same keys as `latent.masks`. The default is
    what a frozen teacher was trained with, and none for a moving average."""
    teacher_image_budget: ImageBudgetSection | None = None
    """The teacher's image budget, with the same keys as `latent.image_budget`. The default is the student's,
    or for a stage 2 teacher the one that it was trained with."""

    @property
    def has_blocks(self) -> bool:
        """Returns whether this stage's rows have latent blocks."""
        return self.stage in (2, 3)

    @property
    def has_latents(self) -> bool:
        """Returns whether the model's hidden states are fed back into the blocks."""
        return self.has_blocks and not self.pause_tokens

    def lifting_step(self, total_steps: int) -> int | None:
        """Returns the first step without the bottleneck, if it is lifted. The last step is such a step."""
        share = self.lift_bottleneck_after
        return None if share is None else min(total_steps, int(round(share * total_steps, 6)) + 1)

    def masks_at(self, step: int, total_steps: int) -> MaskSection:
        """Returns the masks under which a step trains, and which its weights therefore need."""
        is_lifted = step >= (self.lifting_step(total_steps) or math.inf)
        return self.masks.model_copy(update={"bottleneck": "none"}) if is_lifted else self.masks

    @property
    def teacher_budget(self) -> ImageBudgetSection:
        return self.teacher_image_budget or self.image_budget

    @property
    def teacher_has_same_images(self) -> bool:
        return self.stage == 2 and self.teacher_budget == self.image_budget and not self.blanking.share

    @property
    def is_cached(self) -> bool:
        """Returns whether training reads the teacher's targets from a cache."""
        return bool(self.alignment_weight and self.teacher_cache)

    def check_teacher(self, trained: Mapping[str, Any]) -> None:
        """Raises a UserError if a stage 2 teacher was trained without latents, or with another K.

        `trained` holds the known keys of the `latent` section that the teacher was trained with.
        """
        if not (self.alignment_weight and self.teacher and self.teacher_stage == 2):
            return
        if trained.get("stage") in (1, "plain"):
            raise UserError(
                f"latent.teacher is a model of stage {trained['stage']}, whose layout has no latent blocks. "
                "Name the stage 2 model."
            )
        if trained.get("pause_tokens"):
            raise UserError("latent.teacher was trained with pause tokens, so it has no latents to roll out.")
        if trained.get("size", self.size) != self.size:
            raise UserError(
                f"latent.size is {self.size}, but latent.teacher was trained with {trained['size']} latents "
                "in a block. They must agree."
            )

    @model_validator(mode="before")
    @classmethod
    def _with_the_stages_defaults(cls, values: Any) -> Any:
        if not isinstance(values, dict):
            return values
        stage = str(values.get("stage"))
        values = merged(_DEFAULTS.get(stage, {}), values)
        if stage == "3" and values["alignment"] in _ALIGNMENTS_WITH_TEACHER_LATENTS:
            return {"teacher_stage": 2, **values}
        return values

    @model_validator(mode="after")
    def _teacher_reads_as_it_was_trained(self) -> Self:
        if self.alignment_weight and self.teacher_stage == 2:
            trained = read_settings("latent", Path(self.teacher)) if self.teacher else {}
            if self.teacher_image_budget is None and (trained or self.stage == 3):
                self.teacher_image_budget = ImageBudgetSection.model_validate(trained.get("image_budget", {}))
            if "teacher_masks" not in self.model_fields_set:
                self.teacher_masks = MaskSection.model_validate(trained.get("masks", {}))
        return self

    @model_validator(mode="after")
    def _suits_the_stage(self) -> Self:
        if not self.has_blocks and self.alignment_weight:
            raise ValueError(f"latent.alignment_weight must be 0 in stage {self.stage}, which has no latents")
        if not self.has_blocks and self.masks != MaskSection():
            raise ValueError(f"latent.masks are for stages 2 and 3, but latent.stage is {self.stage}")
        if self.stage == "plain" and self.only_observations:
            raise ValueError("latent.only_observations leaves nothing to learn: stage plain has no tags")
        if self.only_observations and not self.observation_weight:
            raise ValueError("latent.only_observations leaves nothing to learn at observation_weight 0")
        return self

    @model_validator(mode="after")
    def _remedies_can_work(self) -> Self:
        if self.pause_tokens and "alignment_gradient" not in self.model_fields_set:
            self.alignment_gradient = "full"
        is_strict = self.masks.bottleneck == "strict"
        if self.lift_bottleneck_after and not self.masks.has_bottleneck:
            raise ValueError(
                "latent.lift_bottleneck_after needs latent.masks.bottleneck. Without one, set it to null"
            )
        if is_strict and (self.pause_tokens or self.size == 1):
            raise ValueError(
                "under a strict bottleneck only a block's later latents carry the question's image, so it "
                "needs latent.size of 2 or more, and no pause tokens. Or set latent.masks.bottleneck=slots"
            )
        if self.blanking.share and self.stage not in (1, 2):
            raise ValueError(
                f"latent.blanking is for stages 1 and 2. Stage {self.stage} shows no auxiliary image, so the "
                "model would learn to answer about a part that it cannot see"
            )
        if self.pause_tokens and not self.has_blocks:
            raise ValueError(f"latent.pause_tokens are for stages 2 and 3, but latent.stage is {self.stage}")
        if self.pause_tokens and self.alignment_weight and self.alignment_gradient == "latents":
            raise ValueError("pause tokens feed no latents back, so set latent.alignment_gradient=full")
        if self.pause_tokens and self.alignment_weight and self.teacher_ema and self.teacher_stage == 2:
            raise ValueError(
                "with pause tokens, latent.teacher_ema has no latents to roll out. Name a latent.teacher, or "
                "set latent.alignment_weight=0"
            )
        return self

    @model_validator(mode="after")
    def _graph_has_gathered_weights(self) -> Self:
        if self.cuda_graph and self.resident_weights == "never":
            raise ValueError("latent.cuda_graph needs gathered weights, but latent.resident_weights is never")
        return self

    @model_validator(mode="after")
    def _teacher_gives_the_targets(self) -> Self:
        if not self.alignment_weight:
            return self
        if self.alignment in _ALIGNMENTS_WITH_TEACHER_LATENTS and self.teacher_stage == 1:
            raise ValueError(
                f"latent.alignment is {self.alignment}, but the layout of a stage 1 teacher has no latent "
                "blocks. Name a stage 2 model as latent.teacher and set latent.teacher_stage=2, or align at "
                "observations"
            )
        if self.teacher_stage == 1 and self.teacher_masks != MaskSection():
            raise ValueError("latent.teacher_masks need latent.teacher_stage=2")
        if self.teacher_ema and (self.teacher or self.teacher_cache):
            raise ValueError(
                "latent.teacher_ema follows the student, so it takes no latent.teacher and no teacher_cache"
            )
        if self.teacher_stage == 2 and not (self.teacher or self.teacher_ema):
            raise ValueError(
                "latent.teacher must name the stage 2 model whose latents are the targets. Or set "
                "latent.teacher_ema=true, or latent.alignment_weight=0"
            )
        return self


class GenerateSection(ReplySection):
    max_tokens: PositiveInt = 1024
    """The maximum number of tokens in a reply. Latent slots do not count."""
    temperature: NonNegativeFloat = 0.0
    """The sampling temperature. 0 is greedy."""
    top_p: float = Field(default=1.0, gt=0, le=1)
    """Sample only from the likeliest tokens whose probabilities add up to this, as in Transformers."""
    top_k: PositiveInt | None = None
    """Sample only from this many of the likeliest tokens, as in Transformers."""
    repetition_penalty: PositiveFloat = 1.0
    """The penalty on tokens that have already appeared, as in Transformers. 1 turns it off."""
    latent_size: PositiveInt | None = None
    """The number of latents in a block when decoding. The default is the number used in training."""
    force_latents: bool = False
    """Start every reply with a latent block."""
    swap_test: bool = True
    """In `eval --answers`, decode each reply [twice more](bypass.md#the-swap-test), with zeroed
    and with swapped latents."""


class LatentRlSection(RlSection):
    """Holds VLPO's defaults, and the treatment of the latents."""

    group_size: int = Field(default=8, ge=2, le=1024)
    temperature: float = Field(default=0.5, ge=0.01)
    passes: PositiveInt = 1
    advantage: Advantage = "normalised"
    clip: tuple[Fraction, NonNegativeFloat] = (0.2, 0.3)
    dual_clip: float | None = Field(default=3.0, gt=1)
    kl_weight: NonNegativeFloat = 0.01
    latents: Literal["through", "sampled", "vlpo"] = "through"
    """[How the latents learn](reinforcement.md#latents): by the gradient that flows `through` them, as
    `sampled` actions, or by Monet's `vlpo`."""
    latent_noise: PositiveFloat = 0.3
    """With `sampled`, the standard deviation of a latent's noise, as a share of its root mean square."""
    latent_clip: Fraction = 0.1
    """With `sampled`, a latent's ratio is clipped this far from 1."""
    latent_weight: PositiveFloat = 0.05
    """With `sampled`, a latent's loss and KL term count this much beside a token's. Their gradient is far
    noisier, and grows with the model's width."""
    vlpo_sigma: PositiveFloat = 10.0
    """With `vlpo`, the standard deviation of the Gaussian that scores a latent."""
    vlpo_off_by_one: bool = False
    """With `vlpo`, take the Gaussian's mean from the slot's own output, as Monet's code does. That is the
    next latent."""


class LatentRun(RlRun):
    free_keys: ClassVar[tuple[str, ...]] = (
        "generate",
        "latent.teacher_revision",
        "latent.teacher_cache",
        "latent.teacher_batch_tokens",
        "latent.resident_weights",
        "latent.rollout_rows",
        "latent.cuda_graph",
    )
    report_chart_groups = (
        ChartGroup(
            "Swap test",
            "These are held-out losses after a row's first block. The gap is how much the loss rises with "
            "the latents of a row whose answer differs. If it is near 0, the model bypasses its latents.",
            f"(.*/)?({'|'.join(SWAP_METRICS)}|{ROW_GAP})",
            split="eval",
        ),
        ChartGroup(
            "Latent health",
            "Latents that have collapsed have a rank near 1, a cosine above 0.9 or a slot cosine above 0.99. "
            "Such latents say little about their rows.",
            "latent_(rank|cosine|slot_cosine)",
        ),
        *RL_CHART_GROUPS,
    )
    pipeline_score_titles: ClassVar[Mapping[str, str]] = {
        "trigger_rate": "trigger rate",
        "accuracy_zeroed": "latents zeroed",
        "accuracy_swapped": "latents swapped",
    }
    pipeline_teacher_key = "latent.teacher"
    pipeline_cache_key = "latent.teacher_cache"

    model: ModelSection
    data: ImageDataSection
    latent: LatentSection = Field(default_factory=LatentSection)
    """The settings of [latent visual reasoning](latent.md)."""
    generate: GenerateSection = Field(default_factory=GenerateSection)
    """The settings of [`generate` and `eval --answers`](decoding.md#latent-reasoning)."""
    rl: LatentRlSection | None = None
    """Train by [reinforcement learning](reinforcement.md). `{}` takes the defaults."""

    @model_validator(mode="before")
    @classmethod
    def _reinforces_stage_3(cls, values: Any) -> Any:
        is_reinforced = isinstance(values, dict) and values.get("rl") is not None
        return merged({"latent": {"stage": 3, "alignment_weight": 0}}, values) if is_reinforced else values

    @model_validator(mode="after")
    def _suits_reinforcement(self) -> Self:
        if not self.rl:
            return self
        latent, trained = self.latent, read_settings("latent", Path(self.model.path))
        for key in (trained.keys() & INHERITED_KEYS) - latent.model_fields_set:
            setattr(latent, key, MaskSection.model_validate(trained[key]) if key == "masks" else trained[key])
        unfit = {
            f"latent.stage is {latent.stage}, but rl shows no auxiliary images. Set it to 3": latent.stage
            in (1, 2),
            "rl has no teacher, so latent.alignment_weight must be 0": latent.alignment_weight,
            "latent.lift_bottleneck_after would change the policy under rl": latent.lift_bottleneck_after,
            "rl gathers the weights, so latent.resident_weights cannot be never": latent.resident_weights
            == "never",
            f"rl.latents={self.rl.latents} needs latents, but latent.pause_tokens is on": latent.pause_tokens
            and self.rl.latents != "through",
        }
        if problems := [problem for problem, holds in unfit.items() if holds]:
            raise ValueError(problems[0])
        return self

    @classmethod
    def warnings_from(cls, settings: Mapping[str, Any], history: Mapping[str, Sequence[float]]) -> list[str]:
        return bypass_warnings(settings, history)

    @property
    def decoding_keys(self) -> list[str]:
        """Returns the keys that a run's own weights must be scored, decoded and exported with."""
        return ["latent.masks.bottleneck", "latent.lift_bottleneck_after", "latent.pause_tokens"]

    def first_comparable_step(self, total_steps: int) -> int:
        return self.latent.lifting_step(total_steps) or 1

    def without_teacher(self) -> Self:
        latent = self.latent.model_copy(update={"alignment_weight": 0.0})
        return super().without_teacher().model_copy(update={"latent": latent})

    def precomputed_folder(self) -> Path | None:
        return self.latent.teacher_cache if self.latent.is_cached else None

    def settings_for_students(self) -> dict[str, Any]:
        """Returns settings under which this model, as a teacher, reads rows as it did in its training."""
        trained = self.latent.model_dump() | {"masks": self.latent.masks_at(1, 1).model_dump()}
        return {"latent": {f"teacher_{key}": trained[key] for key in ("stage", "masks", "image_budget")}}

    def check_teacher_stage(self, teacher: RunConfig) -> None:
        self.latent.check_teacher(teacher.model_dump().get("latent", {}))

    def speed_options(self, has_gpu: bool, is_gathered: bool) -> dict[str, list[Any]]:
        options = dict(DECODER_OPTIONS)
        if self.latent.has_latents and is_gathered and not self.rl:
            options["latent.resident_weights"] = ["never", "always"]
        if self.latent.has_latents and has_gpu:
            options["latent.cuda_graph"] = [False, True]
        return options

    def for_trials(self) -> tuple[Self, list[str]]:
        if (cache := self.latent.teacher_cache) is None or cache.exists():
            return super().for_trials()
        online = self.latent.model_copy(update={"teacher_cache": None})
        note = (
            f"There is no {cache} yet, so the teacher ran online. The cached run will be faster and smaller."
        )
        return self.model_copy(update={"latent": online}), [note]
