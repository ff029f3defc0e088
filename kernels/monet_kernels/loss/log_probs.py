"""Defines the autograd function of the targets' log-probabilities.

Unlike a summed loss, each row gets its own upstream gradient, which is known only in the backward pass. With
frozen matrices, the forward sweep keeps each row's gradient, and the backward pass only scales it. A matrix's
gradient sums over the rows, so for that the backward pass computes the logits again.
"""

from collections.abc import Sequence
from types import ModuleType
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from monet_kernels.loss.function import placed
from monet_kernels.loss.matmul import Sampling
from monet_kernels.loss.rows import WeightedRows
from monet_kernels.loss.sweep import sweep
from monet_kernels.loss.whole_rows import by_whole_rows


class TokenLogProbs(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        backend: ModuleType,
        needed: Sequence[bool],
        sampling: Sampling,
        targets: Tensor,
        *factors: Tensor,
    ) -> Tensor:
        ctx.backend, ctx.needed, ctx.sampling, ctx.dtype = backend, needed, sampling, factors[0].dtype
        ctx.recomputes = any(needed[1::2]) or not len(targets)
        rows = _all_rows(targets, torch.ones_like(targets, dtype=torch.float32), factors)
        losses, grads = rows.weights, list[Tensor | None]()
        if len(rows):
            wanted = [need and not ctx.recomputes for need in needed]
            losses, grads = sweep(backend, rows, factors, wanted, sampling)
        rows.check()
        ctx.save_for_backward(*([targets, *factors] if ctx.recomputes else grads))
        return -losses

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        weights, grads = upstream / -ctx.sampling.temperature, list[Tensor | None]()
        if not ctx.recomputes:
            grads = [
                None if each is None else (each * weights[:, None]).to(ctx.dtype)
                for each in ctx.saved_tensors
            ]
        elif not len(upstream):
            pairs = zip(ctx.saved_tensors[1:], ctx.needed, strict=True)
            grads = [torch.zeros_like(factor) if need else None for factor, need in pairs]
        else:
            targets, *factors = ctx.saved_tensors
            rows = _all_rows(targets, weights, factors)
            _, sums, unit = by_whole_rows(ctx.backend, rows, factors, ctx.needed, ctx.sampling)
            grads = [
                None if each is None else placed(ctx.backend, each, unit, None, each.shape, ctx.dtype)
                for each in sums
            ]
        return None, None, None, None, *grads


def _all_rows(targets: Tensor, weights: Tensor, factors: Sequence[Tensor]) -> WeightedRows:
    index = torch.arange(len(targets), device=targets.device)
    return WeightedRows(index, targets, weights, len(factors[1]))
