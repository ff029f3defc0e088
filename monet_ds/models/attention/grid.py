"""Implements the portable attention, which unpacks tokens into padded rows for SDPA or FlexAttention.

Each key is placed at its position in its row. A mask is never larger than [rows, longest row, longest row],
and complete causal rows need none.
"""

from collections.abc import Callable, Sequence
from functools import cache, cached_property
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention.flex_attention import BlockMask, create_block_mask, flex_attention
from transformers.integrations.sdpa_attention import sdpa_attention_forward

from monet_ds.config.schema import Attention
from monet_ds.data.tensors import to_tensor
from monet_ds.models.attention.kv_cache import KVCache, Pair, aligned
from monet_ds.models.token_spans import TokenSpans

_FLEX_RECOMPILE_LIMIT = 128
"""FlexAttention recompiles with and without a mask rule, with and without gradients, and for sizes of 1."""


class GridAttention:
    """Runs one forward pass's attention, with one Grid for each TokenSpans."""

    def __init__(
        self, all_spans: Sequence[TokenSpans], like: Tensor, kernel: Attention, cache: KVCache | None
    ) -> None:
        self._grids = [Grid(spans, like, kernel) for spans in all_spans]
        self._sizes, self._cache = list(map(len, all_spans)), cache

    def attend(self, module: Any, query: Tensor, key: Tensor, value: Tensor, **options: Any) -> Tensor:
        earlier = self._cache.layers[module.layer_idx] if self._cache else None
        in_place, outputs = earlier is not None and not torch.is_grad_enabled(), []
        parts = (
            tensor.split(self._sizes) if len(self._sizes) > 1 else [tensor] for tensor in (query, key, value)
        )
        for grid, queries, keys, values in zip(self._grids, *parts, strict=True):
            before = earlier or (None, None)
            earlier = grid.place(keys, before[0], in_place), grid.place(values, before[1], in_place)
            outputs.append(grid.attend(module, queries, earlier, **options))
        return torch.cat(outputs) if len(outputs) > 1 else outputs[0]


