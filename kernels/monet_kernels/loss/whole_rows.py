"""Computes the loss when a matrix needs a gradient, in chunks of full rows of logits that are read twice.

A matrix's gradient sums over the rows, so each row's softmax must be complete before the matrix product.
"""

from collections.abc import Sequence
from types import ModuleType

import torch
from torch import Tensor

from monet_kernels.loss.matmul import UNCHANGED, Sampling, accumulator, logits_into, matmul_into
from monet_kernels.loss.rows import WeightedRows, equal_chunks

# These are the bytes of fp32 logits per chunk. Each chunk reads the whole head, so a GPU needs large chunks.
CHUNK_BYTES = {"cpu": 2**27, "gpu": 2**30}

# The logit gradient is scaled to this size before it is rounded to 16 bits. In fp16, a weight
# times a probability would otherwise underflow.
_GRADIENT_RANGE = 2.0**14


def by_whole_rows(
    backend: ModuleType,
    rows: WeightedRows,
    factors: Sequence[Tensor],
    needed: Sequence[bool],
    sampling: Sampling = UNCHANGED,
) -> tuple[Tensor, list[Tensor | None], Tensor]:
    """Returns each row's loss, the needed fp32 gradients, and a factor to multiply the gradients by.

    That factor leaves out the temperature's.
    """
    features, matrices = factors[::2], factors[1::2]
    (vocab, _), dtype = matrices[0].shape, matrices[0].dtype
    chunks = _chunks(len(rows), vocab, rows.index.device)
    logits_buffer = rows.index.new_empty(chunks[0].stop, vocab, dtype=torch.float32)

    for chunk in chunks:
        index, ignored = rows.index[chunk], rows.ignored[chunk, None]
        inputs = [source.index_select(0, index).masked_fill_(ignored, 0) for source in features]
        logits = logits_buffer[: chunk.stop - chunk.start]
        logits_into(logits, inputs, matrices, sampling)
        if chunk.start == 0:  # This set-up follows the first product, so that the device is already busy.
            targets, weights = rows.targets, rows.weights
            max_weight = weights.abs().amax()
            max_weight = torch.where(max_weight > 0, max_weight, 1.0)
            scales = weights / max_weight * _GRADIENT_RANGE
            losses = torch.empty_like(weights)
            grad_buffer = logits_buffer if dtype == torch.float32 else torch.empty_like(logits, dtype=dtype)
            grads = [
                accumulator(len(factor) if number % 2 else len(rows), factor) if need else None
                for number, (factor, need) in enumerate(zip(factors, needed, strict=True))
            ]

        grad = grad_buffer[: len(logits)]
        losses[chunk] = backend.cross_entropy(logits, targets[chunk], scales[chunk], grad)
        for source, matrix, feature_grad, matrix_grad in zip(
            inputs, matrices, grads[::2], grads[1::2], strict=True
        ):
            if feature_grad is not None:
                matmul_into(feature_grad[chunk], grad, matrix)
            if matrix_grad is not None:
                matmul_into(matrix_grad, grad.T, source, add=chunk.start > 0)
    return losses.masked_fill_(rows.ignored, 0), grads, max_weight / _GRADIENT_RANGE


def whole_rows_bytes(rows: int, head: Tensor, device: torch.device) -> int:
    """Returns the bytes needed for one chunk of logits and its rows' hidden states."""
    vocab, width = head.shape
    logit_bytes = 4 + head.itemsize * (head.dtype != torch.float32)
    return _chunks(rows, vocab, device)[0].stop * (vocab * logit_bytes + width * head.itemsize)


def _chunks(count: int, vocab: int, device: torch.device) -> list[slice]:
    return equal_chunks(count, max(1, CHUNK_BYTES["cpu" if device.type == "cpu" else "gpu"] // (4 * vocab)))
