"""Defines the config keys that every recipe has. docs/keys.md lists them.

The docstring after each field is user documentation: it goes into docs/keys.md, the JSON Schema and the
comments of generated configs.
"""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, ClassVar, Literal, NamedTuple, Self

from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt, model_validator

from monet_ds.config.data import DataSection
from monet_ds.config.fields import (
    CheckpointChoice,
    DeepSpeedSource,
    Fraction,
    LocalPath,
    ModelPath,
    Names,
    Revision,
    Seconds,
    Section,
    Seed,
    Steps,
)

Attention = Literal["auto", "sdpa", "varlen", "flex", "flash"]
Kernels = Literal["auto", "torch", "triton"]
Precision = Literal["fp32", "bf16"]
Mode = Literal["train", "pretrain", "warmup", "test"]

DEBUG_FOLDER, LOGS_FOLDER = "debug", "logs"
DECODER_OPTIONS: dict[str, list[Any]] = {
    "train.activation_checkpointing": [True, False],
    "train.compile": [False, True],
}
"""These are the values that `tune` tries for every shipped recipe."""
ONE_DECAY = 0.5
"""Half a cycle of a cosine is a single decay from the peak to the minimum."""


class ModelSection(Section):
    path: ModelPath
    """The model to load: a folder with safetensors weights, or `owner/name` or `owner/name/folder` on the
    Hugging Face Hub."""
    revision: Revision | None = None
    """The branch, tag or commit of a model on the Hub. A folder has none. The run records the commit that it
    used."""


class LoraSection(Section):
    rank: PositiveInt = 16
    """The rank of each adapter."""
    alpha: PositiveFloat = 32.0
    """An adapter's output is scaled by alpha / rank."""
    dropout: Fraction = 0.0
    """The dropout probability on the adapters' inputs, as in PEFT."""
    targets: Names = Field(default=["all-linear"], min_length=1)
    """The layers that get adapters, given as suffixes of their names. `all-linear` means every linear layer
    except the head, `lm_head`."""
    also_train: Names = []
    """The modules that are fully trained beside the adapters, given as suffixes of their names, such as
    `input_layernorm` or `lm_head`. PEFT calls them `modules_to_save`."""


class TrainSection(Section):
    max_steps: PositiveInt | None = None
    """The number of optimiser steps. It overrides `epochs`, and the rows repeat as often as needed unless
    `data.cycle` is false."""
    epochs: PositiveInt = 1
    """The number of passes over the training rows. The last step may have fewer rows."""
    warmup_epochs: PositiveInt | None = None
    """The number of epochs when `mode` is `warmup`. By default `epochs` applies."""
    global_batch_size: PositiveInt = 128
    """The number of rows in a step, over all ranks. For a new run without a token budget, it must be a
    multiple of the micro-batch size times the number of ranks. Gradient accumulation is derived from it."""
    micro_batch_size: PositiveInt | None = None
    """The number of rows that a rank runs at once. The default is 1, or as many as fit in
    `micro_batch_tokens`. It does not change the result."""
    micro_batch_tokens: PositiveInt | None = None
    """Fill each micro-batch up to this [token budget](performance.md#token-budgets), and balance the work
    between ranks. It does not change the result."""
    precision: Literal["auto", "fp32", "bf16"] = "auto"
    """The precision of the weights and activations. `auto` is bf16 on a GPU that supports it. Master weights,
    gradient accumulation and gradient reduction are always fp32."""
    activation_checkpointing: bool = False
    """Recompute each layer's activations in the backward pass, to save memory."""
    compile: bool = False
    """[Compile](performance.md#compiled-layers) each layer of a pretrained model's decoder."""
    attention: Attention = "auto"
    """The [attention kernel](performance.md#attention) of the shipped recipes' decoder. `auto` is `varlen` on
    a GPU in bf16, and `sdpa` elsewhere."""
    liger: bool = False
    """Use [Liger's kernels](performance.md#liger) in the shipped recipes' decoder."""
    eval_every: PositiveInt | None = None
    """Evaluate on `data.eval` every this many steps, as well as before and after training."""
    eval_every_epochs: PositiveInt | None = None
    """Evaluate on `data.eval` every this many epochs, as well as before and after training."""
    max_skipped_steps: NonNegativeInt = 3
    """The number of consecutive steps that may be skipped because their loss is [not
    finite](checkpoints.md#faults). One more ends the run."""
    max_loss: float | None = None
    """End the run if the loss is above this value for ten consecutive steps. Its checkpoints stay intact."""

    @model_validator(mode="after")
    def _one_row_without_a_budget(self) -> Self:
        if not (self.micro_batch_size or self.micro_batch_tokens):
            self.micro_batch_size = 1
        return self

    @model_validator(mode="after")
    def _one_way_to_fuse(self) -> Self:
        if self.compile and self.liger:
            raise ValueError("train.compile and train.liger fuse the same operations. Turn one of them off")
        return self


