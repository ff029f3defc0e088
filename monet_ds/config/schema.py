"""The keys that every recipe has. docs/configuration.md describes them."""

from pathlib import Path
from typing import Any, Literal, Self

from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt, model_validator

from monet_ds.config.data import DataSection
from monet_ds.config.fields import (
    CheckpointChoice,
    DeepSpeedSource,
    Fraction,
    LocalPath,
    ModelPath,
    Names,
    Seconds,
    Section,
    Seed,
    Steps,
)

Attention = Literal["sdpa", "flex", "flash"]
Kernels = Literal["auto", "torch", "triton"]
Precision = Literal["fp32", "bf16"]
Mode = Literal["train", "pretrain", "warmup", "test"]

DEBUG_FOLDER, LOGS_FOLDER = "debug", "logs"
ONE_DECAY = 0.5
"""In cycles of a cosine."""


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
    warmup_epochs: PositiveInt | None = None
    global_batch_size: PositiveInt = 128
    micro_batch_size: PositiveInt = 1
    precision: Literal["auto", "fp32", "bf16"] = "auto"
    activation_checkpointing: bool = False
    attention: Attention = "sdpa"
    liger: bool = False
    eval_every: PositiveInt | None = None
    eval_every_epochs: PositiveInt | None = None
    max_skipped_steps: NonNegativeInt = 3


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
    warmup_ratio: Fraction = 0.0
    min_ratio: float = Field(default=0.0, ge=0, le=1)
    cycles: PositiveFloat = ONE_DECAY

    @model_validator(mode="after")
    def _keys_agree(self) -> Self:
        if self.warmup_steps and self.warmup_ratio:
            raise ValueError("warmup_steps and warmup_ratio both give the warm-up. Set one of them to 0")
        if self.cycles != ONE_DECAY and self.decay != "cosine":
            raise ValueError("schedule.cycles needs schedule.decay=cosine")
        return self


class CheckpointSection(Section):
    every: PositiveInt | None = None
    every_epochs: PositiveInt | None = None
    every_minutes: PositiveFloat | None = 30.0
    keep: PositiveInt | None = 2
    allow_changes: bool = False


class EvalSection(Section):
    metric: str = "loss"
    better: Literal["lower", "higher"] | None = None
    min_delta: NonNegativeFloat = 0.0
    patience: PositiveInt | None = None
    save_rows: bool = False


class EmaSection(Section):
    start: float = Field(default=0.996, ge=0, le=1)
    end: float = Field(default=1.0, ge=0, le=1)
    evaluate: bool = False


class PretrainedSection(Section):
    path: LocalPath
    checkpoint: CheckpointChoice = "best"
    ema: bool = False


class WandbSection(Section):
    project: str = "monet-ds"
    entity: str | None = None
    name: str | None = None
    tags: Names = []


class TrackingSection(Section):
    wandb: WandbSection | None = None
    tensorboard: bool = False
    peak_tflops: PositiveFloat | None = None
    profile_steps: Steps = []


class TimeoutsSection(Section):
    """Seconds without progress on any rank. None is no limit."""

    start: Seconds | None = 600.0
    step: Seconds | None = 600.0
    save: Seconds | None = 3600.0
    load: Seconds | None = 3600.0
    convert: Seconds | None = 7200.0
    node: Seconds | None = 300.0
    """Seconds without a sign of life from one."""


class RunConfig(Section):
    """A recipe subclasses this to add its own section."""

    version: Literal[1] = 1
    recipe: str
    mode: Mode = "train"
    output_dir: LocalPath
    seed: Seed = 42
    deterministic: bool = False
    debug: bool = False
    debug_rows: PositiveInt = 20
    deepspeed: DeepSpeedSource = "zero3"
    deepspeed_overrides: dict[str, Any] = {}
    kernels: Kernels = "auto"
    model: ModelSection | None = None
    pretrained: PretrainedSection | None = None
    lora: LoraSection | None = None
    data: DataSection
    train: TrainSection = Field(default_factory=TrainSection)
    optimizer: OptimizerSection = Field(default_factory=OptimizerSection)
    schedule: ScheduleSection = Field(default_factory=ScheduleSection)
    ema: EmaSection | None = None
    eval: EvalSection = Field(default_factory=EvalSection)
    checkpoint: CheckpointSection = Field(default_factory=CheckpointSection)
    tracking: TrackingSection = Field(default_factory=TrackingSection)
    timeouts: TimeoutsSection = Field(default_factory=TimeoutsSection)

    @property
    def run_dir(self) -> Path:
        """A debug run keeps out of the real run's way."""
        return self.output_dir / DEBUG_FOLDER if self.debug else self.output_dir

    @property
    def data_in_use(self) -> DataSection:
        """The data section with this mode's rows as `train`, and only the sets that the mode scores."""
        if self.mode in ("train", "test"):
            return self.data
        changes: dict[str, Any] = {"eval": {}, "test": {}}
        if own := getattr(self.data, self.mode):
            changes |= {"train": own, "file_list": None, "weight_list": None, "holdout": None}
        return self.data.model_copy(update=changes)

    @property
    def epochs(self) -> int:
        return (self.train.warmup_epochs if self.mode == "warmup" else None) or self.train.epochs

    @property
    def evaluates_ema(self) -> bool:
        return self.ema is not None and self.ema.evaluate

    def without_teacher(self) -> Self:
        """For the commands that need the trained model alone."""
        return self

    @model_validator(mode="after")
    def _mode_has_rows(self) -> Self:
        data = self.data_in_use
        if self.mode != "test" and not (data.train or data.file_list):
            keys = "data.train" if self.mode == "train" else f"data.{self.mode} or data.train"
            raise ValueError(f"mode is {self.mode}, which needs rows in {keys}")
        return self

    @model_validator(mode="after")
    def _early_stopping_can_happen(self) -> Self:
        is_evaluated = (self.data.eval or self.data.scores_from_train) and (
            self.train.eval_every or self.train.eval_every_epochs
        )
        if self.eval.patience and self.mode == "train" and not is_evaluated:
            raise ValueError(
                "eval.patience needs data.eval or data.holdout, and train.eval_every or "
                "train.eval_every_epochs"
            )
        return self

    @model_validator(mode="after")
    def _default_learning_rate(self) -> Self:
        if self.optimizer.lr is None:
            self.optimizer.lr = 1e-4 if self.lora else 1e-5
        return self
