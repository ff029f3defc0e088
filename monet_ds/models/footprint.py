"""Estimates the memory to train on one row, by running a model's real layers on the meta device."""

import operator
import weakref
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from monet_ds.models.experts import expert_blocks

STATES_OUTSIDE_LAYERS = 5
"""Counts the hidden states outside the layers: embeddings, and the final norm's fp32 input and outputs."""


class LayerMemory(NamedTuple):
    """Describes a stack of identical layers: their number, and the activation bytes of one of them."""

    layers: int
    input: int
    kept: int
    """Counts the bytes that a layer keeps from its forward pass until its backward pass."""
    peak: int

    def held(self, checkpointing: bool) -> int:
        """Returns the bytes that the whole stack keeps for the backward pass."""
        return self.layers * (self.input if checkpointing else self.kept)

    def working(self, checkpointing: bool) -> int:
        """Returns the bytes needed on top of `held` during one layer's backward pass."""
        return self.peak if checkpointing else self.peak - self.kept


class UnshardedPasses(NamedTuple):
    """Describes the forward passes that run on unsharded weights before the training pass."""

    weights: int
    is_optional: bool
    """This is true if the weights are unsharded only when there is enough memory."""
    cache: int
    """Counts the bytes of one row's KV cache."""
    share: float
    """Gives these passes' activations as a fraction of the training pass's."""
    rows: int = 0
    """Holds how many rows run together. At 0, as many run as fit in the free memory."""


class Footprint(NamedTuple):
    """Describes a recipe's memory use and communication, for `monet-ds plan`."""

    parts: Mapping[str, nn.Module]
    """Frozen parameters are counted per part. A shared one counts towards the first part that has it."""
    stacks: Sequence[LayerMemory]
    other_bytes: int
    supervised: int
    """Holds the largest number of positions that the loss can cover."""
    head: Tensor
    head_has_adapter: bool
    gathers: Sequence[tuple[nn.Module, int]]
    """Says how often a micro-batch all-gathers each module's weights."""
    reductions: Sequence[tuple[nn.Module, int]]
    """Says how often a micro-batch reduces each module's gradients."""
    resident: UnshardedPasses | None = None
    step_gathers: Sequence[tuple[nn.Module, int]] = ()
    """Says how often a step all-gathers each module's weights, outside its micro-batches."""
    unsaved_parts: Sequence[str] = ()
    """Names the `parts` that the final weights leave out."""


def decoder_parts(decoder: Any, head: nn.Module) -> dict[str, nn.Module]:
    """Returns the parts of a language model whose frozen parameters are counted separately."""
    experts = nn.ModuleList(block.experts for block in expert_blocks(decoder))
    return {"embedding": decoder.embed_tokens, "head": head, "experts": experts, "decoder": decoder}


def embedding_gathers(decoder: Any) -> list[tuple[nn.Module, int]]:
    """Returns how often the embedding is gathered: twice, or once if it is frozen and has no backward."""
    return [(decoder.embed_tokens, 1 + decoder.embed_tokens.weight.requires_grad)]


def kv_cache_bytes(decoder: Any, length: int) -> int:
    """Returns the size of the keys and values of one row."""
    width = decoder.layers[0].self_attn.k_proj.out_features
    return 2 * len(decoder.layers) * length * width * decoder.norm.weight.itemsize


def trace_decoder(decoder: Any, length: int, run: Callable[..., Tensor] = operator.call) -> LayerMemory:
    """Measures one decoder layer's activations at this length. `run` takes a layer and its arguments."""
    layer, config = decoder.layers[-1], decoder.config
    like = decoder.norm.weight.detach()
    angles = like.new_empty(1, length, layer.self_attn.head_dim)
    mask = like.new_empty(1, 1, length, length, dtype=torch.bool)
    hidden = like.new_empty(1, length, config.hidden_size)
    return _trace(decoder.layers, run, hidden, position_embeddings=(angles, angles), attention_mask=mask)


def trace_tower(tower: Any, patches: int) -> LayerMemory:
    config, like = tower.config, tower.patch_embed.proj.weight.detach()
    angles = like.new_empty(patches, config.hidden_size // config.num_heads, dtype=torch.float32)
    hidden, bounds = like.new_empty(patches, config.hidden_size), torch.tensor([0, patches], device="cpu")
    return _trace(
        tower.blocks, operator.call, hidden, position_embeddings=(angles, angles), cu_seqlens=bounds
    )


def _trace(layers: Any, run: Callable[..., Tensor], hidden: Tensor, **arguments: Any) -> LayerMemory:
    # A model with experts may begin with a dense layer. A router's bias is a buffer, and so on the CPU.
    layer = layers[-1].train().to("meta")
    with MemoryTracker("meta") as tracker, _FusedAttention():
        output = run(layer, hidden.requires_grad_().clone(), **arguments)
        kept = tracker.held - output.nbytes
        torch.autograd.grad(output, hidden, torch.empty_like(output))
    return LayerMemory(len(layers), hidden.nbytes, kept, tracker.peak)


class MemoryTracker(TorchDispatchMode):
    """Tracks the current and peak bytes of the tensors that are created inside the context."""

    def __init__(self, device: str) -> None:
        super().__init__()
        self._device = device
        self.held = self.peak = 0
        self._known = weakref.WeakSet[torch.UntypedStorage]()

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self._known.update(arg.untyped_storage() for arg in tree_leaves(args) if isinstance(arg, Tensor))
        result = op(*args, **(kwargs or {}))
        for tensor in tree_leaves(result):
            if self._is_tracked(tensor) and (storage := tensor.untyped_storage()) not in self._known:
                self._known.add(storage)
                self._add(storage.nbytes())
                weakref.finalize(storage, self._add, -storage.nbytes())
        return result

    def _is_tracked(self, value: object) -> bool:
        return isinstance(value, Tensor) and value.device.type == self._device

    def _add(self, size: int) -> None:
        self.held += size
        self.peak = max(self.peak, self.held)


class _FusedAttention(TorchFunctionMode):
    """Imitates the memory use of fused attention and dropout.

    On the meta device, PyTorch would build the score matrix and keep a 16-bit dropout mask.
    """

    def __torch_function__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if op is F.scaled_dot_product_attention:
            return _Attention.apply(*args[:3], kwargs.get("attn_mask"))
        if op is torch._grouped_mm:
            return _GroupedProduct.apply(*args[:2])
        if op is F.dropout and kwargs.get("p"):
            return args[0] * torch.empty_like(args[0], dtype=torch.bool)
        return op(*args, **kwargs)


class _GroupedProduct(torch.autograd.Function):
    """Imitates the experts' matrix product, which the meta device has only in bf16."""

    @staticmethod
    def forward(ctx: Any, inputs: Tensor, stack: Tensor) -> Tensor:
        ctx.save_for_backward(inputs if stack.requires_grad else None)
        ctx.shape = inputs.shape
        return inputs.new_empty(len(inputs), stack.shape[2])

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        return grad.new_empty(ctx.shape), None


class _Attention(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None) -> Tensor:
        output = torch.empty_like(query.transpose(1, 2), memory_format=torch.contiguous_format).transpose(
            1, 2
        )
        ctx.save_for_backward(query, key, value, output, None if mask is None else mask.to(query.dtype))
        return output

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        return *map(torch.empty_like, ctx.saved_tensors[:3]), None
