"""Producing the latents: left to right, all rows of a micro-batch together, without a graph."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from monet_ds import distributed
from monet_ds.data.tensors import to_tensor
from monet_ds.models.modes import inference
from monet_ds.models.options import attention_on
from monet_ds.models.packed_attention import Memory, Packing
from monet_ds.models.qwen_vl import DecoderInput, decode
from monet_ds.models.stretches import Stretch
from monet_ds.recipes.latent.batch import Marks, Sequences
from monet_ds.recipes.latent.config import LatentRun


class Rollout:
    """Each round feeds every row up to its next slot, whose latent is then the row's last output."""

    def __init__(
        self, decoder: Any, inputs: DecoderInput, sequences: Sequences, config: LatentRun, in_step: bool
    ) -> None:
        """Ranks that are `in_step` make the same number of rounds, as a decoder under ZeRO-3 needs."""
        self._decoder, self._sequences = decoder, sequences
        kernel = attention_on(inputs.embeddings.device, config)
        self._kernel = "sdpa" if kernel == "flex" else kernel  # whose masks would serve one short round each
        self._in_step, self._fed = in_step, np.zeros_like(sequences.lengths)
        self.inputs = replace(inputs.detached(), embeddings=inputs.embeddings.detach().clone())
        """With the latents found so far in their slots."""
        self.memory = Memory(*sequences.token_ids.shape)

    def fill(self) -> Tensor:
        """Returns the latents, [slots, D]."""
        with inference(self._decoder):
            for stretch in self._rounds():
                self._feed(stretch)
        slots = self._sequences.slots
        return self.inputs.embeddings[self._index(slots.rows, slots.columns)]

    def read(self, marks: Marks, all_layers: bool) -> Tensor:
        """Fills too, and returns the states at the marks: [layers, marks, D]."""
        like, layers = self.inputs.embeddings, len(self._decoder.layers) + 1 if all_layers else 1
        states = like.new_empty(layers, len(marks), like.shape[-1])
        with inference(self._decoder):
            for stretch in self._rounds(marks.ends):
                if len(numbers := np.flatnonzero(stretch.covers(marks.rows, marks.columns))):
                    places, tokens = self._index(numbers, marks.within(stretch)[numbers])
                    states[:, places] = self._feed_and_select(stretch, tokens, all_layers)
                else:
                    self._feed(stretch)
        return states

    def _rounds(self, last_ends: np.ndarray | None = None) -> Iterator[Stretch]:
        slots, rule = self._sequences.slots, self._sequences.roles.rollout
        counts = slots.counts
        rounds, firsts = int(counts.max()), counts.cumsum() - counts
        for number in range(distributed.max_over_ranks(rounds) if self._in_step else rounds):
            ends, goes_on = self._fed.copy(), number < counts
            ends[goes_on] = slots.columns[firsts[goes_on] + number]
            yield Stretch(self._fed, ends, rule)
        if last_ends is not None:
            yield Stretch(self._fed, np.maximum(self._fed, last_ends), rule)

    def _feed_and_select(self, stretch: Stretch, tokens: Tensor, all_layers: bool) -> Tensor:
        selected = []

        def record(states: Tensor) -> None:
            selected.append(states[tokens])

        record(self._feed(stretch, record if all_layers else None))
        return torch.stack(selected)

    def _feed(self, stretch: Stretch, record: Callable[[Tensor], None] | None = None) -> Tensor:
        """Returns the final states. A row that stops before a slot fills it."""
        embeddings, slots, fed = self.inputs.embeddings, self._sequences.slots, stretch.or_filler()
        if not (len(stretch) or self._in_step):
            return embeddings[0, :0]
        packing = Packing([fed], embeddings, self._kernel, self.memory)
        states = decode(self._decoder, self.inputs.packed([fed]), packing, record=record)[0]

        rows = slots.rows[(slots.columns == stretch.ends[slots.rows]) & (stretch.lengths[slots.rows] > 0)]
        rows_here, columns, lasts = self._index(
            rows, stretch.ends[rows], stretch.find(rows, stretch.ends[rows] - 1)
        )
        embeddings[rows_here, columns] = states[lasts]
        self._fed = stretch.ends
        return states

    def _index(self, *arrays: np.ndarray) -> tuple[Tensor, ...]:
        return to_tensor(np.stack(arrays), self.inputs.embeddings.device).unbind()
