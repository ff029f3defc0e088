"""The checks of the ops that read chosen positions from every layer's states."""

from collections.abc import Sequence

import torch
from torch import Tensor

from monet_kernels._dispatch import FLOAT_DTYPES, INDEX_DTYPES, check_dtype


def checked_sources(hidden: Tensor | Sequence[Tensor]) -> Sequence[Tensor]:
    """One [layers, tokens, D], or a [tokens, D] for each layer."""
    stacked = isinstance(hidden, Tensor)
    sources = (hidden,) if isinstance(hidden, Tensor) else tuple(hidden)
    if not sources:
        raise ValueError("hidden has no layers")
    first = sources[0]
    for number, source in enumerate(sources):
        name = "hidden" if stacked else f"hidden[{number}]"
        check_dtype(name, source, FLOAT_DTYPES)
        if source.ndim != (3 if stacked else 2):
            expected = "[layers, tokens, D]" if stacked else "[tokens, D]"
            raise ValueError(f"{name} must have shape {expected}, got {list(source.shape)}")
        if (source.shape, source.dtype, source.device) != (first.shape, first.dtype, first.device):
            raise ValueError(
                f"{name} has shape {list(source.shape)}, {source.dtype}, on {source.device}, but "
                f"hidden[0] has shape {list(first.shape)}, {first.dtype}, on {first.device}"
            )
    return sources


def host_copy(name: str, positions: Tensor) -> Tensor:
    """A copy, because backward reads it after the caller may have reused the tensor."""
    check_dtype(name, positions, INDEX_DTYPES)
    if positions.ndim != 1:
        raise ValueError(f"{name} must have one dimension, got shape {list(positions.shape)}")
    return positions.to("cpu", torch.int64, copy=True)


def check_within(index: Tensor, tokens: int) -> None:
    if len(outside := ((index < 0) | (index >= tokens)).nonzero()):
        entry = int(outside[0])
        raise ValueError(f"index[{entry}] = {int(index[entry])} is outside the {tokens} tokens of hidden")
