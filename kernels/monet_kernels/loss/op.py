"""Defines the public ops on a vocabulary head, and checks their arguments."""

import math
from collections.abc import Iterable

import torch
from torch import Tensor

from monet_kernels._dispatch import (
    FLOAT_DTYPES,
    INDEX_DTYPES,
    Backend,
    check_dtype,
    check_vector,
    load_backend,
)
from monet_kernels.loss.function import WeightedCrossEntropy
from monet_kernels.loss.log_probs import TokenLogProbs
from monet_kernels.loss.matmul import Sampling
from monet_kernels.loss.traced import traced_loss


def masked_diffusion_loss(
    hidden: Tensor,
    weight: Tensor,
    targets: Tensor,
    token_weights: Tensor,
    lora: tuple[Tensor, Tensor] | None = None,
    rows: Tensor | None = None,
    backend: Backend = "auto",
    *,
    token_losses: Tensor | None = None,
) -> Tensor:
    """Returns the sum of `token_weights * cross_entropy(hidden @ weight.T, targets)`, without full logits.

    Args:
        hidden: [..., H].
        weight: The head, [V, H]. If it needs no gradient, none is computed.
        targets: [...]. Only the targets at positions of non-zero weight are read.
        token_weights: [...]. A position of weight 0 costs nothing.
        lora: `(v [..., r], B [V, r])` adds `v @ B.T` to the logits. For PEFT's adapters,
            `v = scaling * lora_A(dropout(hidden))`.
        rows: The flat positions of non-zero weight, each once, in any order. Passing them avoids
            the call's one host synchronisation.
        backend: "auto" is Triton on a GPU and PyTorch on a CPU.
        token_losses: An fp32 output vector with one element per position. It receives the unweighted
            cross-entropies, with 0 wherever the weight is 0, and carries no gradient.

    Returns:
        An fp32 scalar. If all weights are 0, it is a zero that is still part of the autograd graph.
    """
    factors = _checked_factors(hidden, weight, targets, lora)
    check_dtype("token_weights", token_weights, (*FLOAT_DTYPES, torch.float64, torch.bool, *INDEX_DTYPES))
    _check_placement("token_weights", token_weights, hidden.shape[:-1], hidden)
    if rows is not None:
        check_vector("rows", rows)
    if token_losses is not None and (token_losses.shape, token_losses.dtype) != (
        (targets.numel(),),
        torch.float32,
    ):
        raise ValueError(
            f"token_losses must be fp32 of shape [{targets.numel()}], got {token_losses.dtype} "
            f"of shape {list(token_losses.shape)}"
        )

    targets, weights = targets.flatten(), token_weights.flatten().float()
    needed = [factor.requires_grad and torch.is_grad_enabled() for factor in factors]
    if torch.compiler.is_compiling():
        loss, losses, *_ = traced_loss(factors, targets, weights, rows, needed, backend)
        if token_losses is not None:
            token_losses.copy_(losses.detach())
        return loss
    module = load_backend("loss", backend, hidden.device)
    return WeightedCrossEntropy.apply(module, needed, token_losses, rows, targets, weights, *factors)


@torch.compiler.disable
def token_log_probs(
    hidden: Tensor,
    weight: Tensor,
    targets: Tensor,
    lora: tuple[Tensor, Tensor] | None = None,
    backend: Backend = "auto",
    *,
    temperature: float = 1.0,
    suppressed: Iterable[int] = (),
) -> Tensor:
    """Returns `log_softmax(hidden @ weight.T / temperature)` at the targets, without full logits.

    The result is fp32, and has the shape of `targets`. The `suppressed` tokens are left out of the softmax,
    and must not be targets. The other arguments are as in `masked_diffusion_loss`.
    """
    factors = _checked_factors(hidden, weight, targets, lora)
    sampling = Sampling(temperature, tuple(map(int, suppressed)))
    if not 0 < temperature < math.inf:
        raise ValueError(f"temperature must be above 0, got {temperature}")
    if outside := [token for token in sampling.suppressed if not 0 <= token < len(weight)]:
        raise ValueError(f"the suppressed token {outside[0]} is outside the vocabulary of {len(weight)}")
    needed = [factor.requires_grad and torch.is_grad_enabled() for factor in factors]
    module = load_backend("loss", backend, hidden.device)
    return TokenLogProbs.apply(module, needed, sampling, targets.flatten(), *factors).view(targets.shape)


def _checked_factors(
    hidden: Tensor, weight: Tensor, targets: Tensor, lora: tuple[Tensor, Tensor] | None
) -> list[Tensor]:
    """Returns the matrices whose products add up to the logits, in one dtype."""
    _check_head(hidden, weight)
    check_dtype("targets", targets, INDEX_DTYPES)
    _check_placement("targets", targets, hidden.shape[:-1], hidden)
    if weight.dtype != hidden.dtype:  # Autocast is on, so both are cast as in a linear layer.
        dtype = torch.get_autocast_dtype(hidden.device.type)
        hidden, weight = hidden.to(dtype), weight.to(dtype)
    if lora is None:
        return [_as_rows(hidden), weight]
    _check_lora(hidden, weight, lora)
    lora_v, lora_b = (factor.to(weight.dtype) for factor in lora)
    return [_as_rows(hidden), weight, _as_rows(lora_v), lora_b]


def _as_rows(features: Tensor) -> Tensor:
    return features if features.ndim == 2 else features.reshape(-1, features.shape[-1])


def _check_head(hidden: Tensor, weight: Tensor) -> None:
    check_dtype("hidden", hidden, FLOAT_DTYPES)
    check_dtype("weight", weight, FLOAT_DTYPES)
    if weight.ndim != 2 or weight.numel() == 0:
        raise ValueError(
            f"weight must have shape [V, H], got {list(weight.shape)}. Under ZeRO-3 a weight is empty "
            "outside the forward of the module that owns it."
        )
    if hidden.shape[-1:] != weight.shape[1:]:
        raise ValueError(
            f"hidden must have shape [..., {weight.shape[1]}] to match weight {list(weight.shape)}, "
            f"got {list(hidden.shape)}"
        )
    if weight.dtype != hidden.dtype and not torch.is_autocast_enabled(hidden.device.type):
        raise TypeError(f"hidden and weight must share a dtype, got {hidden.dtype} and {weight.dtype}")
    _check_placement("weight", weight, weight.shape, hidden)


def _check_lora(hidden: Tensor, weight: Tensor, lora: tuple[Tensor, Tensor]) -> None:
    if not isinstance(lora, tuple | list) or len(lora) != 2:
        raise TypeError("lora must be a pair (v [..., r], B [V, r])")
    lora_v, lora_b = lora
    check_dtype("lora's v", lora_v, FLOAT_DTYPES)
    check_dtype("lora's B", lora_b, FLOAT_DTYPES)
    if lora_b.ndim != 2 or lora_b.shape[1] == 0:
        raise ValueError(f"lora's B must have shape [V, r] with r > 0, got {list(lora_b.shape)}")
    rank = lora_b.shape[1]
    _check_placement("lora's B", lora_b, (len(weight), rank), hidden)
    _check_placement("lora's v", lora_v, (*hidden.shape[:-1], rank), hidden)


def _check_placement(name: str, tensor: Tensor, shape: tuple[int, ...], hidden: Tensor) -> None:
    if tensor.shape != shape:
        raise ValueError(f"{name} must have shape {list(shape)}, got {list(tensor.shape)}")
    if tensor.device != hidden.device:
        raise ValueError(f"{name} is on device {tensor.device}, but hidden is on {hidden.device}")
