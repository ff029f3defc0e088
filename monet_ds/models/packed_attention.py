"""Attention over packed stretches, registered with Transformers so that its own layers call it.

Everything else in a layer works token by token, and so runs on the packed tokens as they are. Attention
alone puts them back in their rows, each key at its own column.
"""

from collections.abc import Sequence
from functools import cache, cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.attention.flex_attention import BlockMask, create_block_mask, flex_attention
from transformers import AttentionInterface, AttentionMaskInterface
from transformers.integrations.sdpa_attention import sdpa_attention_forward
from transformers.masking_utils import sdpa_mask
from transformers.modeling_flash_attention_utils import _flash_attention_forward

from monet_ds.config.schema import Attention
from monet_ds.data.tensors import to_tensor
from monet_ds.models.options import flash_implementation
from monet_ds.models.stretches import Stretch

PACKED = "monet_ds_packed"
_MASK_ALIGNMENT = 16
"""CUDA's memory-efficient kernel would copy a mask whose rows do not start at such a multiple."""
_FLEX_VARIANTS = 128
"""Each rule compiles anew with and without gradients, and for sizes of one."""

Pair = tuple[Tensor, Tensor]
"""Keys and values."""


class Memory:
    """Each layer's keys and values, [rows, columns, heads, size]. Passes without a graph add theirs."""

    def __init__(self, rows: int, columns: int) -> None:
        self._shape = (rows, columns)
        self._layers: dict[int, Pair] = {}

    def of_layer(self, layer: int, key: Tensor) -> Pair:
        if layer not in self._layers:
            shape = (*self._shape, *key.shape[1:])
            self._layers[layer] = key.new_zeros(shape), key.new_zeros(shape)
        return self._layers[layer]


class Packing:
    """One pass's stretches. Before its own start, each sees the one before, and the first sees `memory`."""

    def __init__(
        self,
        stretches: Sequence[Stretch],
        like: Tensor,
        kernel: Attention = "sdpa",
        memory: Memory | None = None,
    ) -> None:
        """`like` gives the device and the dtype."""
        self._grids = [Grid(stretch, like, kernel) for stretch in stretches]
        self._sizes, self._memory = list(map(len, stretches)), memory

    def attend(self, module: Any, query: Tensor, key: Tensor, value: Tensor, **options: Any) -> Tensor:
        """Each tensor is [tokens, heads, size], and so is the result."""
        earlier = self._memory.of_layer(module.layer_idx, key) if self._memory else None
        in_place, outputs = earlier is not None and not torch.is_grad_enabled(), []
        parts = (each.split(self._sizes) if len(self._sizes) > 1 else [each] for each in (query, key, value))
        for grid, queries, keys, values in zip(self._grids, *parts, strict=True):
            before = earlier or (None, None)
            earlier = grid.place(keys, before[0], in_place), grid.place(values, before[1], in_place)
            outputs.append(grid.attend(module, queries, (keys, values), earlier, **options))
        return torch.cat(outputs) if len(outputs) > 1 else outputs[0]