class GroupSection(Section):
    lr: NonNegativeFloat | None = None
    """The peak learning rate of this group, in place of `optimizer.lr`."""
    weight_decay: NonNegativeFloat | None = None
    """The weight decay of this group, in place of `optimizer.weight_decay`."""


class OptimizerSection(Section):
    lr: NonNegativeFloat | None = None
    """The peak learning rate. The default is 1e-5, or 1e-4 with LoRA."""
    weight_decay: NonNegativeFloat = 0.01
    """AdamW's decoupled weight decay. It never applies to norms and biases."""
    betas: tuple[Fraction, Fraction] = (0.9, 0.999)
    """The decay rates of Adam's two moments."""
    eps: PositiveFloat = 1e-8
    """The small constant that is added to Adam's denominator."""
    max_grad_norm: NonNegativeFloat = 1.0
    """The gradient is clipped to this norm. 0 turns clipping off."""
    groups: dict[str, GroupSection] = {}
    """Overrides for individual [parameter groups](configuration.md#optimiser-groups), by group name."""


class ScheduleSection(Section):
    decay: Literal["constant", "linear", "cosine"] = "linear"
    """How the learning rate falls after the warm-up."""
    warmup_steps: NonNegativeInt = 0
    """The number of steps over which the learning rate rises. Step s uses s / `warmup_steps` of the peak
    rate, so even the first step updates the weights."""
    warmup_ratio: Fraction = 0.0
    """The length of the warm-up as a fraction of all steps. It is an alternative to `warmup_steps`."""
    min_ratio: float = Field(default=0.0, ge=0, le=1)
    """The learning rate that the decay approaches, as a fraction of the peak rate."""
    cycles: PositiveFloat = ONE_DECAY
    """The number of cycles of the cosine schedule. 0.5 is a single decay; a whole number gives that many
    smooth waves, and ends at the peak rate."""

    @model_validator(mode="after")
    def _keys_agree(self) -> Self:
        if self.warmup_steps and self.warmup_ratio:
            raise ValueError("warmup_steps and warmup_ratio both give the warm-up. Set one of them to 0")
        if self.cycles != ONE_DECAY and self.decay != "cosine":
            raise ValueError("schedule.cycles needs schedule.decay=cosine")
        return self


class CheckpointSection(Section):
    every: PositiveInt | None = None
    """Save a checkpoint every this many steps."""
    every_epochs: PositiveInt | None = None
    """Save a checkpoint every this many epochs."""
    every_minutes: PositiveFloat | None = 30.0
    """Save a checkpoint every this many minutes. If several intervals are set, each of them triggers a
    save."""
    keep: PositiveInt | None = 2
    """The number of most recent checkpoints to keep, in addition to the best one. `null` keeps all."""
    allow_changes: bool = False
    """Resume from a checkpoint despite [changed settings](checkpoints.md#changed-settings)."""


