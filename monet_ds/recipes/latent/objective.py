"""Computes Monet's losses and their gradients, in passes that ZeRO-3 can run.

A stage without latents needs only one pass. A latent z is the model's own output, fed back as an input, so
with latents the gradient becomes

    d loss / d weights  +  (dz / d weights)^T g,   where g = d loss / dz.

With `alignment_gradient: latents`, the alignment loss is left out of the first term: it changes the weights
only through z. ZeRO-3 can backpropagate through a graph only once, so g is computed beforehand:

1. The rollout computes the values of z, without an autograd graph, and keeps its KV cache.
2. The probe computes g, with the weights held constant. Tokens before a row's first latent cannot depend on
   z, so the probe skips them and reads the rollout's KV cache instead.
3. The main pass backpropagates loss + <g, z> once, where z is its own output before each slot. In stage 2,
   and under a strict bottleneck, the rollout and the loss use different attention masks. The same forward
   call therefore also replays the rollout up to the last slot, as a branch that shares the start of the row.

The weights stay the same throughout a step, so `preparation.py` makes the first two passes for all of its
micro-batches together. Only the main pass runs once for each.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, cast

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from monet_ds.data.tensors import Targets, to_device, to_tensor
from monet_ds.engine.recipe import Backprop, Loss
from monet_ds.models.attention.packed import Packing
from monet_ds.models.backbones.qwen_vl import QwenVLBackbone
from monet_ds.models.decoder import packing_for
from monet_ds.models.multimodal import DecoderInput, ImageFeatures, Images, decode, merge_images
from monet_ds.models.token_spans import TokenSpans
from monet_ds.models.trainable import TrainableModel
from monet_ds.recipes.latent.batch import ALIGNMENT, CROSS_ENTROPY, LatentBatch, Sequences
from monet_ds.recipes.latent.bypass import ROW_GAP, SWAP_METRICS
from monet_ds.recipes.latent.config import LatentRun
from monet_ds.recipes.latent.rollout import Rollout
from monet_ds.recipes.latent.teacher import Teacher
from monet_kernels import latent_alignment_loss


def alignment_sum(
    states: Sequence[Tensor], spans: TokenSpans, batch: LatentBatch, config: LatentRun
) -> Tensor:
    """Returns the weighted sum of the alignment loss. Each of `states` starts with the tokens of `spans`.

    Even without any teacher states the sum has an autograd graph, as ZeRO-3 requires.
    """
    weights, index = batch.aligned_weights, torch.from_numpy(batch.aligned.within(spans))
    if (targets := batch.teacher_states) is None:
        targets = states[0].new_empty(len(states), 0, states[0].shape[1])
    if config.latent.cosine == "features":
        return latent_alignment_loss(states, index, targets, weights, config.kernels)

    # Monet's code takes the cosine across a row's positions, for each layer and feature.
    index = to_device(index, weights.device)
    aligned = torch.stack([layer[index] for layer in states]).float()
    counts = batch.aligned.counts.tolist()
    rows = zip(aligned.split(counts, 1), targets.float().split(counts, 1), weights.split(counts), strict=True)
    distances = [
        (1 - F.cosine_similarity(student, target, dim=1)).mean() * weight.sum()
        for student, target, weight in rows
    ]
    return torch.stack(distances).sum()


@dataclass(frozen=True)
class Swap:
    """Holds the latents of other rows, which the swap test feeds to a held-out micro-batch."""

    has_donor: np.ndarray
    """This is true for each row that is tested."""
    latents: Tensor
    """These fill the slots of the tested rows."""


@dataclass(frozen=True)
class RolledOutBatch:
    """Holds a micro-batch with the results of the passes that come before its main pass."""

    batch: LatentBatch
    features: ImageFeatures | None
    """This is None if the main pass must run the vision tower itself, in order to train it."""
    latents: Tensor
    """This is empty with pause tokens."""
    latent_grad: Tensor | None = None
    """This is the gradient of the scaled loss with respect to the latents. It is None in evaluation."""
    swap: Swap | None = None

    @property
    def counts(self) -> Mapping[str, float]:
        return self.batch.counts


class LatentModel(nn.Module):
    """Holds the student and any online teacher, and runs the probe and the main pass."""

    def __init__(self, student: TrainableModel, teacher: Teacher | None, config: LatentRun) -> None:
        super().__init__()
        self.student, self.teacher = student, teacher
        self.run, self.settings = config, config.latent  # DeepSpeed would read an attribute named `config`
        self.latents: list[Tensor] = []
        """This collects the current training step's latents, as one [slots, D] tensor per micro-batch."""
        self.shares_tower = False
        """This is true if the current step's rollout uses the image features of its main pass."""

    @property
    def context_model(self) -> nn.Module | None:
        """Returns the student's parameters that the engine averages into `target_model`."""
        return self._ema_parameters(0)

    @property
    def target_model(self) -> nn.Module | None:
        """Returns the parameters of an EMA teacher, or None if there is no such teacher."""
        return self._ema_parameters(1)

    @property
    def needs_preparation(self) -> bool:
        """Returns whether a rollout or an online teacher must run before the main pass."""
        return self.settings.has_latents or self.teacher is not None

    @property
    def decoder(self) -> Any:
        return self.student.decoder

    @property
    def tower(self) -> Any:
        return self.student.tower

    @property
    def backbone(self) -> QwenVLBackbone:
        return cast(QwenVLBackbone, self.student.plan.backbone)

    def encode(self, images: Images) -> ImageFeatures:
        return self.backbone.encode_images(self.tower, images)

    def plain_loss(self, batch: LatentBatch, features: ImageFeatures | None = None) -> Loss:
        """Returns the loss of a model that feeds no latents back."""
        inputs = embed(self.student, batch.student, features or self.encode(batch.images))
        return Loss(self._main_pass(inputs, batch, replays=False)[0])

    def loss(self, rolled_out: RolledOutBatch, backprop: Backprop | None) -> Loss:
        """Runs the main pass. Every rank calls the same ZeRO-3 modules, whatever its own rows hold."""
        batch, latents, slots = rolled_out.batch, rolled_out.latents, rolled_out.batch.student.slots
        if not self.settings.has_latents:
            return self.plain_loss(batch, rolled_out.features)
        inputs = embed(self.student, batch.student, rolled_out.features or self.encode(batch.images))
        slot_index = to_tensor(np.stack([slots.rows, slots.columns]), latents.device)
        inputs = replace(inputs, embeddings=inputs.embeddings.index_put(tuple(slot_index), latents))
        if rolled_out.swap:
            return self._swap_pass(inputs, batch, rolled_out.swap)
        sums, outputs = self._main_pass(inputs, batch, replays=backprop is not None)
        if backprop is None or rolled_out.latent_grad is None:
            return Loss(sums)

        self.latents.append(latents)
        through_latents = (outputs * rolled_out.latent_grad).sum(dtype=torch.float32)
        return Loss(sums, scaled(sums, backprop.scales) + through_latents)

    def probe(
        self, student: Any, rollout: Rollout, batch: LatentBatch, scales: Mapping[str, float]
    ) -> Tensor:
        """Returns the gradient of the scaled loss with respect to the latents.

        The weights of `student` must be constant.
        """
        embeddings, spans = rollout.inputs.embeddings, probed_spans(batch)
        targets = batch.supervised.select(batch.targets, spans)[1]
        spans, decoder = spans.or_filler(), student.decoder
        inputs = rollout.inputs.packed([spans])
        inputs.embeddings.requires_grad_()
        states = self._states(decoder, inputs, packing_for(decoder, [spans], embeddings, rollout.cache))
        sums = {
            CROSS_ENTROPY: student.head(states[-1][None], targets=targets),
            ALIGNMENT: self._alignment(states, spans, batch),
        }
        (grad,) = torch.autograd.grad(scaled(sums, scales), inputs.embeddings)
        return grad[0, to_tensor(batch.student.slots.within(spans), embeddings.device)]

    def _main_pass(
        self, inputs: DecoderInput, batch: LatentBatch, replays: bool
    ) -> tuple[dict[str, Tensor], Tensor]:
        """Returns the summed losses, and the final hidden state before each slot.

        If `replays`, those states are computed under the rollout's mask. They then equal the latents, but
        have an autograd graph.
        """
        sequences, slots, embeddings = batch.student, batch.student.slots, inputs.embeddings
        trunk, branch = TokenSpans.up_to(sequences.lengths, sequences.scoring), replayed_spans(batch)
        if replays and len(branch):
            all_spans, before_slots = [trunk, branch], len(trunk) + slots.within(branch) - 1
            # As in Monet, the replay detaches the inputs from an auxiliary image up to its block's slots.
            is_constant = np.zeros((1, len(trunk) + len(branch)), bool)
            is_constant[0, len(trunk) + sequences.lead_ins.within(branch)] = True
            packed = inputs.packed(all_spans).detached(is_constant)
        else:
            all_spans, before_slots, packed = [trunk], slots.within(trunk) - 1, inputs.packed([trunk])
        states = self._states(self.decoder, packed, packing_for(self.decoder, all_spans, embeddings))
        sums = {CROSS_ENTROPY: self.student.head(states[-1][None], targets=batch.targets)}
        with torch.set_grad_enabled(torch.is_grad_enabled() and self.settings.alignment_gradient == "full"):
            sums[ALIGNMENT] = self._alignment(states, trunk, batch)
        return sums, states[-1].index_select(0, to_tensor(before_slots, embeddings.device))

    def _swap_pass(self, inputs: DecoderInput, batch: LatentBatch, swap: Swap) -> Loss:
        """Returns a held-out batch's losses, with the swap test's as metrics.

        Two branches share the start of each tested row, and run again from its first slot: one with zeros,
        and one with another row's latents.
        """
        sequences, slots, embeddings = batch.student, batch.student.slots, inputs.embeddings
        lengths, trunk = sequences.lengths, TokenSpans.up_to(sequences.lengths, sequences.scoring)
        tail = TokenSpans(np.where(swap.has_donor, slots.starts(lengths), lengths), lengths, trunk.rule)
        all_spans = [trunk, tail, tail] if len(tail) else [trunk]
        packed, (zeroed_start, swapped_start) = inputs.packed(all_spans), (len(trunk), len(trunk) + len(tail))
        slot_index = to_tensor(slots.within(tail)[swap.has_donor[slots.rows]], embeddings.device)
        packed.embeddings[0, zeroed_start + slot_index] = 0
        packed.embeddings[0, swapped_start + slot_index] = swap.latents
        packing = packing_for(self.decoder, all_spans, embeddings)
        *earlier, final = self._states(self.decoder, packed, packing, kept=len(trunk))

        own, (index, again) = batch.targets, batch.supervised.select(batch.targets, tail)
        targets = Targets(
            torch.cat([own.rows, zeroed_start + again.rows, swapped_start + again.rows]),
            torch.cat([own.token_ids, again.token_ids, again.token_ids]),
            torch.cat([own.weights, again.weights, again.weights]),
        )
        losses = torch.zeros_like(targets.weights, dtype=torch.float32)
        self.student.head(final[None], targets=targets, token_losses=losses)
        whole, zeroed, swapped = losses.split([len(own.rows), len(index), len(index)])
        gaps = swapped - whole[index]
        metrics: dict[str, tuple[Tensor, Tensor | float]] = {
            name: ((values * again.weights).sum(), again.weights.sum())
            for name, values in zip(SWAP_METRICS, (whole[index], zeroed, swapped, gaps), strict=True)
        }
        metrics[ROW_GAP] = gaps.sum(), float(swap.has_donor.sum())
        alignment = self._alignment([*earlier, final[: len(trunk)]], trunk, batch)
        return Loss({CROSS_ENTROPY: (whole * own.weights).sum(), ALIGNMENT: alignment}, metrics=metrics)

    def _states(
        self, decoder: Any, inputs: DecoderInput, packing: Packing, kept: int | None = None
    ) -> list[Tensor]:
        """Returns the hidden states of all layers if they are all aligned, and else only the final ones.

        If `kept` is given, the earlier layers keep only that many tokens, to save memory.
        """
        states: list[Tensor] = []

        def record(layer: Tensor) -> None:
            states.append(layer if kept is None else layer[:kept].clone())

        keeps_all_layers = self.settings.alignment_weight and self.settings.alignment_layers == "all"
        final = decode(decoder, inputs, packing, record if keeps_all_layers else None)
        return [*states, final.flatten(0, 1)]

    def _alignment(self, states: list[Tensor], spans: TokenSpans, batch: LatentBatch) -> Tensor:
        if not self.settings.alignment_weight:
            return states[-1].new_zeros((), dtype=torch.float32)
        return alignment_sum(states, spans, batch, self.run)

    def _ema_parameters(self, side: int) -> nn.Module | None:
        """Returns the student's (0) or the teacher's (1) side of the EMA's parameter pairs."""
        if not (self.teacher and self.settings.teacher_ema):
            return None
        return nn.ParameterList(pair[side] for pair in self.teacher.pairs(self.student))


