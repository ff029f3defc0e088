"""Defines the interface between the training loop and a recipe. docs/recipes.md is the user guide."""

import inspect
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from types import MappingProxyType
from typing import Any, ClassVar, NamedTuple, Protocol

import numpy as np
import torch
from torch import Tensor, nn

from monet_ds.config.data import DataSection, Split
from monet_ds.config.schema import RunConfig
from monet_ds.config.stored_runs import CheckpointSelector
from monet_ds.data.corpus import Corpus
from monet_ds.data.media.reader import MediaReader as MediaReader
from monet_ds.data.reader import Span
from monet_ds.data.rows import Fields, Measure
from monet_ds.data.run_data import AnyReader
from monet_ds.distributed.zero.parameters import gather_full
from monet_ds.engine.weights import load_weights, match_weights
from monet_ds.models.checkpoint import Checkpoint
from monet_ds.models.footprint import Footprint
from monet_ds.models.loading import Placement
from monet_ds.models.weights import Weight, named_tensors, write_weights
from monet_ds.utils.errors import UserError
from monet_ds.utils.hashing import digest

DeferredMetrics = Callable[[], Mapping[str, float]]
"""Returns metrics that are computed while the next step runs."""


class Batch(Protocol):
    """Holds one micro-batch. It must be a dataclass, whose tensors the engine moves to the device."""

    @property
    def counts(self) -> Mapping[str, float]:
        """Returns this micro-batch's share of each loss term's denominator."""


@dataclass(frozen=True)
class Backprop:
    """Holds everything that a recipe needs to turn its summed losses into gradients."""

    scales: Mapping[str, float]
    """Holds the factor for each term's sum, which applies the term's weight and the global denominator."""
    backward: Callable[[Tensor], None]
    """Backpropagates a part of the objective now. Each graph can be backpropagated only once."""
    step: int
    total_steps: int


class Loss(NamedTuple):
    """Holds the result of a recipe's forward pass on one micro-batch."""

    sums: Mapping[str, Tensor]
    """Holds each loss term, summed over the micro-batch."""
    objective: Tensor | None = None
    """Holds the scalar that remains to be backpropagated. It defaults to the sums times their scales."""
    metrics: Mapping[str, tuple[Tensor | float, Tensor | float]] = MappingProxyType({})
    """Holds a sum and a count for each metric. Metrics are only reported."""


class GeneratedScores(Protocol):
    """Scores a model by the answers that it generates during training."""

    keys: list[str]
    """These are the names of the metrics."""
    fingerprint: str
    """This hash changes whenever the scores would no longer be comparable."""

    def score(self, model: Any, between_batches: Callable[[], None]) -> dict[str, Any]:
        """Returns the report of `eval --answers`. Every rank must call this."""


class Reader(ABC):
    """Implements RowReader with defaults, as a base class for users' recipes."""

    def __init__(self, config: Any) -> None:
        self.config = config

    @cached_property
    def fingerprint(self) -> str:
        """Returns a hash of the reader's source files, `model`, `data.max_length` and the recipe's keys."""
        config = self.config
        sources = (inspect.getsourcefile(kind) for kind in type(self).__mro__ if issubclass(kind, Reader))
        return digest(
            [Path(source).read_bytes() for source in sources if source],
            config.model_dump(mode="json", exclude=set(RunConfig.model_fields) - {"model"}),
            config.data.model_dump(mode="json", exclude=set(DataSection.model_fields) - {"max_length"}),
        )

    def measure(self, fields: Fields) -> Measure:
        return Measure(1)

    @abstractmethod
    def decode(self, fields: Fields, rng: np.random.Generator) -> Any: ...

    @abstractmethod
    def collate(self, samples: Sequence[Any]) -> Batch: ...

    def preview(self, sample: Any) -> Sequence[Span]:
        return [Span("context", 1, 0.0, repr(sample))]


