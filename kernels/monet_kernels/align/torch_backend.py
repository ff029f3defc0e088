"""Alignment in PyTorch."""

from collections.abc import Sequence

import torch
from torch import Tensor


def moments(layers: Sequence[Tensor], index: Tensor, targets: Tensor) -> Tensor:
    """[3, layers, N] in fp32: each state times its target, times itself, and the target times itself."""
    out = targets.new_empty(3, *targets.shape[:2], dtype=torch.float32)
    for number, layer in enumerate(layers):
        state, target = layer[index].float(), targets[number].float()
        for row, (left, right) in enumerate(((state, target), (state, state), (target, target))):
            torch.sum(left * right, 1, out=out[row, number])
    return out


def blend(
    layer: Tensor, index: Tensor, targets: Tensor, of_state: Tensor, of_target: Tensor, grad: Tensor
) -> None:
    grad[index] = (of_state[:, None] * layer[index] + of_target[:, None] * targets).to(grad.dtype)
