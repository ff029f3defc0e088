"""The public alignment op: argument checks and autograd."""

from collections.abc import Sequence
from types import ModuleType
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from monet_kernels._dispatch import FLOAT_DTYPES, Backend, check_dtype, load_backend
from monet_kernels._layers import check_within, checked_sources, host_copy

_SHORTEST_SQUARED = 1e-16


def latent_alignment_loss(
    hidden: Tensor | Sequence[Tensor],
    index: Tensor,
    targets: Tensor,
    weights: Tensor,
    backend: Backend = "auto",
) -> Tensor:
    """The sum over n of `weights[n]` times the layers' mean of 1 - cos(hidden[l][index[n]], targets[l, n]).

    Args:
        hidden: [layers, tokens, D], or a sequence of [tokens, D], which is never stacked.
        index: [N] distinct positions. They are checked on the host, so passing them as a CPU tensor
            avoids a synchronisation.
        targets: [layers, N, D], constant. Their dtype need not be that of `hidden`.
        weights: [N], constant.
        backend: "auto" is Triton on a GPU and PyTorch on a CPU.

    Returns:
        An fp32 scalar. A vector shorter than 1e-8 has the cosine 0 and no gradient.
    """
    sources = checked_sources(hidden)
    layers = hidden.unbind() if isinstance(hidden, Tensor) else sources
    if not layers:
        raise ValueError("hidden has no layers")
    index = host_copy("index", index)
    _check(layers, index, targets, weights)
    module = load_backend("align", backend, layers[0].device)
    index, targets = index.to(targets.device, non_blocking=True), targets.contiguous()

    with torch.no_grad():
        dot, state_squared, target_squared = module.moments(layers, index, targets)
        is_null = (state_squared < _SHORTEST_SQUARED) | (target_squared < _SHORTEST_SQUARED)
        scale = (state_squared.rsqrt() * target_squared.rsqrt()).masked_fill(is_null, 0)
        cosine, shares = dot * scale, weights.float() / len(layers)
        values = ((1 - cosine) * shares).sum(1)
        # A state's gradient is a blend of itself and its target.
        blends = torch.stack([(cosine / state_squared).masked_fill(is_null, 0), -scale], 1) * shares
    if not (torch.is_grad_enabled() and any(layer.requires_grad for layer in layers)):
        return values.sum()

    terms = []
    for number, (layer, *own) in enumerate(zip(layers, values, targets, blends, strict=True)):
        terms.append(term := _LayerTerm.apply(layer, module, index, *own))
        if term.grad_fn is not None:
            # Autograd runs its newest nodes first, and so would build all layers' gradients at once.
            # As the oldest, each waits until the backward pass has come down to its layer.
            term.grad_fn._set_sequence_nr(number)
    return torch.stack(terms).sum()


def _check(layers: Sequence[Tensor], index: Tensor, targets: Tensor, weights: Tensor) -> None:
    (tokens, width), device = layers[0].shape, layers[0].device
    check_within(index, tokens)
    positions, counts = index.unique(return_counts=True)
    if len(positions) < len(index):
        raise ValueError(
            f"index must be distinct, but holds {int(positions[counts.argmax()])} more than once"
        )
    shapes = {"targets": (targets, [len(layers), len(index), width]), "weights": (weights, [len(index)])}
    for name, (tensor, shape) in shapes.items():
        check_dtype(name, tensor, FLOAT_DTYPES)
        if list(tensor.shape) != shape:
            raise ValueError(f"{name} must have shape {shape}, got {list(tensor.shape)}")
        if tensor.device != device:
            raise ValueError(f"{name} is on {tensor.device}, but hidden on {device}")
        if tensor.requires_grad and torch.is_grad_enabled():
            raise ValueError(f"{name} gets no gradient here. Detach it")


class _LayerTerm(torch.autograd.Function):
    """Gives one layer's share of the loss, which is already known, its gradient."""

    @staticmethod
    def forward(
        ctx: Any,
        layer: Tensor,
        backend: ModuleType,
        index: Tensor,
        value: Tensor,
        targets: Tensor,
        blend: Tensor,
    ) -> Tensor:
        ctx.backend = backend
        ctx.save_for_backward(layer, index, targets, blend)
        return value.clone()

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad_value: Tensor) -> tuple[Tensor | None, ...]:
        layer, index, targets, blend = ctx.saved_tensors
        grad = layer.new_zeros(layer.shape)
        if targets.numel():
            ctx.backend.blend(layer, index, targets, *(blend * grad_value), grad)
        return grad, None, None, None, None, None
