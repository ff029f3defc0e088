"""The config of `recipe: latent`."""

from pydantic import Field, NonNegativeFloat, PositiveInt

from monet_ds.config.data import DataSection
from monet_ds.config.fields import LocalPath, ModelPath, Section
from monet_ds.config.schema import ModelSection, RunConfig


class ImageDataSection(DataSection):
    image_root: LocalPath = Field(default=".", validate_default=True)


class ImageBudgetSection(Section):
    row_tokens: PositiveInt = 1500
    image_tokens: PositiveInt = 1280


class LatentSection(Section):
    size: PositiveInt = 8
    teacher: ModelPath | None = None
    alignment_weight: NonNegativeFloat = 4.0
    observation_weight: NonNegativeFloat = 4.0
    image_budget: ImageBudgetSection = Field(default_factory=ImageBudgetSection)
    train_vision: bool = False


class LatentRun(RunConfig):
    model: ModelSection
    data: ImageDataSection
    latent: LatentSection = Field(default_factory=LatentSection)
