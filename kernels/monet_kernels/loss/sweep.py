"""The loss when no matrix needs a gradient: one sweep over slabs of the vocabulary, as in flash attention.

For the logits l of a row with the target t, and a shift s near the largest of the others:

    terms p_j = exp(l_j - s), but p_t = 0       partition Z = sum(p)       sums = p @ matrix
    log-odds d = log(Z) + s - l_t               loss = softplus(d)
    gradient = weight * sigmoid(d) * (sums / Z - matrix[t])

With the target left out of the sums, nothing cancels where the model is nearly certain of it.
`running` holds each row's s, Z and l_t. Z is 0 only if there is no other logit.
"""

from collections.abc import Sequence
from types import ModuleType

import torch
from torch import Tensor

from monet_kernels.loss.matmul import accumulator, logits_into, matmul_into
from monet_kernels.loss.rows import WeightedRows, equal_chunks

# Rows and columns. A CPU's slab stays in its cache. A GPU's is 132 tiles of 256 columns wide, one for
# each multiprocessor of an H100. The width never follows the row count, so nothing recompiles.
SLABS = {"cpu": (1024, 3072), "gpu": (2048, 33_792)}

GAIN = 2.0**11
"""On the terms as they are stored, so that fp16 keeps the small ones."""
LOWEST_SHIFT = -1e38
"""Finite, so that it can be subtracted from a logit of minus infinity."""


def sweep(
    backend: ModuleType, rows: WeightedRows, factors: Sequence[Tensor], needed: Sequence[bool]
) -> tuple[Tensor, list[Tensor | None]]:
    """Each row's loss, and for each factor its fp32 gradient at `rows`, if that is needed."""
    features, matrices = factors[::2], factors[1::2]
    (vocab, _), dtype = matrices[0].shape, matrices[0].dtype
    most_rows, columns = _slab(rows.index.device)
    grads = [
        accumulator(len(rows), factor) if wanted else None
        for factor, wanted in zip(factors, needed, strict=True)
    ]
    losses = rows.index.new_empty(len(rows), dtype=torch.float32)
    chunks = equal_chunks(len(rows), most_rows)
    logits_buffer = losses.new_empty(chunks[0].stop * min(columns, vocab))
    is_in_place = dtype == torch.float32 and backend.OVERWRITES_LOGITS
    terms_buffer = logits_buffer
    if any(needed) and not is_in_place:
        terms_buffer = torch.empty_like(logits_buffer, dtype=dtype)

    for chunk in chunks:
        count = chunk.stop - chunk.start
        inputs = [source.index_select(0, rows.index[chunk]) for source in features]
        is_shifted = not (is_in_place and losses.is_cpu)  # only a CPU can look at the sums without waiting
        for start in range(0, vocab, columns):
            slabs = [matrix[start : start + columns] for matrix in matrices]
            shape = (count, slabs[0].shape[0])
            logits = _front(logits_buffer, shape)
            logits_into(logits, inputs, slabs)
            if start == 0:  # only now, so that the device is already busy
                targets, weights = rows.targets[chunk], rows.weights[chunk]
                running = losses.new_empty(count, 3)
                sums = {number: grad[chunk] for number, grad in enumerate(grads[::2]) if grad is not None}

            terms = _front(terms_buffer, shape)
            if not is_shifted and not backend.exponentiate_unshifted(logits, start, targets, running):
                is_shifted = True
                logits_into(logits, inputs, slabs)
            if is_shifted:
                backend.exponentiate(
                    logits, start, targets, running, [*sums.values()], terms if sums else None
                )
            for number, each in sums.items():
                matmul_into(each, terms, slabs[number], add=start > 0)
        del inputs  # before the next chunk's are gathered
        for number in sums or [0]:
            backend.finish(running, targets, weights, losses[chunk], sums.get(number), matrices[number])
    return losses, grads


def sweep_bytes(rows: int, head: Tensor, device: torch.device) -> int:
    """A slab, and its rows' states."""
    (vocab, width), (most_rows, columns) = head.shape, _slab(device)
    count = equal_chunks(rows, most_rows)[0].stop
    is_in_place = head.dtype == torch.float32 and device.type == "cpu"
    return count * (min(columns, vocab) * (4 + head.itemsize * (not is_in_place)) + width * head.itemsize)


def _slab(device: torch.device) -> tuple[int, int]:
    return SLABS["cpu" if device.type == "cpu" else "gpu"]


def _front(buffer: Tensor, shape: tuple[int, int]) -> Tensor:
    return buffer.as_strided(shape, (shape[1], 1))
