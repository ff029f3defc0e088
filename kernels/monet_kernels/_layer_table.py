"""How one Triton launch reaches all layers without stacking them.

They are separate allocations, so a kernel gets a table of their distances from the first one.
"""

from collections.abc import Sequence

import torch
import triton
import triton.language as tl
from torch import Tensor


@triton.jit
def layer_start(
    first_layer: tl.tensor, distances: tl.tensor, layer: tl.tensor, ALIGNED: tl.constexpr
) -> tl.tensor:
    distance = tl.load(distances + layer)
    if ALIGNED:
        distance = tl.multiple_of(distance, 8)
    return first_layer + distance


def distances_of(layers: Sequence[Tensor]) -> Tensor:
    first = layers[0]
    elements = [(layer.data_ptr() - first.data_ptr()) // first.itemsize for layer in layers]
    return torch.tensor(elements, dtype=torch.int64, device="cpu").to(first.device, non_blocking=True)


def are_aligned(layers: Sequence[Tensor]) -> bool:
    return all(layer.data_ptr() % (8 * layer.itemsize) == 0 for layer in layers)


def evenly_strided(layers: Sequence[Tensor]) -> Sequence[Tensor]:
    if all(layer.stride() == (layers[0].stride(0), 1) for layer in layers):
        return layers
    return [layer.contiguous() for layer in layers]
