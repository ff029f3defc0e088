"""The ops on the meta device, which takes a GPU's path at any shape and has no values to wait for."""

import importlib
from contextlib import ExitStack, contextmanager
from unittest.mock import patch

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from triton.runtime.jit import KernelInterface

from monet_kernels import adaptive_latent_pool, latent_alignment_loss, masked_diffusion_loss

LAYERS, WIDTH, LLADA_VOCAB, QWEN_VOCAB = 37, 4096, 126_464, 151_936


class _MixedProducts(TorchDispatchMode):
    """On the meta device, torch 2.11 fails at a product into another dtype."""

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        return kwargs["out"] if op is torch.ops.aten.addmm.dtype_out else op(*args, **(kwargs or {}))


@contextmanager
def launching(launch=lambda *arguments, **options: None):
    """The ops take their Triton backends, and call `launch(kernel, *arguments, grid=, **options)`."""

    def launcher(kernel, grid):
        return lambda *arguments, **options: launch(kernel, *arguments, grid=grid, **options)

    with ExitStack() as stack, _MixedProducts():
        stack.enter_context(patch.object(KernelInterface, "__getitem__", launcher))
        for op in ("loss", "pool", "align"):
            backend = importlib.import_module(f"monet_kernels.{op}.triton_backend")
            stack.enter_context(patch(f"monet_kernels.{op}.op.load_backend", return_value=backend))
        yield


def empty(*shape, dtype=torch.bfloat16, trains=False):
    return torch.empty(shape, dtype=dtype, device="meta", requires_grad=trains)


def run_loss(tokens, rows, head, rank=0, trains=True):
    """Forward and backward, as are the two below. `rows` may also be a count."""
    hidden, lora = empty(tokens, WIDTH, dtype=head.dtype, trains=trains), None
    if rank:
        reduced = empty(tokens, rank, dtype=head.dtype, trains=True)
        lora = reduced, empty(len(head), rank, dtype=head.dtype)
    targets, weights = empty(tokens, dtype=torch.int64), empty(tokens, dtype=torch.float32)
    rows = torch.arange(rows) if isinstance(rows, int) else rows
    loss = masked_diffusion_loss(hidden, head, targets, weights, lora, rows)
    if trains:
        torch.autograd.grad(loss, [each for each in (hidden, head, *(lora or ())) if each.requires_grad])


def run_pool(tokens, index, offsets, dtype=torch.bfloat16, depth=LAYERS):
    layers = [empty(tokens, WIDTH, dtype=dtype, trains=True) for _ in range(depth)]
    pooled = adaptive_latent_pool(layers, index, offsets, 8)
    torch.autograd.grad(pooled, layers, torch.empty_like(pooled))


def run_alignment(tokens, index, dtype=torch.bfloat16, depth=LAYERS):
    layers = [empty(tokens, WIDTH, dtype=dtype, trains=True) for _ in range(depth)]
    targets, weights = empty(depth, len(index), WIDTH, dtype=dtype), empty(len(index), dtype=torch.float32)
    torch.autograd.grad(latent_alignment_loss(layers, index, targets, weights), layers)
