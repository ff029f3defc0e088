"""The public pooling op: argument checks and autograd."""

from collections.abc import Sequence
from numbers import Integral
from types import ModuleType
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from monet_kernels._dispatch import Backend, load_backend
from monet_kernels._layers import checked_sources, host_copy
from monet_kernels.pool.bins import Bins


def adaptive_latent_pool(
    hidden: Tensor | Sequence[Tensor],
    index: Tensor,
    offsets: Tensor,
    latent_size: int,
    backend: Backend = "auto",
) -> Tensor:
    """Pool ragged blocks of positions to `latent_size` vectors each, as `adaptive_avg_pool1d` does.

    Args:
        hidden: [layers, tokens, D], or a sequence of [tokens, D], which is never stacked.
        index: The positions of all blocks, end to end. Blocks may share positions.
        offsets: Block b is `index[offsets[b]:offsets[b + 1]]`. Both are checked on the host, so
            passing them as CPU tensors avoids a synchronisation.
        latent_size: Bins per block.
        backend: "auto" is Triton on a GPU and PyTorch on a CPU.

    Returns:
        [layers, blocks * latent_size, D] in the dtype of `hidden`, accumulated in fp32.
    """
    sources = checked_sources(hidden)
    index, offsets = host_copy("index", index), host_copy("offsets", offsets)
    if isinstance(latent_size, bool) or not isinstance(latent_size, Integral) or latent_size < 1:
        raise ValueError(f"latent_size must be a positive integer, got {latent_size!r}")

    bins = Bins(index, offsets, int(latent_size), tokens=sources[0].shape[-2])
    return _Pool.apply(load_backend("pool", backend, sources[0].device), bins, *sources)


def _layers(sources: Sequence[Tensor]) -> Sequence[Tensor]:
    return sources[0].unbind() if sources[0].ndim == 3 else sources


class _Pool(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, backend: ModuleType, bins: Bins, *sources: Tensor) -> Tensor:
        ctx.backend, ctx.bins, ctx.source_shape = backend, bins, sources[0].shape
        layers = _layers(sources)
        out = sources[0].new_empty(len(layers), len(bins), sources[0].shape[-1])
        if out.numel():
            backend.pool(layers, bins, out)
        return out

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad_out: Tensor) -> tuple[Tensor | None, ...]:
        allocate = grad_out.new_empty if grad_out.numel() else grad_out.new_zeros
        needed = ctx.needs_input_grad[2:]
        grads = [allocate(ctx.source_shape) if wanted else None for wanted in needed]
        if grad_out.numel():
            grad_pooled = grad_out.unbind()
            if len(needed) > 1:
                grad_pooled = tuple(g for g, wanted in zip(grad_pooled, needed, strict=True) if wanted)
            ctx.backend.spread(grad_pooled, ctx.bins, _layers([g for g in grads if g is not None]))
        return None, None, *grads
