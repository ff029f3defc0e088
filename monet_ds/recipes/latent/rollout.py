"""Produces the latents from left to right, for many rows together and without gradients."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from monet_ds import distributed
from monet_ds.data.tensors import to_tensor
from monet_ds.models.attention.kv_cache import CachedStep, KVCache
from monet_ds.models.attention.packed import pack
from monet_ds.models.cuda_graph import capture
from monet_ds.models.decoder import step_layers
from monet_ds.models.modes import inference
from monet_ds.models.multimodal import DecoderInput, decode
from monet_ds.models.token_spans import MaskRule, TokenSpans
from monet_ds.recipes.latent.batch import Sequences, TokenPositions
from monet_ds.recipes.latent.config import LatentRun
from monet_ds.utils import activity

_SPARE_COLUMNS = 2
"""The KV cache has this many extra columns. A row that has no slot left still runs in a `SlotRound`, where it
reads the first extra column and writes to the second."""


class Rollout:
    """Fills the latent slots in rounds, with a KV cache.

    A round is one forward pass of the decoder, which feeds every row up to its next slot. The row's last
    hidden state is that slot's latent.
    """

    def __init__(
        self, decoder: Any, inputs: DecoderInput, sequences: Sequences, config: LatentRun, lockstep: bool
    ) -> None:
        """With `lockstep`, all ranks run the same number of rounds, as a ZeRO-3 decoder requires."""
        self._decoder, self._sequences, self._lockstep = decoder, sequences, lockstep
        self._uses_graph = config.latent.cuda_graph and inputs.embeddings.is_cuda and not lockstep
        self._fed_lengths, (rows, length) = np.zeros_like(sequences.lengths), inputs.is_image.shape
        rows = max(rows, 2) if config.train.compile else rows  # a batch size of 1 would recompile
        self.cache = KVCache(decoder, rows, length + _SPARE_COLUMNS, inputs.embeddings)
        self.inputs = _enlarged(inputs.detached(), rows, self.cache.columns)
        """The slots of these inputs hold the latents that have been found so far."""

    def feed_shared(self, lengths: np.ndarray) -> None:
        """Feeds the first rows up to `lengths`. The others repeat those starts in turn, and get copies."""
        shared, rows, slots = len(lengths), len(self._fed_lengths), self._sequences.slots
        no_marks = TokenPositions(slots.rows[:0], slots.rows[:0], shared)
        with inference(self._decoder):
            self._feed(TokenSpans.up_to(lengths, self._sequences.rollout), no_marks, False, fills=False)
        for cached in (tensor for pair in self.cache.layers for tensor in pair):
            cached[shared:rows].unflatten(0, (-1, shared)).copy_(cached[:shared])
        self._fed_lengths = np.tile(lengths, rows // shared)

    def fill(self) -> Tensor:
        """Fills all slots, and returns the latents with the shape [slots, D]."""
        with inference(self._decoder):
            for _ in self._rounds():
                activity.tick()
        slots = self._sequences.slots
        return self.inputs.embeddings[self._index(slots.rows, slots.columns)]

    def read(self, marks: TokenPositions, all_layers: bool) -> Tensor:
        """Fills all slots, and returns the hidden states at `marks` with the shape [layers, marks, D]."""
        embeddings, layers = self.inputs.embeddings, len(self._decoder.layers) + 1 if all_layers else 1
        states = embeddings.new_empty(layers, len(marks), embeddings.shape[-1])
        with inference(self._decoder):
            for indices, round_states in self._rounds(marks, all_layers):
                if len(indices):
                    states[:, self._index(indices)[0]] = round_states
                activity.tick()
        return states

    def slot_round(self, all_layers: bool) -> "SlotRound":
        rule = self._sequences.rollout
        return SlotRound(
            self._decoder, self.inputs, self.cache, rule, all_layers, self._uses_graph, self._lockstep
        )

    def _rounds(
        self, marks: TokenPositions | None = None, all_layers: bool = False
    ) -> Iterator[tuple[np.ndarray, Tensor]]:
        """Runs the rounds. `marks` are the positions whose hidden states the caller wants.

        Each round yields the indices of the marks that it covered, and their hidden states.
        """
        slots, rule = self._sequences.slots, self._sequences.rollout
        counts, read = slots.counts, marks or TokenPositions(slots.rows[:0], slots.rows[:0], slots.row_count)
        rounds, first_slots = int(counts.max()), counts.cumsum() - counts
        slot_round = self.slot_round(all_layers)
        for round_index in range(distributed.all_reduce_max(rounds) if self._lockstep else rounds):
            ends, has_slot_left = self._fed_lengths.copy(), round_index < counts
            ends[has_slot_left] = slots.columns[first_slots[has_slot_left] + round_index]
            spans = TokenSpans(self._fed_lengths, ends, rule)
            if spans.lengths.max() > 1:
                yield self._feed(spans, read, all_layers, fills=True)
            else:
                indices = np.flatnonzero(spans.covers(read.rows, read.columns))
                states = slot_round.run(spans)
                yield indices, states[:, self._index(read.rows[indices])[0]] if len(indices) else states
            self._fed_lengths = ends
        if marks is not None:  # some marks may lie after their row's last slot
            rest = TokenSpans(self._fed_lengths, np.maximum(self._fed_lengths, marks.ends), rule)
            if len(rest) or self._lockstep:
                yield self._feed(rest, marks, all_layers, fills=False)

    def _feed(
        self, spans: TokenSpans, marks: TokenPositions, all_layers: bool, fills: bool
    ) -> tuple[np.ndarray, Tensor]:
        """Runs a round of any length. If `fills`, it writes each fed row's last output into its next slot."""
        embeddings, fed, selected = self.inputs.embeddings, spans.or_filler(), []
        indices = np.flatnonzero(spans.covers(marks.rows, marks.columns))
        (tokens,) = self._index(marks.within(spans)[indices])

        def record(states: Tensor) -> None:
            selected.append(states[tokens])

        # SDPA replaces FlexAttention, which would build a mask for each round and use it only once.
        kernel: Any = "sdpa" if self._decoder.attention_kernel == "flex" else self._decoder.attention_kernel
        packing = pack([fed], embeddings, kernel, self.cache)
        states = decode(self._decoder, self.inputs.packed([fed]), packing, record if all_layers else None)[0]
        record(states)
        if fills:
            rows = np.flatnonzero(spans.lengths)
            ends = spans.ends[rows]
            *slot_index, last_tokens = self._index(rows, ends, spans.find(rows, ends - 1))
            embeddings[tuple(slot_index)] = states[last_tokens]
        return indices, torch.stack(selected)

    def _index(self, *arrays: np.ndarray) -> tuple[Tensor, ...]:
        return to_tensor(np.stack(arrays), self.inputs.embeddings.device).unbind()


