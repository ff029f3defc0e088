"""Other ways to a weighted sum of cross-entropies. None takes weights, so each returns a loss a row.

Liger and Cut Cross-Entropy run if they are installed: pip install liger-kernel cut-cross-entropy
"""

import functools
from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor

Loss = Callable[[Tensor, Tensor, Tensor, Tensor], Tensor]


def eager_loss(hidden: Tensor, head: Tensor, targets: Tensor, weights: Tensor) -> Tensor:
    return (F.cross_entropy((hidden @ head.T).float(), targets, reduction="none") * weights).sum()


@functools.cache
def _compiled() -> Loss:
    """For fixed shapes, which is its best case."""
    return torch.compile(eager_loss, dynamic=False, fullgraph=True)


def _compiled_loss(hidden: Tensor, head: Tensor, targets: Tensor, weights: Tensor) -> Tensor:
    with torch._dynamo.config.patch(recompile_limit=256):
        return _compiled()(hidden, head, targets, weights)


def _chunked_loss(hidden: Tensor, head: Tensor, targets: Tensor, weights: Tensor) -> Tensor:
    options = torch.nn.LinearCrossEntropyOptions()
    return (F.linear_cross_entropy(hidden, head, targets, reduction="none", options=options) * weights).sum()


def _liger_loss(hidden: Tensor, head: Tensor, targets: Tensor, weights: Tensor, chunks: int = 1) -> Tensor:
    from liger_kernel.transformers.functional import liger_fused_linear_cross_entropy

    losses = liger_fused_linear_cross_entropy(hidden, head, targets, reduction="none", chunk_mem_const=chunks)
    return (losses * weights).sum()


def _cut_loss(hidden: Tensor, head: Tensor, targets: Tensor, weights: Tensor, exact: bool = False) -> Tensor:
    from cut_cross_entropy import linear_cross_entropy

    options = {"filter_eps": None} if exact else {}
    return (linear_cross_entropy(hidden, head, targets, reduction="none", **options) * weights).sum()


LOSS_PEERS: dict[str, Loss] = {
    "torch.compile": _compiled_loss,
    "PyTorch's chunked loss": _chunked_loss,
    "Liger": _liger_loss,
    "Liger with 16x chunks": functools.partial(_liger_loss, chunks=16),
    "CCE": _cut_loss,
    "CCE unfiltered": functools.partial(_cut_loss, exact=True),
}