def embed(student: Any, sequences: Sequences, features: ImageFeatures) -> DecoderInput:
    """Returns the decoder's input: the token embeddings, with the image features merged in."""
    return merge_images(student.embed(sequences.token_ids), sequences.positions, sequences.is_image, features)


def probed_spans(batch: LatentBatch) -> TokenSpans:
    """Returns the tokens that the probe runs.

    They include every token that is aligned or depends on a latent. They also start early enough that the
    scoring mask and the rollout's mask agree on all tokens before them, whose KV cache the probe reuses.
    """
    sequences = batch.student
    starts = sequences.lead_ins.starts(sequences.slots.starts(batch.aligned.starts(sequences.lengths)))
    starts[(sequences.slots.counts == 0) & (batch.aligned.counts > 0)] = 0  # the rollout skipped the row
    return TokenSpans(starts, sequences.lengths, sequences.scoring)


def replayed_spans(batch: LatentBatch) -> TokenSpans:
    """Returns the tokens that the main pass runs a second time, under the rollout's mask.

    They start where the two masks part: at the first auxiliary image or, under a strict bottleneck, at the
    token that opens the first block. Otherwise there are none.
    """
    sequences = batch.student
    starts = sequences.lead_ins.starts(sequences.lengths)
    if sequences.mask_settings.bottleneck == "strict":
        starts = np.minimum(starts, sequences.slots.starts(sequences.lengths) - 1)
    return TokenSpans(starts, sequences.slots.ends - 1, sequences.rollout)


def scaled(sums: Mapping[str, Tensor], scales: Mapping[str, float]) -> Tensor:
    return torch.stack([sums[term] * scale for term, scale in scales.items()]).sum()
