"""Runs groups of replies through the decoder, each as a branch that shares its group's prompt.

The batch has a row for each reply: the first replies of all prompts, then the second ones, and so on. Only
the first rows' prompts are run, without their last token, whose output predicts the reply's first.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from monet_ds.data.tensors import Targets, to_tensor
from monet_ds.models.decoder import packing_for
from monet_ds.models.multimodal import DecoderInput, Images, decode
from monet_ds.models.token_spans import TokenSpans
from monet_ds.recipes.latent.batch import Sequences, TokenPositions
from monet_ds.recipes.rl.policy import Inputs


@dataclass(frozen=True)
class GroupBatch(Inputs):
    images: Images
    sequences: Sequences
    trunk_ends: np.ndarray
    """Each prompt is run once up to this column, and from there once for each reply."""
    predictors: TokenPositions
    """The outputs at these positions gave the tokens that were sampled."""
    latents: Tensor
    """These were fed in sampling. There are none for pause tokens."""
    sigmas: Tensor
    token_advantages: Tensor
    latent_advantages: Tensor

    @property
    def trunk(self) -> TokenSpans:
        return TokenSpans.up_to(self.trunk_ends, self.sequences.scoring)

    @property
    def tails(self) -> TokenSpans:
        starts = np.resize(self.trunk_ends, len(self.sequences.lengths))
        return TokenSpans(starts, self.sequences.lengths, self.sequences.scoring)

    @property
    def replays(self) -> TokenSpans | None:
        """Returns the tokens that also run under the rollout's mask, if that differs and gives latents."""
        sequences, starts = self.sequences, self.tails.starts
        if sequences.mask_settings.bottleneck != "strict" or not len(self.latents):
            return None
        # No branch may be empty, since it passes the prompt's keys on to the next.
        return TokenSpans(starts, np.maximum(starts + 1, sequences.slots.ends), sequences.rollout)

    @property
    def after_first_slot(self) -> TokenSpans:
        """Returns the tokens that depend on a latent."""
        sequences = self.sequences
        return TokenSpans(sequences.slots.starts(sequences.lengths), sequences.lengths, sequences.scoring)

    def targets_in(self, spans: TokenSpans) -> tuple[Tensor, Targets]:
        return self.predictors.select(self.targets, spans)


def run_groups(
    decoder: Any, inputs: DecoderInput, batch: GroupBatch, latents: Tensor
) -> tuple[Tensor, Tensor, Tensor]:
    """Feeds the latents, and returns three kinds of final hidden states.

    They are those of the tails, and under the rollout's mask those before each slot and at each slot.
    """
    slots, trunk, tails, replays = batch.sequences.slots, batch.trunk, batch.tails, batch.replays
    embeddings, branches = inputs.embeddings, [tails, replays] if replays else [tails]
    if len(latents):
        slot_index = tuple(to_tensor(np.stack([slots.rows, slots.columns]), embeddings.device))
        inputs = replace(inputs, embeddings=embeddings.index_put(slot_index, latents))
    by_reply = [part for spans in branches for part in _by_reply(spans, len(batch.trunk_ends))]
    packing = packing_for(decoder, [trunk, *by_reply], embeddings)
    _, *states = decode(decoder, inputs.packed([trunk, *branches]), packing)[0].split(
        [len(trunk), *map(len, branches)]
    )
    at_slots = to_tensor(slots.within(branches[-1])[: len(latents)], embeddings.device)
    return states[0], states[-1].index_select(0, at_slots - 1), states[-1].index_select(0, at_slots)


def _by_reply(spans: TokenSpans, prompts: int) -> Sequence[TokenSpans]:
    """Splits the spans into branches, each of which holds one reply to every prompt."""
    rows, rule = [slice(start, start + prompts) for start in range(0, len(spans.starts), prompts)], spans.rule
    return [
        TokenSpans(spans.starts[each], spans.ends[each], rule and replace(rule, kinds=rule.kinds[each]))
        for each in rows
    ]


def per_action(values: Sequence[float], counts: Sequence[int]) -> Tensor:
    return torch.from_numpy(np.repeat(values, counts).astype(np.float32))