class EvalSection(Section):
    metric: str = "loss"
    """The metric that picks the best checkpoint. It may be any key that is logged under `eval/`. If only
    `eval.answers` is scored, the default is `accuracy`."""
    better: Literal["lower", "higher"] | None = None
    """Whether `lower` or `higher` values of the metric are better. The default is `lower` for a loss, and
    `higher` for an accuracy or pass@k. For a recipe's own metric you must set it."""
    min_delta: NonNegativeFloat = 0.0
    """A score counts as a new best only if it beats the previous best by more than this."""
    patience: PositiveInt | None = None
    """Stop training after this many consecutive evaluations without a new best."""
    save_rows: bool = False
    """Also write each row's scores to `results/`. Rows then run one at a time."""
    answers: LocalPath | None = None
    """A file of questions whose [generated answers](scoring.md#during-training) are scored at each
    evaluation."""
    scorer: str | None = Field(default=None, pattern=r"^[\w.]+:[\w.]+$")
    """[Your own function](scoring.md#your-own-scorer) to score a reply, as `module:function`."""
    samples: int = Field(default=1, ge=1, le=1024)
    """The number of replies that are generated for each scored question, for pass@k."""


class ReplySection(Section):
    """Holds the `generate` keys that every recipe has."""

    system: str | None = None
    """The system text for prompts that have none of their own."""
    batch_size: PositiveInt = 16
    """The number of rows that a rank decodes at once."""


class EmaSection(Section):
    start: float = Field(default=0.996, ge=0, le=1)
    """The momentum of the moving average at the first step."""
    end: float = Field(default=1.0, ge=0, le=1)
    """The value to which the momentum rises linearly over the run."""
    evaluate: bool = False
    """Use the averaged weights for evaluation, the final test and `final/`, and by default in `eval` and
    `export`."""


class PretrainedSection(Section):
    path: LocalPath
    """The weights to load: a run or checkpoint, a folder with `model*.safetensors` or a PEFT adapter, one
    safetensors file, or a state dict such as [FlexMDM's](flexmdm.md#the-authors-weights)."""
    checkpoint: CheckpointChoice = "best"
    """The checkpoint to load if `pretrained.path` is a run: `best`, `last` or a step number."""
    ema: bool = False
    """If `pretrained.path` is a run or checkpoint, load its moving average instead of its trained weights."""


class WandbSection(Section):
    project: str = "monet-ds"
    """The name of the W&B project."""
    entity: str | None = None
    """The W&B team that owns the run. The default is your own."""
    name: str | None = None
    """The name of the run in W&B. The default is made of the names of the run folder and its parent."""
    tags: Names = []
    """The tags of the run in W&B."""


class TrackingSection(Section):
    wandb: WandbSection | None = None
    """Log to [Weights & Biases](tracking.md#weights--biases). `{}` takes the defaults."""
    tensorboard: bool = False
    """Write TensorBoard logs to `tensorboard/`. This needs the `tensorboard` extra."""
    peak_tflops: PositiveFloat | None = None
    """The peak TFLOP/s of one device, which is used to compute MFU. Common GPUs have a built-in value."""
    profile_steps: Steps = []
    """The steps to profile. Rank 0 writes a PyTorch trace of each to `traces/`, which Perfetto can open."""


class TimeoutsSection(Section):
    """Holds the seconds that may pass without progress on any rank. None means no limit."""

    start: Seconds | None = 600.0
    """The seconds allowed for all ranks to join the job, and then again for them to connect."""
    step: Seconds | None = 600.0
    """The seconds allowed without progress in training or evaluation."""
    save: Seconds | None = 3600.0
    """The seconds allowed without progress while saving."""
    load: Seconds | None = 3600.0
    """The seconds allowed without progress while fetching, indexing, verifying a checkpoint or loading
    weights."""
    convert: Seconds | None = 7200.0
    """The seconds allowed for converting a checkpoint to another layout."""
    compile: Seconds | None = 3600.0
    """The seconds allowed for compiling one graph. Within this time, a rank that compiles counts as making
    progress."""
    node: Seconds | None = 300.0
    """The seconds allowed without a heartbeat from a rank."""


class ChartGroup(NamedTuple):
    """Describes a section of the HTML report that charts some of a recipe's metrics."""

    heading: str
    note: str
    pattern: str
    """This regular expression matches the metrics' names, without the prefix that names their split."""
    is_binned: bool = False
    """If true, the metrics are named `PATTERN/LOW-HIGH`, and are drawn over those ranges."""
    split: Literal["train", "eval"] = "train"


