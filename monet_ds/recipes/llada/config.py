"""The config of `recipe: llada`."""

from typing import Literal, Self

from pydantic import Field, NonNegativeFloat, PositiveInt, model_validator

from monet_ds.config.fields import Section
from monet_ds.recipes.diffusion.config import DiffusionRun, LikelihoodSection, MethodSection

Remasking = Literal["low_confidence", "random"]


class LladaSection(MethodSection):
    objective: Literal["sft", "pretrain"] = "sft"
    pad_to_length: PositiveInt | None = None
    pad_to_multiple: PositiveInt = 16
    random_length: float = Field(default=0.0, ge=0, le=1)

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


class GenerateSection(Section):
    length: PositiveInt = 128
    steps: PositiveInt | None = None
    block_length: PositiveInt | None = None
    temperature: NonNegativeFloat = 0.0
    guidance: NonNegativeFloat = 0.0
    remasking: Remasking = "low_confidence"
    ban_eos: bool = False
    eos_last: bool = False
    batch_size: PositiveInt = 16

    @property
    def blocks(self) -> int:
        return self.length // (self.block_length or self.length)

    @model_validator(mode="after")
    def _blocks_fit(self) -> Self:
        if self.length % (self.block_length or 1):
            raise ValueError(f"block_length ({self.block_length}) must divide length ({self.length})")
        if (self.steps or 0) % self.blocks:
            raise ValueError(
                f"steps ({self.steps}) must be a multiple of the number of blocks ({self.blocks})"
            )
        return self


class GuidedLikelihoodSection(LikelihoodSection):
    guidance: NonNegativeFloat = 0.0


class LladaRun(DiffusionRun):
    llada: LladaSection = Field(default_factory=LladaSection)
    generate: GenerateSection = Field(default_factory=GenerateSection)
    likelihood: GuidedLikelihoodSection = Field(default_factory=GuidedLikelihoodSection)

    @property
    def method_name(self) -> str:
        return "llada"

    @model_validator(mode="after")
    def _padding_fits(self) -> Self:
        if (self.llada.pad_to_length or 0) > self.data.max_length:
            raise ValueError(
                f"llada.pad_to_length ({self.llada.pad_to_length}) is above data.max_length "
                f"({self.data.max_length}). Lower the one or raise the other"
            )
        return self