class Grid:
    """Lays out the tokens of one TokenSpans as padded rows. Queries are left-aligned, with padding after."""

    def __init__(self, spans: TokenSpans, like: Tensor, kernel: Attention) -> None:
        self._spans, self._device, self._dtype, self._kernel = spans, like.device, like.dtype, kernel
        # These count the grid's rows, and the queries and keys in each padded row.
        self._rows, self._queries = len(spans.starts), int(spans.lengths.max())
        self._keys, self._first_column = int(spans.columns.max()) + 1, int(spans.columns.min())
        self._is_unpadded = len(spans) == self._rows * self._queries
        self._has_same_columns = self._is_unpadded and self._keys - self._first_column == self._queries
        """This is true if all rows cover the same columns, as is always the case with a single row."""
        self._needs_mask = not (spans.starts_at_zero and (spans.is_causal or self._is_unpadded))
        self._biases: dict[int | None, Tensor] = {}

    def place(self, tokens: Tensor, earlier: Tensor | None, in_place: bool) -> Tensor:
        """Writes keys or values to their rows and columns, on top of those that `earlier` holds."""
        if earlier is not None:
            earlier = earlier[: self._rows, : self._keys]
            if (missing := self._keys - earlier.shape[1]) > 0:  # A branch may be longer than its trunk.
                earlier = F.pad(earlier, (0, 0, 0, 0, 0, missing))
        if self._has_same_columns:
            rows = tokens.unflatten(0, (self._rows, -1))
            if earlier is not None and in_place:
                earlier[:, self._first_column :] = rows
                return earlier
            return rows if earlier is None else torch.cat([earlier[:, : self._first_column], rows], 1)
        if earlier is None:
            empty = tokens.new_zeros(self._rows * self._keys, *tokens.shape[1:])
            return empty.index_copy_(0, self._indices[3], tokens).unflatten(0, (self._rows, -1))
        return (earlier if in_place else earlier.clone()).index_put_(tuple(self._indices[:2]), tokens)

    def attend(self, module: Any, queries: Tensor, placed: Pair, **options: Any) -> Tensor:
        if not self._is_unpadded:
            empty = queries.new_zeros(self._rows * self._queries, *queries.shape[1:])
            queries = empty.index_copy_(0, self._indices[2], queries)
        grids = (tensor.transpose(1, 2) for tensor in (queries.unflatten(0, (self._rows, -1)), *placed))
        window = getattr(module, "sliding_window", None)
        # The block mask has no sliding window, and FlexAttention has no dropout.
        suits_flex = self._needs_mask and self._queries > 1 and window is None and not options["dropout"]
        if self._kernel == "flex" and suits_flex:
            output = flex_kernel(self._device.type)(
                *grids, block_mask=self.block_mask, scale=options["scaling"], enable_gqa=True
            ).transpose(1, 2)
        else:
            bias, is_causal = self._bias(window), self._spans.is_causal
            output = sdpa_attention_forward(module, *grids, bias, is_causal=is_causal, **options)[0]
        output = output.flatten(0, 1)
        return output if self._is_unpadded else output.index_select(0, self._indices[2])

    def dense_mask(self, window: int | None = None) -> Tensor:
        """Returns a [rows, queries, keys] mask, or [rows, 1, keys] if it is the same for every query."""
        rows, keys = (torch.arange(size, device=self._device) for size in (self._rows, self._keys))
        queries = self._query_columns[:, :, None]
        mask = self._sees(rows[:, None, None], queries, keys)
        return mask if window is None else mask & ((queries - keys).abs() <= window)

    @cached_property
    def block_mask(self) -> BlockMask:
        columns, rule = self._query_columns, self._sees

        def sees(row: Tensor, head: Tensor, query: Tensor, key: Tensor) -> Tensor:
            return rule(row, columns[row, query], key)

        return create_block_mask(sees, self._rows, None, self._queries, self._keys, device=self._device)

    @cached_property
    def _sees(self) -> Callable[[Tensor, Tensor, Tensor], Tensor]:
        """Returns an elementwise function from rows, query columns and key columns to visibility."""
        if blocks := self._spans.blocks:
            spans = self._spans
            row_starts = np.arange(len(spans)) - spans.columns
            bounds = np.zeros((3, self._rows, self._keys), int)
            bounds[:, spans.rows, spans.columns] = blocks.bounds - row_starts * np.array([[0], [1], [1]])
            contexts, starts, stops = to_tensor(bounds, self._device)
            return lambda rows, queries, keys: (
                (keys < contexts[rows, queries])
                | ((starts[rows, queries] <= keys) & (keys < stops[rows, queries]))
            )
        if not self._spans.is_causal:
            ends = to_tensor(self._spans.ends, self._device)
            return lambda rows, queries, keys: keys < ends[rows]
        if self._spans.rule is None:
            return lambda rows, queries, keys: keys <= queries
        kinds, sees = (to_tensor(array, self._device) for array in self._spans.rule.arrays)
        return lambda rows, queries, keys: (keys <= queries) & sees[kinds[rows, queries], kinds[rows, keys]]

    def _bias(self, window: int | None) -> Tensor | None:
        """Returns the additive attention mask, which is built only once.

        Given a boolean mask, every layer would build its own and keep it for the backward pass.
        """
        if not self._needs_mask and window is None:
            return None
        if window not in self._biases:
            mask = self.dense_mask(window)
            shape = (*mask.shape[:2], aligned(self._keys))
            bias = torch.full(shape, -torch.inf, dtype=self._dtype, device=self._device)
            self._biases[window] = bias[..., : self._keys].masked_fill_(mask, 0)[:, None]
        return self._biases[window]

    @cached_property
    def _query_columns(self) -> Tensor:
        """Returns each query's column. Padding gets column 0, which sees itself, so no softmax is empty."""
        spans, steps = self._spans, np.arange(self._queries)
        return to_tensor((spans.starts[:, None] + steps) * (steps < spans.lengths[:, None]), self._device)

    @cached_property
    def _indices(self) -> tuple[Tensor, ...]:
        """Returns each token's row, its column, and its flat indices among the queries and among the keys."""
        rows, columns = self._spans.rows, self._spans.columns
        as_query = rows * self._queries + columns - self._spans.starts[rows]
        return to_tensor(
            np.stack([rows, columns, as_query, rows * self._keys + columns]), self._device
        ).unbind()


@cache
def flex_kernel(device_type: str) -> Any:
    """Returns FlexAttention, compiled on a GPU, since only the compiled form is fused.

    Dynamo's recompile limit is raised, because past it the score matrix would silently be materialised.
    """
    if device_type != "cuda":
        return flex_attention
    compiled = torch.compile(flex_attention, dynamic=True, fullgraph=True)
    return torch._dynamo.config.patch(recompile_limit=_FLEX_RECOMPILE_LIMIT)(compiled)