class RunConfig(Section):
    """Holds the settings of a run. A recipe subclasses it to add its own section."""

    report_chart_groups: ClassVar[tuple[ChartGroup, ...]] = ()
    pipeline_score_titles: ClassVar[Mapping[str, str]] = {}
    """This maps each score that a pipeline's final table shows beside the accuracy to its column title."""
    pipeline_teacher_key: ClassVar[str | None] = None
    """A pipeline stage's `teacher` sets this dotted key."""
    pipeline_cache_key: ClassVar[str | None] = None
    """A pipeline stage's `cache` sets this dotted key."""
    pretraining_override: ClassVar[str | None] = None
    """This override makes the recipe train on the rows that `data tokenize` writes."""

    version: Literal[1] = 1
    """The version of the config's format."""
    recipe: str
    """The training method: `latent`, `llada`, `flexmdm`, or [your own](recipes.md) as `module:Class`. `media`
    has [data but no model](media.md)."""
    mode: Mode = "train"
    """Which [rows are trained on and scored](evaluation.md#modes)."""
    output_dir: LocalPath
    """The [run folder](configuration.md#the-run-folder), for checkpoints, logs and the final weights."""
    seed: Seed = 42
    """The random seed, which decides the order of the rows, the noise and the initial values of new
    weights."""
    deterministic: bool = False
    """Use PyTorch's deterministic algorithms, so that a run on a GPU [resumes
    exactly](checkpoints.md#resuming)."""
    debug: bool = False
    """Make a trial run on a few rows, in `OUTPUT_DIR/debug/`."""
    debug_rows: PositiveInt = 20
    """The number of rows that a `debug` run takes from each source."""
    deepspeed: DeepSpeedSource = "zero3"
    """How the model is sharded: `zero3`, `zero3_hpz`, `zero3_offload`, `zero2`, or the path of a [DeepSpeed
    JSON](configuration.md#your-own-deepspeed-json)."""
    deepspeed_overrides: dict[str, Any] = {}
    """Settings that are merged into the DeepSpeed config."""
    kernels: Kernels = "auto"
    """The implementation of the fused ops. `auto` is Triton on a GPU and PyTorch on a CPU. `triton` on a CPU
    runs Triton's interpreter."""
    model: ModelSection | None = None
    """The model to start from. The shipped recipes need one."""
    pretrained: PretrainedSection | None = None
    """Weights to [load on top of the model](checkpoints.md#starting-from-other-weights) before training."""
    lora: LoraSection | None = None
    """Train LoRA adapters. Without this section every weight trains; `{}` takes the defaults."""
    data: DataSection
    """The [rows to train and evaluate on](data.md), and how they are mixed."""
    train: TrainSection = Field(default_factory=TrainSection)
    """The run's length, batch sizes and precision."""
    optimizer: OptimizerSection = Field(default_factory=OptimizerSection)
    """AdamW's settings."""
    schedule: ScheduleSection = Field(default_factory=ScheduleSection)
    """The learning rate schedule."""
    ema: EmaSection | None = None
    """Keep a [moving average](evaluation.md#ema) of the weights. `{}` takes the defaults."""
    eval: EvalSection = Field(default_factory=EvalSection)
    """How the [best checkpoint](evaluation.md#the-best-checkpoint) is chosen."""
    checkpoint: CheckpointSection = Field(default_factory=CheckpointSection)
    """When to [save checkpoints](checkpoints.md), and how many to keep."""
    tracking: TrackingSection = Field(default_factory=TrackingSection)
    """Where [metrics](tracking.md) are logged, in addition to `metrics.jsonl`."""
    timeouts: TimeoutsSection = Field(default_factory=TimeoutsSection)
    """How many seconds the [watchdog](clusters.md#when-it-stalls) waits before it ends a stalled job. `null`
    means no limit."""

    @property
    def run_dir(self) -> Path:
        """Returns the run folder. A debug run gets a subfolder, so that it leaves the real run alone."""
        return self.output_dir / DEBUG_FOLDER if self.debug else self.output_dir

    @property
    def data_in_use(self) -> DataSection:
        """Returns the data section as the current `mode` uses it.

        The `pretrain` and `warmup` modes drop `eval` and `test`. Their own rows, if any, replace `train`.
        """
        if self.mode in ("train", "test"):
            return self.data
        changes: dict[str, Any] = {"eval": {}, "test": {}}
        if mode_sources := getattr(self.data, self.mode):
            changes |= {"train": mode_sources, "file_list": None, "weight_list": None, "holdout": None}
        return self.data.model_copy(update=changes)

    @property
    def epochs(self) -> int:
        return (self.train.warmup_epochs if self.mode == "warmup" else None) or self.train.epochs

    @property
    def max_batches(self) -> int | None:
        """Returns how many global batches `train.max_steps` takes."""
        return self.train.max_steps

    def steps_from(self, batches: int) -> int:
        """Returns how many optimiser steps that many global batches give."""
        return batches

    def recipe_free_keys(self) -> Sequence[str]:
        """Returns the recipe's own keys that a resumed run may change."""
        return getattr(self, "free_keys", ())

    @property
    def evaluates_ema(self) -> bool:
        return self.ema is not None and self.ema.evaluate

    @classmethod
    def warnings_from(cls, settings: Mapping[str, Any], history: Mapping[str, Sequence[float]]) -> list[str]:
        """Returns what a run's evaluations show to be wrong, for the terminal and the report.

        `settings` is the run's config by dotted key, and `history` holds each metric's logged values.
        """
        return []

    def first_comparable_step(self, total_steps: int) -> int:
        """Returns the first step whose weights are used as the final ones are. No earlier one is the best."""
        return 1

    def without_teacher(self) -> Self:
        """Returns a config that loads no teacher, for commands that need only the trained model."""
        return self

    def precomputed_folder(self) -> Path | None:
        """Returns the folder that `precompute` must fill before training, if there is one."""
        return None

    def settings_for_students(self) -> dict[str, Any]:
        """Returns the default settings of a pipeline stage whose teacher is this run's model."""
        return {}

    def check_teacher_stage(self, teacher: "RunConfig") -> None:
        """Raises a UserError if the model that `teacher` trains cannot be this run's teacher."""

    def speed_options(self, has_gpu: bool, is_gathered: bool) -> dict[str, list[Any]]:
        """Returns the values that `tune` tries for each key, with the one that saves most memory first.

        `is_gathered` is true if the weights are sharded or offloaded, and so must be gathered for each pass.
        """
        return {}

    def for_trials(self) -> tuple[Self, list[str]]:
        """Returns a config for `tune`'s trial runs, and notes on how it differs from this one."""
        return self, []

    @model_validator(mode="after")
    def _mode_has_rows(self) -> Self:
        data = self.data_in_use
        if self.mode != "test" and not (data.train or data.file_list):
            keys = "data.train" if self.mode == "train" else f"data.{self.mode} or data.train"
            raise ValueError(f"mode is {self.mode}, which needs rows in {keys}")
        return self

    @model_validator(mode="after")
    def _best_checkpoint_can_be_chosen(self) -> Self:
        has_loss = self.data.eval or self.data.scores_from_train
        if self.eval.answers and not has_loss and self.eval.metric == "loss":
            self.eval.metric = "accuracy"
        is_evaluated = (has_loss or self.eval.answers) and (
            self.train.eval_every or self.train.eval_every_epochs
        )
        if self.eval.patience and self.mode == "train" and not is_evaluated:
            raise ValueError(
                "eval.patience needs data.eval, data.holdout or eval.answers, and train.eval_every or "
                "train.eval_every_epochs"
            )
        return self

    @model_validator(mode="after")
    def _default_learning_rate(self) -> Self:
        if self.optimizer.lr is None:
            self.optimizer.lr = 1e-4 if self.lora else 1e-5
        return self