class SlotRound:
    """Runs a round that feeds each row one latent and computes the next.

    All of its tensors keep their shapes and addresses, so it compiles without graph breaks and can be
    replayed as a CUDA graph.
    """

    def __init__(
        self,
        decoder: Any,
        inputs: DecoderInput,
        cache: KVCache,
        rule: MaskRule | None,
        all_layers: bool,
        uses_graph: bool,
        is_sharded: bool,
    ) -> None:
        self._is_sharded = is_sharded
        self._decoder, self._inputs, self._cache, self._all_layers = decoder, inputs, cache, all_layers
        self._uses_graph, device = uses_graph, inputs.embeddings.device
        self._replay: Callable[[], Tensor] | None = None
        self._rows, self._keys = (torch.arange(size, device=device) for size in (cache.rows, cache.columns))
        self._columns = torch.zeros_like(self._rows)
        self._rule = None
        if rule:
            # The spare rows and columns take the role of the first token, which is text that no rule hides.
            kinds = np.full((cache.rows, cache.columns), rule.kinds[0, 0])
            kinds[: len(rule.kinds), : rule.kinds.shape[1]] = rule.kinds
            self._rule = to_tensor(kinds, device), to_tensor(rule.sees, device)

    def run(self, spans: TokenSpans) -> Tensor:
        """Feeds each row's one token in `spans`.

        The [layers, rows, D] result is valid until the next call.
        """
        columns = np.full(self._cache.rows, self._cache.columns - _SPARE_COLUMNS)
        columns[spans.rows] = spans.columns
        self._columns.copy_(to_tensor(columns, self._columns.device))
        if self._uses_graph and self._replay is None:
            self._replay = capture(self._forward)
        return self._replay() if self._replay else self._forward()

    def _forward(self) -> Tensor:
        decoder, embeddings, index = self._decoder, self._inputs.embeddings, (self._rows, self._columns)
        visible = self._keys <= self._columns[:, None]
        if self._rule:
            kinds, sees = self._rule
            visible &= sees[kinds[index][:, None], kinds]
        bias = embeddings.new_full((len(visible), 1, 1, visible.shape[1]), -torch.inf)
        bias.masked_fill_(visible[:, None, None], 0)

        states = embeddings[index][:, None]
        angles = decoder.rotary_emb(states, self._inputs.positions[index].T[:, :, None])
        steps = [CachedStep(keys, values, self._columns, bias) for keys, values in self._cache.layers]
        *earlier, last = states, *step_layers(decoder, states, angles, steps, self._is_sharded)
        states = decoder.norm(last)
        embeddings[self._rows, self._columns + 1] = states[:, 0]
        return torch.stack([*earlier, states] if self._all_layers else [states])[:, :, 0]


def _enlarged(inputs: DecoderInput, rows: int, columns: int) -> DecoderInput:
    """Returns a copy that is padded to the size of the cache."""
    more_rows, more_columns = rows - inputs.is_image.shape[0], columns - inputs.is_image.shape[1]
    padding = (0, 0, 0, more_columns, 0, more_rows)
    return replace(
        inputs,
        embeddings=F.pad(inputs.embeddings, padding),
        positions=F.pad(inputs.positions, padding),
        is_image=np.pad(inputs.is_image, ((0, more_rows), (0, more_columns))),
    )
