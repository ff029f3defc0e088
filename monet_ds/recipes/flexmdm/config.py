"""The config of `recipe: flexmdm`."""

from typing import Literal

from pydantic import Field, NonNegativeFloat, PositiveInt

from monet_ds.config.fields import Section
from monet_ds.recipes.diffusion.config import DiffusionRun, MethodSection, TextDataSection

ScheduleName = Literal["linear", "geometric"]

_MODEL_KEYS = ("insertion_schedule", "unmasking_schedule", "pads", "layers_per_modulation")


class FlexDataSection(TextDataSection):
    max_length: PositiveInt = 1024


class FlexSection(MethodSection):
    objective: Literal["prompted", "transfer", "infilling"] = "prompted"
    insertion_schedule: ScheduleName = "linear"
    unmasking_schedule: ScheduleName = "linear"
    low_discrepancy: bool = True
    pads: Literal["all", "one"] = "all"
    layers_per_modulation: PositiveInt = 8
    initial_gap: float | None = Field(default=1.0, ge=1e-3, le=10**5)
    train_head: bool = False

    @property
    def has_prompts(self) -> bool:
        return self.objective == "prompted"


class GenerateSection(Section):
    steps: int = Field(default=1024, ge=2)
    unmasking: Literal["margin", "probability", "entropy", "leftmost", "tau_leaping"] = "margin"
    window: PositiveInt | None = 32
    window_factor: float = Field(default=5.0, ge=1)
    insertion: Literal["poisson", "rounded"] = "poisson"
    temperature: NonNegativeFloat | None = None
    ban_eos: bool = True
    batch_size: PositiveInt = 16


class FlexRun(DiffusionRun):
    data: FlexDataSection
    flexmdm: FlexSection = Field(default_factory=FlexSection)
    generate: GenerateSection = Field(default_factory=GenerateSection)

    @property
    def method_name(self) -> str:
        return "flexmdm"

    @property
    def model_keys(self) -> list[str]:
        """Trained weights mean something else under other values of these."""
        own = [f"flexmdm.{key}" for key in _MODEL_KEYS]
        return [*own, "data.max_length"] if self.flexmdm.pads == "all" else own
