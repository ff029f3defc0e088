"""Library matrix products that accumulate into fp32, whatever the operands' dtype."""

from collections.abc import Sequence

import torch
from torch import Tensor

_UPCAST_SLAB = 4096


def accumulator(rows: int, like: Tensor) -> Tensor:
    return like.new_empty(rows, like.shape[1], dtype=torch.float32)


def logits_into(out: Tensor, features: Sequence[Tensor], matrices: Sequence[Tensor]) -> None:
    for number, (source, matrix) in enumerate(zip(features, matrices, strict=True)):
        matmul_into(out, source, matrix.T, add=number > 0)


def matmul_into(out: Tensor, left: Tensor, right: Tensor, *, add: bool = False) -> None:
    """Set the fp32 `out` to `left @ right`, or add that product to it."""
    beta = 1 if add else 0
    if left.dtype == torch.float32:
        out.addmm_(left, right, beta=beta)
    elif out.is_cuda or out.is_meta:
        torch.addmm(out, left, right, out_dtype=torch.float32, beta=beta, out=out)
    # A CPU has no mixed-precision product. Upcast in slabs, so that the head is never copied whole.
    elif right.shape[1] > right.shape[0]:
        upcast = left.float()
        for part, slab in zip(out.split(_UPCAST_SLAB, 1), right.split(_UPCAST_SLAB, 1), strict=True):
            part.addmm_(upcast, slab.float(), beta=beta)
    else:
        for part, slab in zip(left.split(_UPCAST_SLAB, 1), right.split(_UPCAST_SLAB), strict=True):
            out.addmm_(part.float(), slab.float(), beta=beta)
            beta = 1
