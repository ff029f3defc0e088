"""The config of `recipe: llada`."""

from typing import Literal, Self

from pydantic import Field, PositiveInt, model_validator

from monet_ds.config.data import DataSection
from monet_ds.config.fields import Section
from monet_ds.config.schema import ModelSection, RunConfig


class TextDataSection(DataSection):
    prompt_column: str = "prompt"
    answer_column: str = "answer"
    text_column: str = "text"


class LladaSection(Section):
    objective: Literal["sft", "pretrain"] = "sft"
    mask_token: str | None = Field(default=None, min_length=1)
    chat_template: bool = True
    pad_to_length: PositiveInt | None = None
    pad_to_multiple: PositiveInt = 16


class LladaRun(RunConfig):
    model: ModelSection
    data: TextDataSection
    llada: LladaSection = Field(default_factory=LladaSection)

    @model_validator(mode="after")
    def _padding_fits(self) -> Self:
        if (self.llada.pad_to_length or 0) > self.data.max_length:
            raise ValueError(
                f"llada.pad_to_length ({self.llada.pad_to_length}) is above data.max_length "
                f"({self.data.max_length}). Lower the one or raise the other"
            )
        return self
