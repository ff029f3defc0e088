"""Sums loss terms and metrics over micro-batches and ranks, and divides only once."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from monet_ds import distributed
from monet_ds.engine.recipe import Batch, Loss, Recipe
from monet_ds.utils.errors import UserError

Record = dict[str, float | None]

_RESERVED_NAMES = {"loss", "step", "grad_norm", "seconds", "skipped", "tokens_per_second", "mfu"}


class LossTotals:
    """Builds tallies and turns them into means.

    A tally is a [2, terms + metrics] tensor of sums and counts, so tallies can be added.
    """

    def __init__(self, recipe: Recipe, is_held_out: bool = False) -> None:
        self._weights = recipe.term_weights
        self._metrics = [*recipe.metric_names, *(recipe.held_out_metric_names if is_held_out else ())]
        self._names = [*self._weights, *self._metrics]
        # A single term is not reported, since it would only repeat the loss.
        self._reported = self._names if len(self._weights) > 1 else self._metrics
        for name in self._reported:
            if name in _RESERVED_NAMES or self._names.count(name) > 1:
                raise UserError(
                    f"The recipe's term or metric '{name}' needs a name that is not yet in the log."
                )

    @property
    def keys(self) -> list[str]:
        """Returns the keys of the record that `means` returns."""
        return ["loss", *self._reported]

    def denominators(self, batches: Sequence[Batch]) -> dict[str, float]:
        """Returns each term's count over the step's micro-batches on all ranks."""
        local = torch.stack([_vector(self._in_term_order(batch.counts, "counts")) for batch in batches]).sum(
            0
        )
        return dict(zip(self._weights, distributed.all_reduce_sum(local), strict=True))

    def tally(self, batch: Batch, loss: Loss) -> Tensor:
        if undeclared := loss.metrics.keys() - self._metrics:
            raise UserError(f"The recipe reports the metric '{min(undeclared)}'. Add it to metric_names.")
        metrics = [loss.metrics.get(name, (0.0, 0.0)) for name in self._metrics]
        sums = [*self._in_term_order(loss.sums, "sums"), *(total for total, _ in metrics)]
        counts = [*self._in_term_order(batch.counts, "counts"), *(count for _, count in metrics)]
        return _vector(sums + counts).view(2, -1)

    def is_finite(self, tally: Tensor) -> Tensor:
        return tally[0, : len(self._weights)].isfinite().all()

    def means(self, tally: Tensor) -> Record:
        """Returns the means. A value that is not finite becomes None, as does a metric with a count of 0."""
        means = {
            name: total / (count or (1 if name in self._weights else math.nan))
            for name, total, count in zip(self._names, *tally.tolist(), strict=True)
        }
        means["loss"] = sum(weight * means[term] for term, weight in self._weights.items())
        return {key: means[key] if math.isfinite(means[key]) else None for key in self.keys}

    def _in_term_order(self, values: Mapping[str, Tensor | float], what: str) -> list[Tensor | float]:
        if values.keys() != self._weights.keys():
            raise UserError(
                f"The recipe gives {what} for {sorted(values)}, but term_weights for {sorted(self._weights)}."
            )
        return [values[term] for term in self._weights]


def _vector(values: Sequence[Tensor | float]) -> Tensor:
    """Builds the vector on the device, since a copy from the host would synchronise with the device."""
    options: dict[str, Any] = {"dtype": torch.float64, "device": distributed.device()}
    return torch.stack(
        [
            value.detach().to(**options)
            if isinstance(value, Tensor)
            else torch.full((), float(value), **options)
            for value in values
        ]
    )


def prefixed(prefix: str, record: Mapping[str, float | None]) -> Record:
    return {f"{prefix}/{key}": value for key, value in record.items()}