class Grid:
    """A stretch's tokens in their rows. Queries start at the left, and the room after them holds fillers."""

    def __init__(self, stretch: Stretch, like: Tensor, kernel: Attention) -> None:
        self._stretch, self._device, self._dtype, self._kernel = stretch, like.device, like.dtype, kernel
        self._rows, self._queries = len(stretch.starts), int(stretch.lengths.max())
        self._keys, self._first = int(stretch.columns.max()) + 1, int(stretch.columns.min())
        self._is_full = len(stretch) == self._rows * self._queries
        """Whether there are no fillers."""
        self._is_level = self._is_full and self._keys - self._first == self._queries
        """Whether all rows have the same columns, as a single row has."""
        self._is_causal = stretch.rule is None and not stretch.starts[stretch.rows].any()

    def place(self, tokens: Tensor, earlier: Tensor | None, in_place: bool) -> Tensor:
        """Keys or values, over what `earlier` holds."""
        if earlier is not None:
            earlier = earlier[:, : self._keys]
        if self._is_level:
            rows = tokens.unflatten(0, (self._rows, -1))
            if earlier is not None and in_place:
                earlier[:, self._first :] = rows
                return earlier
            return rows if earlier is None else torch.cat([earlier[:, : self._first], rows], 1)
        if earlier is None:
            earlier, in_place = tokens.new_zeros(self._rows, self._keys, *tokens.shape[1:]), True
        return (earlier if in_place else earlier.clone()).index_put_(tuple(self._places[:2]), tokens)

    def attend(self, module: Any, queries: Tensor, own: Pair, placed: Pair, **options: Any) -> Tensor:
        if self._kernel == "flash" and self._is_causal:
            return self._flash(queries, *own, **options)
        if not self._is_full:
            empty = queries.new_zeros(self._rows * self._queries, *queries.shape[1:])
            queries = empty.index_copy_(0, self._places[2], queries)
        grids = (each.transpose(1, 2) for each in (queries.unflatten(0, (self._rows, -1)), *placed))
        if self._kernel == "flex" and not self._is_causal and self._queries > 1:
            output = _flex(self._device.type)(
                *grids, block_mask=self.block_mask, scale=options["scaling"], enable_gqa=True
            ).transpose(1, 2)
        else:
            output = sdpa_attention_forward(module, *grids, self._bias, **options)[0]
        output = output.flatten(0, 1)
        return output if self._is_full else output.index_select(0, self._places[2])

    @cached_property
    def dense_mask(self) -> Tensor:
        """[rows, queries, keys]."""
        rows, keys = (torch.arange(size, device=self._device) for size in (self._rows, self._keys))
        return self._sees(rows[:, None, None], self._query_columns[:, :, None], keys)

    @cached_property
    def block_mask(self) -> BlockMask:
        columns = self._query_columns

        def sees(row: Tensor, head: Tensor, query: Tensor, key: Tensor) -> Tensor:
            return self._sees(row, columns[row, query], key)

        return create_block_mask(sees, self._rows, None, self._queries, self._keys, device=self._device)

    def _sees(self, rows: Tensor, queries: Tensor, keys: Tensor) -> Tensor:
        rule = self._stretch.rule
        return keys <= queries if rule is None else (keys <= queries) & rule(rows, queries, keys)

    @cached_property
    def _bias(self) -> Tensor | None:
        """Made once. From a boolean mask, every layer would make one, and keep it for its backward."""
        if self._is_causal or (self._stretch.rule is None and self._is_level and self._queries == 1):
            return None
        columns = -(-self._keys // _MASK_ALIGNMENT) * _MASK_ALIGNMENT
        bias = torch.full(
            (self._rows, self._queries, columns), -torch.inf, dtype=self._dtype, device=self._device
        )
        return bias[..., : self._keys].masked_fill_(self.dense_mask, 0)[:, None]

    @cached_property
    def _query_columns(self) -> Tensor:
        """A filler counts as its row's first token, which sees itself, so that no softmax is empty."""
        stretch, steps = self._stretch, np.arange(self._queries)
        return to_tensor((stretch.starts[:, None] + steps) * (steps < stretch.lengths[:, None]), self._device)

    @cached_property
    def _places(self) -> Tensor:
        """Each token's row, its column, and its flat place among the queries."""
        stretch = self._stretch
        as_query = stretch.rows * self._queries + stretch.columns - stretch.starts[stretch.rows]
        return to_tensor(np.stack([stretch.rows, stretch.columns, as_query]), self._device)

    @cached_property
    def _bounds(self) -> Tensor:
        return to_tensor(np.unique([0, *self._stretch.lengths.cumsum()]).astype(np.int32), self._device)

    def _flash(self, query: Tensor, key: Tensor, value: Tensor, dropout: float, scaling: float) -> Tensor:
        return _flash_attention_forward(
            *(query[None], key[None], value[None], None),
            query_length=len(query),
            is_causal=True,
            dropout=dropout,
            softmax_scale=scaling,
            cu_seq_lens_q=self._bounds,
            cu_seq_lens_k=self._bounds,
            max_length_q=self._queries,
            max_length_k=self._queries,
            attn_implementation=flash_implementation(),
        ).view_as(query)


@cache
def _flex(device_type: str) -> Any:
    """Only the compiled form is fused. Past Dynamo's limit it would quietly build the scores."""
    if device_type != "cuda":
        return flex_attention
    compiled = torch.compile(flex_attention, dynamic=True, fullgraph=True)
    return torch._dynamo.config.patch(recompile_limit=_FLEX_VARIANTS)(compiled)


def _attention(
    module: Any, query: Tensor, key: Tensor, value: Tensor, attention_mask: Tensor | None, **options: Any
) -> tuple[Tensor, None]:
    if (packing := options.pop("packing", None)) is None:
        return sdpa_attention_forward(module, query, key, value, attention_mask, **options)
    tokens = (each.squeeze(0).transpose(0, 1) for each in (query, key, value))
    return packing.attend(module, *tokens, dropout=options["dropout"], scaling=options["scaling"])[None], None


AttentionInterface.register(PACKED, _attention)
AttentionMaskInterface.register(PACKED, sdpa_mask)
