"""The keys that both masked-diffusion recipes have."""

from typing import Any, ClassVar, Literal, Self

from pydantic import Field, PositiveInt, model_validator

from monet_ds.config.data import DataSection
from monet_ds.config.fields import Section
from monet_ds.config.schema import ModelSection, RunConfig


class TextDataSection(DataSection):
    prompt_column: str = "prompt"
    answer_column: str = "answer"
    text_column: str = "text"


class MethodSection(Section):
    mask_token: str | None = Field(default=None, min_length=1)
    chat_template: bool = True
    turns: Literal["last", "random"] = "last"

    @property
    def has_prompts(self) -> bool:
        """Whether a row is a prompt and its answer, rather than a text."""
        raise NotImplementedError


class LikelihoodSection(Section):
    copies: PositiveInt = 128
    batch_size: PositiveInt = 16


class ExportSection(Section):
    names: Literal["base", "transformers"] = "base"


class DiffusionRun(RunConfig):
    free_keys: ClassVar[tuple[str, ...]] = ("generate", "likelihood", "export")

    model: ModelSection
    data: TextDataSection
    likelihood: LikelihoodSection = Field(default_factory=LikelihoodSection)
    export: ExportSection = Field(default_factory=ExportSection)

    @model_validator(mode="after")
    def _needs_no_flex_attention(self) -> Self:
        if self.train.attention == "flex":
            raise ValueError("train.attention=flex is for the masks of recipe: latent. Use sdpa or flash")
        return self

    @property
    def method_name(self) -> str:
        """Of the recipe's own section."""
        raise NotImplementedError

    @property
    def method(self) -> MethodSection:
        return getattr(self, self.method_name)

    def saved_settings(self) -> dict[str, Any]:
        return self.method.model_dump() | {"max_length": self.data.max_length}