class Recipe(ABC):
    """Defines a training method. Its constructor checks everything that it can without loading weights.

    The loss of a global batch is the sum over terms of `weight * total of sums / total of counts`.
    """

    config_class: ClassVar[type[RunConfig]] = RunConfig
    reader: AnyReader
    """The reader's `collate` must return a Batch."""
    term_weights: Mapping[str, float]
    metric_names: Sequence[str] = ()
    group_names: Sequence[str] = ("model",)
    """Lists the keys that `parameter_groups` will return."""

    def __init__(self, config: Any) -> None:
        self.config = config

    @abstractmethod
    def build_model(self, placement: Placement) -> nn.Module: ...

    @abstractmethod
    def loss(self, model: Any, batch: Any, backprop: Backprop | None) -> Loss:
        """Runs the forward pass on one micro-batch, and returns the summed loss terms.

        `backprop` is None in evaluation. Every rank must call the same modules, whichever rows it has.
        """

    def prepare_step(self, model: Any, batches: Sequence[Any], backprop: Backprop | None) -> Sequence[Batch]:
        """Does the work that a step's micro-batches share, and returns the batches to pass to `loss`.

        Every rank calls this before a step of training or evaluation. The batches are still on the host.
        """
        return batches

    def parameter_groups(self, model: Any) -> Mapping[str, Sequence[nn.Parameter]]:
        return {"model": [parameter for parameter in model.parameters() if parameter.requires_grad]}

    def flops(self, model: Any, lengths: Sequence[int]) -> float | None:
        """Returns the FLOPs of a training step on rows of these lengths, for MFU."""
        return None

    def save(self, model: Any, folder: Path) -> None:
        """Writes the model's weights to `folder`. Every rank calls this."""
        tensors = named_tensors(model).items()
        write_weights(((name, gather_full(tensor)) for name, tensor in tensors), folder)

    # The members below serve the shipped recipes, and may change.

    bases: Mapping[str, Checkpoint] = MappingProxyType({})
    """Holds the pretrained models that the run reads again when it resumes, by config key."""

    start_notes: Sequence[str] = ()
    """These lines are printed when training starts."""

    held_out_metric_names: Sequence[str] = ()
    """These are like `metric_names`, but only evaluation reports them."""

    uncounted_work: Sequence[str] = ()
    """These sentences tell `plan` what `flop_counter` leaves out."""

    evaluator_class: ClassVar[Any] = None
    """If set, this subclass of `Evaluator` scores the held-out sets."""

    def adapt_dataloader(self, dataloader: Any, longest_only: bool) -> Any:
        """Returns the `RankDataLoader` that gives the training steps their micro-batches."""
        return dataloader

    def set_step(self, step: int, total_steps: int) -> None:  # noqa: B027 (optional)
        """Names the step that is about to train, or whose weights are about to be scored or saved."""

    def check_final(self, folder: Path) -> None:  # noqa: B027 (optional)
        """Checks that the config suits a run's final weights, when no checkpoint is left to compare with."""

    def start_scoring(self) -> None:  # noqa: B027 (optional)
        """Announces that the batches of a held-out set follow."""

    @classmethod
    def build_reader(cls, config: Any) -> AnyReader:
        """Returns only the reader, for commands that look at rows and need no model."""
        return cls(config).reader

    def check_data(self, corpora: Sequence[Corpus]) -> None:  # noqa: B027 (optional)
        """Checks all rows that the run will read, before the weights load. Every rank must call this."""

    def verify_cache(self) -> None:  # noqa: B027 (optional)
        """Checks a precomputed cache for damage. It may be slow, so only `launch` calls it, and no rank."""

    def check_for_gpus(self) -> None:  # noqa: B027 (optional)
        """Checks the options that take effect only on GPUs, on a machine that may have none."""

    def build_generator(self, folder: Path) -> Any:
        """Returns the `Generator` for `generate` and `eval --answers`. It looks for images in `folder`."""
        raise UserError(
            f"Recipe {self.config.recipe} cannot generate. Only the shipped recipes and subclasses of "
            "LanguageModelRecipe can."
        )

    def open_answers(self, longest_only: bool) -> GeneratedScores:
        """Reads the questions of `eval.answers`, or only the longest. Every rank must call this."""
        raise UserError(f"eval.answers needs a recipe that can generate, and {self.config.recipe} cannot.")

    def score_likelihood(self, selector: CheckpointSelector, split: Split | None) -> dict[str, Any]:
        """Returns the report of `eval --likelihood`. Every rank must call this."""
        raise UserError(
            f"--likelihood is for masked-diffusion models, but the recipe is {self.config.recipe}."
        )

    def build_text_scorer(self) -> Any:
        """Returns the `TextScorer` through which lm-evaluation-harness uses the model."""
        raise UserError(
            f"The harness model is for masked diffusion, but the recipe is {self.config.recipe}. Other "
            "models can be "
            "evaluated through `monet-ds serve`."
        )

    def precompute(self, source: Path | None, copy: Path | None) -> None:
        """Fills the config's `precomputed_folder`. `source` and `copy` hold another tool's files."""
        raise UserError(f"There is nothing to precompute: recipe {self.config.recipe} has no teacher.")

    def needs_precomputing(self) -> bool:
        """Returns whether `precompute` has anything left to do."""
        return False

    def check_rows_to_precompute(self) -> None:  # noqa: B027 (optional)
        """Makes the checks of `precompute` that do not need the teacher, which may not exist yet."""

    def cache_bytes(self, corpus: Corpus, itemsize: int) -> int:
        """Returns the disk space of the recipe's cache for these rows, for `monet-ds plan`."""
        return 0

    def flop_counter(self, model: Any) -> Callable[[Any], float] | None:
        """Returns a function that counts a micro-batch's training FLOPs. It is used instead of `flops`."""
        return None

    def gather_units(self, model: Any) -> Sequence[nn.Module]:
        """Returns the modules whose weights ZeRO-3 should all-gather together.

        Their submodules must never be called from outside.
        """
        return ()

    def kept_for_metrics(self, model: Any) -> int:
        """Returns how many rows this rank has kept for `step_metrics`."""
        return 0

    def step_metrics(self, model: Any, kept: Sequence[int]) -> DeferredMetrics | None:
        """Returns a function that computes the metrics that are not sums over micro-batches.

        Every rank calls this after a step. `kept` holds each rank's `kept_for_metrics`.
        """
        return None

    def footprint(self, model: Any, batch: Any) -> Footprint | None:
        """Estimates the memory footprint for `monet-ds plan`.

        The model is on the meta device, and the batch holds the longest row.
        """
        return None

    def vet_pretrained(self, path: Path, stored: Mapping[str, Weight]) -> Mapping[str, Weight]:
        """Returns the tensors of `pretrained.path` that should be loaded.

        Every rank calls this before the model is built.
        """
        return stored

    def adopt_weights(self, model: Any, stored: Mapping[str, Weight]) -> Mapping[str, Weight]:
        """Returns the tensors that are about to be loaded, under the model's own names."""
        return stored

    def export(self, stored: Mapping[str, Weight], dtype: torch.dtype, merge: bool, folder: Path) -> None:
        """Builds the model, loads `stored` into it and saves it. This runs in one process, on the CPU."""
        model = self.build_model(Placement(dtype, torch.device("cpu"))).to(dtype)
        load_weights(model, match_weights(model, self.adopt_weights(model, stored)).require_trained())
        self.save(model, folder)
