"""Computes the loss when no matrix needs a gradient, in one pass over the vocabulary.

The vocabulary is processed in slabs of columns, as FlashAttention processes its keys. For a row with logits
l and target t, and a shift s near the largest non-target logit:

    terms p_j = exp(l_j - s), but p_t = 0       partition Z = sum(p)       sums = p @ matrix
    log-odds d = log(Z) + s - l_t               loss = softplus(d)
    gradient = weight * sigmoid(d) * (sums / Z - matrix[t])

Leaving the target out of the sums avoids cancellation when the model is nearly certain of the target.
`running` holds each row's s, Z and l_t. Z is 0 only if there is no other logit.
"""

from collections.abc import Sequence
from types import ModuleType

import torch
from torch import Tensor

from monet_kernels.loss.matmul import UNCHANGED, Sampling, accumulator, logits_into, matmul_into
from monet_kernels.loss.rows import WeightedRows, equal_chunks

# Each slab size is (rows, columns). A CPU slab fits in cache. A GPU slab is 132 tiles of 256 columns, one for
# each multiprocessor of an H100. The width does not depend on the row count, so nothing recompiles.
SLABS = {"cpu": (1024, 3072), "gpu": (2048, 33_792)}

GAIN = 2.0**11
"""The stored terms are multiplied by this, so that small ones do not underflow in fp16."""
LOWEST_SHIFT = -1e38
"""This is finite, so that subtracting it from a logit of minus infinity does not give NaN."""


def sweep(
    backend: ModuleType,
    rows: WeightedRows,
    factors: Sequence[Tensor],
    needed: Sequence[bool],
    sampling: Sampling = UNCHANGED,
) -> tuple[Tensor, list[Tensor | None]]:
    """Returns each row's loss, and the fp32 gradient at `rows` of each factor that needs one.

    The gradients leave out the factor that the temperature contributes.
    """
    features, matrices = factors[::2], factors[1::2]
    (vocab, _), dtype = matrices[0].shape, matrices[0].dtype
    max_rows, columns = _slab(rows.index.device)
    grads = [
        accumulator(len(rows), factor) if need else None for factor, need in zip(factors, needed, strict=True)
    ]
    losses = rows.index.new_empty(len(rows), dtype=torch.float32)
    chunks = equal_chunks(len(rows), max_rows)
    logits_buffer = losses.new_empty(chunks[0].stop * min(columns, vocab))
    is_in_place = dtype == torch.float32 and backend.OVERWRITES_LOGITS
    terms_buffer = logits_buffer
    if any(needed) and not is_in_place:
        terms_buffer = torch.empty_like(logits_buffer, dtype=dtype)

    for chunk in chunks:
        count = chunk.stop - chunk.start
        inputs = [source.index_select(0, rows.index[chunk]) for source in features]
        # Skipping the shift (s = 0) is faster, but Z must then be checked, which would synchronise a GPU.
        is_shifted = not (is_in_place and losses.is_cpu)
        for start in range(0, vocab, columns):
            slabs = [matrix[start : start + columns] for matrix in matrices]
            shape = (count, slabs[0].shape[0])
            logits = _front(logits_buffer, shape)
            logits_into(logits, inputs, slabs, sampling, start)
            if start == 0:  # This set-up follows the first product, so that the device is already busy.
                targets, weights = rows.targets[chunk], rows.weights[chunk]
                running = losses.new_empty(count, 3)
                sums = {number: grad[chunk] for number, grad in enumerate(grads[::2]) if grad is not None}

            terms = _front(terms_buffer, shape)
            if not is_shifted and not backend.exponentiate_unshifted(logits, start, targets, running):
                is_shifted = True  # The failed attempt overwrote the logits, so they are computed again.
                logits_into(logits, inputs, slabs, sampling, start)
            if is_shifted:
                backend.exponentiate(
                    logits, start, targets, running, [*sums.values()], terms if sums else None
                )
            for number, row_sums in sums.items():
                matmul_into(row_sums, terms, slabs[number], add=start > 0)
        del inputs  # This frees them before the next chunk's inputs are gathered.
        # Without gradients, `finish` still runs once to write the losses.
        for number in sums or [0]:
            backend.finish(running, targets, weights, losses[chunk], sums.get(number), matrices[number])
    return losses, grads


def sweep_bytes(rows: int, head: Tensor, device: torch.device) -> int:
    """Returns the bytes needed for one slab of logits and its rows' hidden states."""
    (vocab, width), (max_rows, columns) = head.shape, _slab(device)
    count = equal_chunks(rows, max_rows)[0].stop
    is_in_place = head.dtype == torch.float32 and device.type == "cpu"
    return count * (min(columns, vocab) * (4 + head.itemsize * (not is_in_place)) + width * head.itemsize)


def _slab(device: torch.device) -> tuple[int, int]:
    return SLABS["cpu" if device.type == "cpu" else "gpu"]


def _front(buffer: Tensor, shape: tuple[int, int]) -> Tensor:
    """Returns a contiguous view of the start of `buffer`, with the given shape."""
    return buffer.as_strided(shape, (shape[1], 1))
