"""The keys that every recipe has. docs/configuration.md describes them."""

from typing import Any, Literal, Self

from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt, model_validator

from monet_ds.config.data import DataSection
from monet_ds.config.fields import DeepSpeedSource, Fraction, LocalPath, ModelPath, Names, Section, Seed

Kernels = Literal["auto", "torch", "triton"]


class ModelSection(Section):
    path: ModelPath


class LoraSection(Section):
    rank: PositiveInt = 16
    alpha: PositiveFloat = 32.0
    dropout: Fraction = 0.0
    targets: Names = Field(default=["all-linear"], min_length=1)


class TrainSection(Section):
    max_steps: PositiveInt | None = None
    epochs: PositiveInt = 1
    global_batch_size: PositiveInt = 128
    micro_batch_size: PositiveInt = 1
    precision: Literal["auto", "fp32", "bf16"] = "auto"
    activation_checkpointing: bool = False
    eval_every: PositiveInt | None = None


class GroupSection(Section):
    lr: NonNegativeFloat | None = None
    weight_decay: NonNegativeFloat | None = None


class OptimizerSection(Section):
    lr: NonNegativeFloat | None = None
    weight_decay: NonNegativeFloat = 0.01
    betas: tuple[Fraction, Fraction] = (0.9, 0.999)
    eps: PositiveFloat = 1e-8
    max_grad_norm: NonNegativeFloat = 1.0
    groups: dict[str, GroupSection] = {}


class ScheduleSection(Section):
    decay: Literal["constant", "linear", "cosine"] = "linear"
    warmup_steps: NonNegativeInt = 0
    min_ratio: float = Field(default=0.0, ge=0, le=1)


class RunConfig(Section):
    """A recipe subclasses this to add its own section."""

    version: Literal[1] = 1
    recipe: str
    output_dir: LocalPath
    seed: Seed = 42
    deepspeed: DeepSpeedSource = "zero3"
    deepspeed_overrides: dict[str, Any] = {}
    kernels: Kernels = "auto"
    model: ModelSection
    lora: LoraSection | None = None
    data: DataSection
    train: TrainSection = Field(default_factory=TrainSection)
    optimizer: OptimizerSection = Field(default_factory=OptimizerSection)
    schedule: ScheduleSection = Field(default_factory=ScheduleSection)

    @model_validator(mode="after")
    def _default_learning_rate(self) -> Self:
        if self.optimizer.lr is None:
            self.optimizer.lr = 1e-4 if self.lora else 1e-5
        return self
