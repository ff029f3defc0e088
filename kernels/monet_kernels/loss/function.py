"""The loss's autograd function: chunks of rows, with the gradients taken during forward.

The logits are a sum of products `features @ matrix.T`: the head, and its adapter if it has one.
A chunk's logits become their own gradient and are multiplied out at once, so backward neither
recomputes them nor reads the head.
"""

from types import ModuleType
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from monet_kernels.loss.matmul import matmul_into

# Bytes of fp32 logits in a chunk. Each chunk reads the whole head, so a GPU wants large ones.
CHUNK_BYTES = {"cpu": 2**27, "gpu": 2**30}

# The logit gradient is scaled to this size before it is rounded to 16 bits. In fp16, a weight
# times a probability would otherwise underflow.
_GRADIENT_RANGE = 2.0**14


class WeightedCrossEntropy(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, backend: ModuleType, rows: Tensor, targets: Tensor, weights: Tensor, *factors: Tensor
    ) -> Tensor:
        """`targets` and `weights` are those of `rows`. `factors` alternate features and matrix."""
        features, matrices = factors[::2], factors[1::2]
        needed = ctx.needs_input_grad[4:]
        feature_grads = [
            _accumulator(len(rows), source) if wanted else None
            for source, wanted in zip(features, needed[::2], strict=True)
        ]
        matrix_grads = [
            _accumulator(len(matrix), matrix) if wanted else None
            for matrix, wanted in zip(matrices, needed[1::2], strict=True)
        ]

        largest = weights.abs().amax() if len(rows) else weights.new_zeros(())
        largest = torch.where(largest > 0, largest, 1.0)
        scales = weights / largest * _GRADIENT_RANGE
        ignored = weights == 0
        targets = targets.masked_fill(ignored, 0)
        losses = torch.empty_like(weights)

        vocab, dtype = len(matrices[0]), matrices[0].dtype
        chunk_rows = _chunk_rows(len(rows), vocab, rows.device)
        logits_buffer = weights.new_empty(min(chunk_rows, len(rows)), vocab)
        grad_buffer = None
        if any(needed):
            in_place = dtype == torch.float32
            grad_buffer = logits_buffer if in_place else torch.empty_like(logits_buffer, dtype=dtype)

        for start in range(0, len(rows), chunk_rows):
            chunk = slice(start, start + chunk_rows)
            inputs = [source[rows[chunk]].masked_fill_(ignored[chunk, None], 0) for source in features]
            logits = logits_buffer[: len(inputs[0])]
            for number, (source, matrix) in enumerate(zip(inputs, matrices, strict=True)):
                matmul_into(logits, source, matrix.T, add=number > 0)

            grad = None if grad_buffer is None else grad_buffer[: len(logits)]
            losses[chunk] = backend.cross_entropy(logits, targets[chunk], scales[chunk], grad)
            if grad is None:
                continue
            for source, matrix, feature_grad, matrix_grad in zip(
                inputs, matrices, feature_grads, matrix_grads, strict=True
            ):
                if feature_grad is not None:
                    matmul_into(feature_grad[chunk], grad, matrix)
                if matrix_grad is not None:
                    matmul_into(matrix_grad, grad.T, source, add=start > 0)

        losses.masked_fill_(ignored, 0)
        grads = [grad for pair in zip(feature_grads, matrix_grads, strict=True) for grad in pair]
        ctx.save_for_backward(rows, losses, largest / _GRADIENT_RANGE, *grads)
        ctx.backend, ctx.dtype, ctx.shapes = backend, dtype, [factor.shape for factor in factors]
        return (weights * losses).sum()

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        rows, losses, unit, *unscaled = ctx.saved_tensors
        scale = upstream * unit
        grads: list[Tensor | None] = []
        for number, (source, shape) in enumerate(zip(unscaled, ctx.shapes, strict=True)):
            if source is None:
                grads.append(None)
                continue
            is_features = number % 2 == 0
            allocate = source.new_zeros if is_features or len(rows) == 0 else source.new_empty
            grads.append(allocate(shape, dtype=ctx.dtype))
            if len(rows):
                ctx.backend.scale_rows(source, scale, grads[-1], rows if is_features else None)
        return None, None, None, upstream * losses if ctx.needs_input_grad[3] else None, *grads


def working_bytes(rows: int, head: Tensor, device: torch.device) -> int:
    """The most that a call would hold there."""
    vocab, width = head.shape
    logit_bytes = 4 + head.itemsize * (head.dtype != torch.float32)
    chunk = _chunk_rows(rows, vocab, device) * vocab * logit_bytes
    head_grad = head.numel() * head.requires_grad
    return 4 * (rows * width + head_grad) + max(chunk, head.itemsize * head_grad)


def _accumulator(rows: int, like: Tensor) -> Tensor:
    return like.new_empty(rows, like.shape[1], dtype=torch.float32)


def _chunk_rows(count: int, vocab: int, device: torch.device) -> int:
    """The size of the fewest equal chunks that fit the budget."""
    most = max(1, CHUNK_BYTES["cpu" if device.type == "cpu" else "gpu"] // (4 * vocab))
    chunks = max(1, -(-count // most))
    return max(1, -(-count // chunks))
