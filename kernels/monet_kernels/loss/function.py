"""The loss's autograd function, which takes the gradients during forward.

The logits are a sum of products `features @ matrix.T`: the head, and its adapter if it has one.
`factors` alternate the two. Backward neither recomputes the logits nor reads the head.
"""

from collections.abc import Sequence
from types import ModuleType
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from monet_kernels.loss.matmul import accumulator
from monet_kernels.loss.rows import WeightedRows
from monet_kernels.loss.sweep import sweep, sweep_bytes
from monet_kernels.loss.whole_rows import by_whole_rows, whole_rows_bytes


class Evaluated(NamedTuple):
    loss: Tensor
    rows: Tensor
    losses: Tensor
    """Of `rows`, before their weights."""
    grads: Sequence[Tensor | None]
    """In fp32: a matrix's whole, and that of features at `rows`. With no rows they are all empty."""
    unit: Tensor | None
    """What `grads` have yet to be multiplied by."""


def evaluate(
    backend: ModuleType,
    needed: Sequence[bool],
    index: Tensor | None,
    targets: Tensor,
    weights: Tensor,
    factors: Sequence[Tensor],
) -> Evaluated:
    rows, unit = WeightedRows(index, targets, weights, factors[1].shape[0]), None
    if not len(rows):
        losses = weights.new_empty(0)
        grads = [
            accumulator(0, each) if wanted else None for each, wanted in zip(factors, needed, strict=True)
        ]
    elif any(needed[1::2]):
        losses, grads, unit = by_whole_rows(backend, rows, factors, needed)
    else:
        losses, grads = sweep(backend, rows, factors, needed)
    rows.check()
    return Evaluated((rows.weights * losses).sum(), rows.index, losses, grads, unit)


def placed(
    backend: ModuleType,
    source: Tensor,
    scale: Tensor,
    rows: Tensor | None,
    shape: Sequence[int],
    dtype: torch.dtype,
) -> Tensor:
    """`source * scale` as a whole tensor, or at its `rows`, with zeros in the others."""
    allocate = source.new_empty if len(source) == shape[0] else source.new_zeros
    out = allocate(shape, dtype=dtype)
    if len(source):
        backend.scale_rows(source, scale, out, rows)
    return out


class WeightedCrossEntropy(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        backend: ModuleType,
        needed: Sequence[bool],
        token_losses: Tensor | None,
        index: Tensor | None,
        targets: Tensor,
        weights: Tensor,
        *factors: Tensor,
    ) -> Tensor:
        loss, rows, losses, grads, unit = evaluate(backend, needed, index, targets, weights, factors)
        if token_losses is not None:
            token_losses.zero_().index_copy_(0, rows, losses)
        ctx.save_for_backward(rows, losses, unit, *grads)
        ctx.backend, ctx.dtype, ctx.shapes = backend, factors[0].dtype, [factor.shape for factor in factors]
        return loss

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        rows, losses, unit, *unscaled = ctx.saved_tensors
        scale = upstream if unit is None else upstream * unit
        grads = [
            None
            if source is None
            else placed(ctx.backend, source, scale, None if number % 2 else rows, shape, ctx.dtype)
            for number, (source, shape) in enumerate(zip(unscaled, ctx.shapes, strict=True))
        ]
        of_weights = None
        if ctx.needs_input_grad[5]:
            of_weights = losses.new_zeros(ctx.shapes[0][0]).index_copy_(0, rows, upstream * losses)
        return None, None, None, None, None, of_weights, *grads


def working_bytes(rows: int, head: Tensor, device: torch.device, trains_adapter: bool = True) -> int:
    """The most that a call would hold there. `trains_adapter`: whether `lora`'s B needs a gradient."""
    if rows == 0:
        return head.nbytes * head.requires_grad
    chunk = (whole_rows_bytes if head.requires_grad or trains_adapter else sweep_bytes)(rows, head, device)
    gradients = rows * head.shape[1] + head.numel() * head.requires_grad
    return 4 * gradients + max(chunk, head.itemsize * gradients)
