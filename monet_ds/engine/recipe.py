"""What the training loop asks of a recipe."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple, Protocol

from torch import Tensor, nn

from monet_ds.data.reader import RowReader
from monet_ds.models.loading import Placement


class Batch(Protocol):
    """A dataclass. The engine moves its tensors to the device."""

    @property
    def counts(self) -> Mapping[str, float]:
        """This micro-batch's share of each loss term's denominator."""


@dataclass(frozen=True)
class Backprop:
    """What a recipe needs to turn its sums into gradients."""

    scales: Mapping[str, float]
    """The factor for each term's sum. It covers the term's weight and the whole global batch."""
    backward: Callable[[Tensor], None]
    """Backpropagates a part of the objective now. Each graph can be walked only once."""


class Loss(NamedTuple):
    sums: dict[str, Tensor]
    """Each term, summed over the micro-batch."""
    objective: Tensor | None = None
    """In training, the scalar that is left for the engine to backpropagate."""


class Recipe(Protocol):
    """A method of training. Its constructor checks all that it can without loading weights.

    The loss of a global batch is the sum over terms of `weight * total of sums / total of counts`.
    """

    @property
    def term_weights(self) -> Mapping[str, float]: ...

    @property
    def group_names(self) -> Sequence[str]:
        """The keys that `parameter_groups` will return."""

    @property
    def reader(self) -> RowReader:
        """Its `collate` gives a Batch."""

    def build_model(self, placement: Placement) -> nn.Module: ...

    def parameter_groups(self, model: Any) -> Mapping[str, Sequence[nn.Parameter]]: ...

    def loss(self, model: Any, batch: Any, backprop: Backprop | None) -> Loss:
        """`backprop` is None in evaluation. Every rank must call the same modules, whatever its rows."""

    def save(self, model: Any, folder: Path) -> None:
        """Called on every rank."""
