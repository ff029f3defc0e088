"""The config of `recipe: latent`. docs/latent.md describes the keys."""

from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import BeforeValidator, Field, NonNegativeFloat, PositiveFloat, PositiveInt, model_validator

from monet_ds.config.data import DataSection
from monet_ds.config.fields import LocalPath, ModelPath, Section, merged
from monet_ds.config.schema import ModelSection, RunConfig
from monet_ds.errors import UserError
from monet_ds.recipes.saved_settings import read_settings


def _as_number(value: Any) -> Any:
    return int(value) if value in ("1", "2", "3") else value


Stage = Annotated[Literal[1, 2, 3, "plain"], BeforeValidator(_as_number)]
TeacherStage = Annotated[Literal[1, 2], BeforeValidator(_as_number)]
Alignment = Literal["pooled", "observations", "latent_ends", "latents"]
Layers = Literal["all", "last"]

_NEED_TEACHER_BLOCKS = ("latent_ends", "latents")
# Where Monet's settings differ from the fields' own defaults, which are those of stage 2.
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


class ImageDataSection(DataSection):
    image_root: LocalPath = Field(default=".", validate_default=True)


class ImageBudgetSection(Section):
    rule: Literal["global", "clear_question"] = "global"
    row_tokens: PositiveInt = 1500
    image_tokens: PositiveInt = 1280
    question_tokens: PositiveInt = 1280
    auxiliary_tokens: PositiveInt = 800
    min_tokens: PositiveInt | None = None


class MaskSection(Section):
    hide_slots: bool = False
    hide_question_images: bool = False
    confine_observations: bool = False
    show_auxiliary_images: bool = False


class AverageSection(Section):
    cross_entropy: Literal["token", "row"] = "token"
    alignment: Literal["token", "row"] = "row"


def _for_both_terms(value: Any) -> Any:
    return dict.fromkeys(AverageSection.model_fields, value) if isinstance(value, str) else value


class LatentSection(Section):
    stage: Stage = 2
    size: PositiveInt = 8
    observation_weight: NonNegativeFloat = 4.0
    only_observations: bool = False
    require_observations: bool = False
    average: Annotated[AverageSection, BeforeValidator(_for_both_terms)] = Field(
        default_factory=AverageSection
    )
    masks: MaskSection = Field(default_factory=MaskSection)
    image_budget: ImageBudgetSection = Field(default_factory=ImageBudgetSection)
    train_vision: bool = False
    resident_weights: Literal["auto", "always", "never"] = "auto"

    alignment: Alignment = "pooled"
    alignment_weight: NonNegativeFloat = 4.0
    alignment_layers: Layers = "all"
    alignment_gradient: Literal["latents", "full"] = "latents"
    cosine: Literal["features", "positions"] = "features"

    teacher: ModelPath | None = None
    teacher_cache: LocalPath | None = None
    teacher_batch_tokens: PositiveInt = 16384
    teacher_ema: bool = False
    teacher_stage: TeacherStage = 1
    teacher_masks: MaskSection = Field(default_factory=MaskSection)
    teacher_image_budget: ImageBudgetSection | None = None

    @property
    def has_blocks(self) -> bool:
        return self.stage in (2, 3)

    @property
    def teacher_budget(self) -> ImageBudgetSection:
        return self.teacher_image_budget or self.image_budget

    @property
    def teacher_has_same_images(self) -> bool:
        return self.stage == 2 and self.teacher_budget == self.image_budget

    @property
    def is_cached(self) -> bool:
        return bool(self.alignment_weight and self.teacher_cache)

    def check_teacher(self, trained: Mapping[str, Any]) -> None:
        """`trained` is what is known of the `latent` section that it was trained with."""
        if not (self.alignment_weight and self.teacher and self.teacher_stage == 2):
            return
        if trained.get("stage") in (1, "plain"):
            raise UserError(
                f"latent.teacher is a model of stage {trained['stage']}, whose layout has no latent blocks. "
                "Name the stage 2 model."
            )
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
        if stage == "3" and values["alignment"] in _NEED_TEACHER_BLOCKS:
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
    def _teacher_gives_the_targets(self) -> Self:
        if not self.alignment_weight:
            return self
        if self.alignment in _NEED_TEACHER_BLOCKS and self.teacher_stage == 1:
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


class GenerateSection(Section):
    max_tokens: PositiveInt = 1024
    temperature: NonNegativeFloat = 0.0
    top_p: float = Field(default=1.0, gt=0, le=1)
    top_k: PositiveInt | None = None
    repetition_penalty: PositiveFloat = 1.0
    latent_size: PositiveInt | None = None
    force_latents: bool = False
    batch_size: PositiveInt = 16


class LatentRun(RunConfig):
    free_keys: ClassVar[tuple[str, ...]] = (
        "generate",
        "latent.teacher_cache",
        "latent.teacher_batch_tokens",
        "latent.resident_weights",
    )

    model: ModelSection
    data: ImageDataSection
    latent: LatentSection = Field(default_factory=LatentSection)
    generate: GenerateSection = Field(default_factory=GenerateSection)

    def without_teacher(self) -> Self:
        return self.model_copy(update={"latent": self.latent.model_copy(update={"alignment_weight": 0.0})})
