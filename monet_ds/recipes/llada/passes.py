"""Runs the model for the sampler, with or without a cache of keys and values.

A block model's cache is exact. Fast-dLLM's two caches for full attention (Wu et al., 2025, arXiv:2505.22618)
are approximate: they are filled at the start of each block, and ignore what the block then reveals.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from monet_ds.models.diffusion import Scheme, as_bias, block_causal_mask
from monet_ds.recipes.llada.config import Cache


class Tokens(NamedTuple):
    """Holds the token ids that the sampler treats specially."""

    mask: int
    ends: Sequence[int]
    """These are EOS, followed by any end-of-turn tokens."""
    known: int | None = None
    """This is the tokenizer's size. Later rows of the head are unused, and are never sampled."""


class Denoiser(NamedTuple):
    """Describes a model to the sampler."""

    predict: Callable[..., Tensor]
    """This takes token ids, an attention mask and columns, and returns the logits for those columns' tokens.

    In a cached pass it also takes `position_ids` and `cache`.
    """
    tokens: Tokens
    device: torch.device
    dtype: torch.dtype = torch.float32
    scheme: Scheme = Scheme()


class WindowCache:
    """Holds the keys and values of all columns. A pass overwrites those of the window that it is fed."""

    def __init__(self, columns: int) -> None:
        self._columns, self._layers = columns, dict[int, list[Tensor]]()
        self.window, self.visible = slice(0, columns), columns

    def update(self, keys: Tensor, values: Tensor, layer: int, **unused: Any) -> list[Tensor]:
        """Stores the window's keys and values, and returns the visible ones. Attention layers call this."""
        if layer not in self._layers:
            shape = (*keys.shape[:2], self._columns, keys.shape[3])
            self._layers[layer] = [keys.new_zeros(shape), values.new_zeros(shape)]
        for stored, new in zip(self._layers[layer], (keys, values), strict=True):
            stored[:, :, self.window] = new
        return [stored[:, :, : self.visible] for stored in self._layers[layer]]

    def repeat_rows(self, copies: int) -> None:
        for stored in self._layers.values():
            stored[:] = [each.repeat_interleave(copies, 0) for each in stored]


class Passes:
    """Computes the logits of one block after another, from left to right."""

    def __init__(
        self, model: Denoiser, is_present: Tensor, is_padded: bool, cache: Cache, copies: int
    ) -> None:
        """`is_present` is [rows, columns], and false at the padding before a prompt.

        Each prompt has `copies` consecutive rows. They start out equal, and so share the first pass. That is
        a block model's only pass over the prompt.
        """
        self._model, self._kind, self._is_padded, self._copies = model, cache, is_padded, copies
        self._is_present = is_present[::copies]
        self._columns = torch.arange(is_present.shape[1], device=model.device)
        self._key_bias = as_bias(self._is_present[:, None], model.dtype)
        self._cache = WindowCache(len(self._columns))
        self._final = 0
        """A block model's keys and values before this column are those of clean tokens."""
        self._first_logits: Tensor | None = None

    def logits(self, ids: Tensor, block: slice, is_first: bool) -> Tensor:
        """Returns the block's fp32 logits. `is_first` marks the block's first pass."""
        scheme, copies, self._copies = self._model.scheme, self._copies, 1
        logits = self._pass(ids[::copies], block, is_first)
        if copies > 1:
            self._cache.repeat_rows(copies)
            logits, self._is_present, self._key_bias = (
                each.repeat_interleave(copies, 0) for each in (logits, self._is_present, self._key_bias)
            )
        # With a cache, only the block's first pass feeds the predictor of its first token.
        if scheme.shift_logits and (scheme.block_length or self._kind != "none"):
            if is_first:
                self._first_logits = logits[:, 0].clone()
            assert self._first_logits is not None
            logits[:, 0] = self._first_logits
        return logits

    def _pass(self, ids: Tensor, block: slice, is_first: bool) -> Tensor:
        model, end = self._model, len(self._columns)
        if model.scheme.block_length:
            if is_first:
                return self._first_block_pass(ids, block)
            return self._cached(ids, block, block, block.stop)
        if self._kind == "none":
            padding_mask = self._is_present if self._is_padded else None
            return model.predict(ids, padding_mask, self._columns[block]).float()
        later_window = block if self._kind == "dual" else slice(block.start, end)
        return self._cached(ids, block, slice(0, end) if is_first else later_window, end)

    def _first_block_pass(self, ids: Tensor, block: slice) -> Tensor:
        """Feeds the prompt or the finished block with the new one, so that caching takes no extra pass."""
        window, self._final = slice(self._final, block.stop), block.start
        sees = block_causal_mask(self._is_present[:, : block.stop], block.stop - block.start, window.start)
        return self._cached(ids, block, window, block.stop, as_bias(sees, self._model.dtype))

    def _cached(
        self, ids: Tensor, block: slice, window: slice, visible: int, bias: Tensor | None = None
    ) -> Tensor:
        self._cache.window, self._cache.visible = window, visible
        return self._model.predict(
            ids[:, window],
            self._key_bias[..., :visible] if bias is None else bias,
            self._columns[block.start - window.start : block.stop - window.start],
            position_ids=self._columns[None, window],
            cache=self._cache,
        ).float()
