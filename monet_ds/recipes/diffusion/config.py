"""Defines the config keys that both masked-diffusion recipes have."""

from typing import Any, ClassVar, Literal

from pydantic import Field, PositiveInt

from monet_ds.config.data import ChatDataSection
from monet_ds.config.fields import Section
from monet_ds.config.schema import DECODER_OPTIONS, ChartGroup, ModelSection, RunConfig


class TextDataSection(ChatDataSection):
    prompt_column: str = "prompt"
    """The column that holds the prompts. If you change it or `data.answer_column`, no other
    [form of row](formats.md#dialogues) is read."""
    answer_column: str = "answer"
    """The column that holds the answers."""
    text_column: str = "text"
    """The column that holds plain text."""


class MethodSection(Section):
    """Holds the keys that the `llada` and `flexmdm` sections share."""

    mask_token: str | None = Field(default=None, min_length=1)
    """The mask token. It is required for a model that has none of its own, and is added to the tokenizer if
    necessary."""
    chat_template: bool = True
    """Format the prompt and the answer with the tokenizer's chat template. If false, they are joined as they
    are."""
    add_bos: bool = False
    """Start each text that has no chat template with the BOS token, as Dream's base model needs."""
    turns: Literal["last", "random", "all"] = "last"
    """[Which answers](formats.md#which-answers-train) of a dialogue are trained on: the `last`, a `random`
    one each time the row is drawn, as in LLaDA's paper, or `all`, each as a sequence of its own."""

    @property
    def has_prompts(self) -> bool:
        """Returns whether a row is a prompt with its answer, rather than plain text."""
        raise NotImplementedError


class LikelihoodSection(Section):
    copies: PositiveInt = 128
    """The number of noised copies of each row from which the likelihood's bound is estimated. It is rounded
    up to whole batches."""
    batch_size: PositiveInt = 16
    """The number of copies that run at once. Their noise levels are spread evenly."""


class ExportSection(Section):
    names: Literal["base", "transformers"] = "base"
    """How a base model in a diffusion family's own format is exported: `base` keeps its tensor names and
    config keys, and `transformers` writes a Llama or Qwen model for Transformers."""


class DiffusionRun(RunConfig):
    free_keys: ClassVar[tuple[str, ...]] = ("generate", "likelihood", "export")
    report_chart_groups: ClassVar[tuple[ChartGroup, ...]] = (
        ChartGroup(
            "Loss by noise level",
            "The cross-entropy of a masked token, by its noise: the mask rate, or one minus "
            "FlexMDM's time. The dashed line is the start of the run, and the solid one its end.",
            "noise",
            is_binned=True,
        ),
    )

    model: ModelSection
    data: TextDataSection
    likelihood: LikelihoodSection = Field(default_factory=LikelihoodSection)
    """The settings of [`eval --likelihood`](evaluation.md#likelihood-and-perplexity)."""
    export: ExportSection = Field(default_factory=ExportSection)
    """The settings of [`export`](exports.md)."""

    @property
    def method_name(self) -> str:
        """Returns the name of the recipe's own config section."""
        raise NotImplementedError

    @property
    def method(self) -> MethodSection:
        return getattr(self, self.method_name)

    def speed_options(self, has_gpu: bool, is_gathered: bool) -> dict[str, list[Any]]:
        return DECODER_OPTIONS

    def saved_settings(self) -> dict[str, Any]:
        """Returns the settings that are saved beside the model, for decoding."""
        return self.method.model_dump() | {"max_length": self.data.max_length} | self.data.saved_settings()
