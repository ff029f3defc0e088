"""Provides matrix products that accumulate into fp32, whatever the dtype of the operands."""

from collections.abc import Sequence
from functools import lru_cache
from typing import NamedTuple

import torch
from torch import Tensor

from monet_kernels._transfer import upload

_UPCAST_SLAB = 4096
_SUPPRESSED_LOGIT = -1e30
"""This is finite, so that a tile which holds nothing else gives no NaN."""


class Sampling(NamedTuple):
    """Describes how a sampler changes the logits."""

    temperature: float = 1.0
    suppressed: tuple[int, ...] = ()
    """These tokens get the probability 0."""


UNCHANGED = Sampling()


def accumulator(rows: int, like: Tensor) -> Tensor:
    """Returns an uninitialised fp32 matrix with the width and device of `like`."""
    return like.new_empty(rows, like.shape[1], dtype=torch.float32)


def logits_into(
    out: Tensor, features: Sequence[Tensor], matrices: Sequence[Tensor], sampling: Sampling, start: int = 0
) -> None:
    """Writes the sum of the products `features[i] @ matrices[i].T` to `out`, whose first token is `start`.

    The products apply the temperature to their fp32 sums, so it costs neither a pass nor precision.
    """
    for number, (source, matrix) in enumerate(zip(features, matrices, strict=True)):
        matmul_into(out, source, matrix.T, add=number > 0, alpha=1 / sampling.temperature)
    if sampling.suppressed and len(
        columns := _columns_of(sampling.suppressed, start, out.shape[1], out.device)
    ):
        out.index_fill_(1, columns, _SUPPRESSED_LOGIT)


@lru_cache(maxsize=256)
def _columns_of(tokens: tuple[int, ...], start: int, width: int, device: torch.device) -> Tensor:
    """Returns the columns of those tokens that lie in a slab."""
    columns = [token - start for token in tokens if 0 <= token - start < width]
    return upload([torch.tensor(columns, dtype=torch.int64, device="cpu")], device)[0]


def matmul_into(out: Tensor, left: Tensor, right: Tensor, *, add: bool = False, alpha: float = 1) -> None:
    """Writes `alpha * left @ right` to the fp32 tensor `out`, or adds it to `out` if `add` is set."""
    beta = 1 if add else 0
    if left.dtype == torch.float32:
        out.addmm_(left, right, beta=beta, alpha=alpha)
    elif out.is_cuda or out.is_meta:
        torch.addmm(out, left, right, out_dtype=torch.float32, beta=beta, alpha=alpha, out=out)
    # A CPU has no mixed-precision product. Upcasting in slices avoids a full copy of the head.
    elif right.shape[1] > right.shape[0]:
        upcast = left.float()
        for part, slab in zip(out.split(_UPCAST_SLAB, 1), right.split(_UPCAST_SLAB, 1), strict=True):
            part.addmm_(upcast, slab.float(), beta=beta, alpha=alpha)
    else:
        for part, slab in zip(left.split(_UPCAST_SLAB, 1), right.split(_UPCAST_SLAB), strict=True):
            out.addmm_(part.float(), slab.float(), beta=beta, alpha=alpha)
            beta = 1
