"""Defines what reinforcement learning needs from a family of models."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple

import numpy as np
from torch import Tensor

from monet_ds.data.reader import Span
from monet_ds.data.tensors import Targets
from monet_ds.engine.recipe import Backprop, Loss
from monet_ds.generation.generator import Generator
from monet_ds.models.footprint import Footprint
from monet_ds.recipes.pretrained import PretrainedRecipe
from monet_ds.recipes.rl.experience import Group, Prompt, Reply, Scores
from monet_ds.recipes.rl.objective import CLIPPED, KL, POLICY, Surrogate

Pair = tuple[Prompt, Group]


@dataclass(frozen=True)
class Inputs:
    """Holds a micro-batch of groups, as a policy's passes read it. Each policy adds its own tensors."""

    replies: tuple[Reply, ...]
    """These are in the order of the scores."""
    sizes: Mapping[str, Sequence[int]]
    """For each score, this says how many of its rows each reply has."""
    actions: int
    """The loss is a mean over these."""
    targets: Targets
    """The head scores these tokens."""


@dataclass(frozen=True)
class RlBatch:
    inputs: Any
    old: Scores | None
    """This is None if the weights are still those that sampled, so that the pass's own scores serve."""
    reference: Scores | None
    counts: Mapping[str, float]
    prepared: Any = None
    """`Policy.prepare_step` may leave its results here."""


class RowCost(NamedTuple):
    """Describes the memory for the longest reply to one prompt, for `plan`."""

    footprint: Footprint
    tokens: int
    """The footprint is that of training on a single row of this many tokens."""
    sampling_bytes: int


class Policy(ABC):
    """Samples replies and scores them, with the model that a recipe builds."""

    redraws: ClassVar[bool] = False
    """If true, each pass estimates the probabilities from other random masks."""
    probes = False
    """If true, each step first makes a forward and a backward pass on gathered weights."""
    metric_names: Sequence[str] = ()
    """These are the keys of `measure`."""
    generator: Generator
    """This reads the rows."""

    def __init__(self, recipe: PretrainedRecipe) -> None:
        self.recipe, self.config, self.settings = recipe, recipe.config, recipe.config.rl
        self.term_weights = {POLICY: 1.0} | ({KL: self.settings.kl_weight} if self.settings.kl_weight else {})

    @abstractmethod
    def sample(
        self, model: Any, prompts: Sequence[Prompt], rngs: Sequence[np.random.Generator], explores: bool
    ) -> list[Reply]:
        """Returns equally many replies to each prompt, one for each of `rngs`, on unsharded weights.

        With `explores` they are sampled as `rl` says, and otherwise as `generate` does.
        """

    @abstractmethod
    def longest_reply(self) -> Reply:
        """Returns a stand-in for the reply that costs most to train on."""

    @abstractmethod
    def prompt_length(self, prompt: Prompt) -> int: ...

    @abstractmethod
    def count_tokens(self, prompt_length: int, replies: Sequence[Reply]) -> int:
        """Returns how many tokens a training pass runs for a group."""

    @abstractmethod
    def collate(self, pairs: Sequence[Pair], draw: int) -> Inputs:
        """Builds a micro-batch. Given no groups, it returns a placeholder without actions."""

    @abstractmethod
    def score(self, model: Any, inputs: Any, is_reference: bool) -> Scores:
        """Returns what `loss` needs to know of the old weights or the reference, which are unsharded."""

    def prepare_step(self, model: Any, batches: Sequence[RlBatch], backprop: Backprop) -> Sequence[RlBatch]:
        return batches

    @abstractmethod
    def loss(self, model: Any, batch: RlBatch, backprop: Backprop) -> Loss: ...

    def measure(
        self, model: Any, prompts: Mapping[Any, Prompt], replies: Mapping[Any, Sequence[Reply]]
    ) -> Mapping[str, tuple[float, float]]:
        """Returns this rank's sum and count of each of `metric_names`. Every rank must call this.

        The mappings' keys put all ranks' prompts in an order that does not depend on the layout.
        """
        return {}

    @abstractmethod
    def flop_counter(self, model: Any) -> Callable[[Any], float]:
        """Returns a function that counts the FLOPs of training on the result of `collate`."""

    @abstractmethod
    def row_cost(self, model: Any, prompt: Prompt) -> RowCost: ...

    @abstractmethod
    def preview(self, prompt: Prompt) -> Sequence[Span]: ...

    def summed(self, surrogates: Sequence[Surrogate], divergences: Sequence[Tensor]) -> Loss:
        """Adds up the actions' losses. A placeholder's are empty, and still have an autograd graph."""
        sums: dict[str, Any] = {POLICY: sum(each.losses.sum() for each in surrogates)}
        if self.settings.kl_weight:
            sums[KL] = sum((each.sum() for each in divergences), 0 * sums[POLICY].detach())
        clipped = sum(each.is_clipped.sum() for each in surrogates)
        return Loss(sums, metrics={CLIPPED: (clipped, sum(each.losses.numel() for each in surrogates))})
