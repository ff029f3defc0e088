"""Monet's losses, in passes that ZeRO-3 can run.

Without latents, one pass is all. A latent z is the model's own output, fed back as an input, and the
gradient becomes

    d loss / d weights  +  (dz / d weights)^T g,   where g = d loss / dz.

With the latent-only gradient, the alignment is left out of the first term: it changes the weights only by
changing how z is produced. ZeRO-3 can walk a graph only once, so g is found beforehand:

1. The rollout finds the values of z, without a graph, and keeps its keys and values.
2. The probe finds g, with the weights constant. What comes before a row's first latent cannot depend on z,
   so it starts there, on the rollout's keys and values.
3. The main pass backpropagates loss + <g, z> once, where z is its own output before each slot. In stage 2
   the rollout has another mask than the loss, so the same call also replays the rollout from the first
   auxiliary image to the last slot, as a branch off the shared start of the row.

Only the main pass goes through ZeRO-3, where the weights have room to stay whole for the first two.
"""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from monet_ds.data.tensors import Targets, to_tensor
from monet_ds.engine.recipe import Backprop, Loss
from monet_ds.models import resident
from monet_ds.models.modes import weights_constant
from monet_ds.models.options import attention_on
from monet_ds.models.packed_attention import Memory, Packing
from monet_ds.models.qwen_vl import DecoderInput, decode, encode_images, merge_images
from monet_ds.models.stretches import Stretch
from monet_ds.models.trainable import TrainableModel
from monet_ds.recipes.latent.alignment import alignment_sum
from monet_ds.recipes.latent.batch import ALIGNMENT, CROSS_ENTROPY, LatentBatch
from monet_ds.recipes.latent.config import LatentRun
from monet_ds.recipes.latent.residence import Residence
from monet_ds.recipes.latent.rollout import Rollout
from monet_ds.recipes.latent.teacher import Teacher


class LatentModel(nn.Module):
    def __init__(self, student: TrainableModel, teacher: Teacher | None, config: LatentRun) -> None:
        super().__init__()
        self.student, self.teacher = student, teacher
        self.run, self.settings = config, config.latent  # DeepSpeed would read an attribute named `config`
        self._residence = Residence(config)
        self.latents: list[Tensor] = []
        """Those of the training step under way, [slots, D] for each micro-batch."""

    @property
    def context_model(self) -> nn.Module | None:
        """The engine keeps `target_model` at the moving average of this."""
        return self._twins(0)

    @property
    def target_model(self) -> nn.Module | None:
        return self._twins(1)

    @property
    def decoder(self) -> Any:
        return self.student.pretrained.model.language_model

    @property
    def resident_bytes(self) -> int:
        parts = nn.ModuleList([self.decoder, self.student.head])
        return resident.whole_bytes(parts, without=[self.decoder.embed_tokens])

    def loss(self, batch: LatentBatch, backprop: Backprop | None) -> Loss:
        """Every rank calls the same modules of ZeRO-3's, whatever its own rows hold."""
        pretrained, sequences = self.student.pretrained, batch.student
        if self.settings.has_blocks:
            self._residence.decide(self, lambda: self.resident_bytes, backprop)
        targets, aligns = batch.cached, bool(self.settings.alignment_weight)
        if self.teacher and batch.teacher:
            features, teachers = self.teacher.encode(pretrained, batch.images, batch.teacher)
            targets = self.teacher.targets(batch.teacher, pretrained, teachers, self._stays_resident)
        else:
            features = encode_images(pretrained, batch.images)
        embeddings = self.student.embed(sequences.token_ids)
        inputs = merge_images(embeddings, sequences.positions, sequences.is_image, features)
        if not self.settings.has_blocks:
            return Loss(self._main_pass(inputs, batch, None, aligns=False)[0])

        latents, probed = self._before_main_pass(inputs, batch, targets, backprop)
        slots = to_tensor(np.stack([sequences.slots.rows, sequences.slots.columns]), latents.device)
        inputs = replace(inputs, embeddings=inputs.embeddings.index_put(tuple(slots), latents))
        if backprop is None or probed is None:
            return Loss(self._main_pass(inputs, batch, targets, aligns)[0])

        self.latents.append(latents)
        (alignment, latent_grad), is_full = probed, self.settings.alignment_gradient == "full"
        sums, latents = self._main_pass(inputs, batch, targets, aligns and is_full, replays=True)
        objective = _scaled(sums, backprop.scales) + (latents * latent_grad).sum(dtype=torch.float32)
        return Loss(sums if is_full else sums | {ALIGNMENT: alignment}, objective)

    def _before_main_pass(
        self, inputs: DecoderInput, batch: LatentBatch, targets: Tensor | None, backprop: Backprop | None
    ) -> tuple[Tensor, tuple[Tensor, Tensor] | None]:
        """The latents and, in training, what the probe finds. Whole weights are let go on return."""
        with self._constant(with_head=backprop is not None) as (decoder, head):
            rollout = Rollout(decoder, inputs, batch.student, self.run, in_step=not self._stays_resident)
            latents = rollout.fill()
            if backprop is None:
                return latents, None
            # A probe that only keeps the other ranks company must not move the dropout of later passes.
            devices = [latents.device] if latents.is_cuda else []
            with torch.random.fork_rng(devices, enabled=not len(probed_stretch(batch))):
                return latents, self._probe(decoder, head, rollout, batch, targets, backprop.scales)

    def _probe(
        self,
        decoder: Any,
        head: Any,
        rollout: Rollout,
        batch: LatentBatch,
        targets: Tensor | None,
        scales: Mapping[str, float],
    ) -> tuple[Tensor, Tensor]:
        """The alignment's sum, and the gradient of the scaled loss at the latents."""
        sequences, like = batch.student, rollout.inputs.embeddings
        stretch = probed_stretch(batch)
        if self._stays_resident and not len(stretch):
            return like.new_zeros((), dtype=torch.float32), like[0, :0]
        scored = np.flatnonzero(stretch.covers(batch.supervised.rows, batch.supervised.columns))
        kept, rows = to_tensor(np.stack([scored, batch.supervised.within(stretch)[scored]]), like.device)
        tokens = Targets(rows, batch.targets.token_ids[kept], batch.targets.weights[kept])

        stretch = stretch.or_filler()
        inputs = rollout.inputs.packed([stretch])
        inputs.embeddings.requires_grad_()
        aligns = bool(self.settings.alignment_weight)
        states = self._states(decoder, inputs, self._packing([stretch], like, rollout.memory), aligns)
        sums = self._sums(head, states, stretch, tokens, batch, targets, aligns)
        (grad,) = torch.autograd.grad(_scaled(sums, scales), inputs.embeddings)
        return sums[ALIGNMENT].detach(), grad[0, to_tensor(sequences.slots.within(stretch), like.device)]

    def _main_pass(
        self,
        inputs: DecoderInput,
        batch: LatentBatch,
        targets: Tensor | None,
        aligns: bool,
        replays: bool = False,
    ) -> tuple[dict[str, Tensor], Tensor]:
        """The sums, and the outputs before the slots. If it `replays`, those are the latents."""
        sequences, slots, like = batch.student, batch.student.slots, inputs.embeddings
        trunk, branch = Stretch.up_to(sequences.lengths, sequences.roles.scoring), replayed_stretch(batch)
        if replays and len(branch):
            stretches, before_slots = [trunk, branch], len(trunk) + slots.within(branch) - 1
            # As in Monet, the rollout takes each lead-in as a constant.
            is_constant = np.zeros((1, len(trunk) + len(branch)), bool)
            is_constant[0, len(trunk) + sequences.lead_ins.within(branch)] = True
            packed = inputs.packed(stretches).detached(is_constant)
        else:
            stretches, before_slots, packed = [trunk], slots.within(trunk) - 1, inputs.packed([trunk])
        states = self._states(self.decoder, packed, self._packing(stretches, like), aligns)
        sums = self._sums(self.student.head, states, trunk, batch.targets, batch, targets, aligns)
        return sums, states[-1].index_select(0, to_tensor(before_slots, like.device))

    def _states(self, decoder: Any, inputs: DecoderInput, packing: Packing, aligns: bool) -> list[Tensor]:
        """The final ones, after the other layers' if those are aligned."""
        states: list[Tensor] = []
        record = states.append if aligns and self.settings.alignment_layers == "all" else None
        final = decode(decoder, inputs, packing, record=record)
        return [*states, final.flatten(0, 1)]

    def _sums(
        self,
        head: Any,
        states: list[Tensor],
        stretch: Stretch,
        tokens: Targets,
        batch: LatentBatch,
        targets: Tensor | None,
        aligns: bool,
    ) -> dict[str, Tensor]:
        cross_entropy = head(states[-1][None], targets=tokens)
        if not aligns:
            return {CROSS_ENTROPY: cross_entropy, ALIGNMENT: cross_entropy.new_zeros(())}
        return {
            CROSS_ENTROPY: cross_entropy,
            ALIGNMENT: alignment_sum(states, stretch, batch, targets, self.run),
        }

    @contextmanager
    def _constant(self, with_head: bool) -> Iterator[Any]:
        """The decoder and the head, for passes that train nothing."""
        parts = nn.ModuleList([self.decoder, self.student.head if with_head else nn.Identity()])
        without = [self.decoder.embed_tokens]
        with (
            resident.resident_twin(parts, without)
            if self._stays_resident
            else weights_constant(parts) as twin
        ):
            yield twin or parts

    def _packing(self, stretches: list[Stretch], like: Tensor, memory: Memory | None = None) -> Packing:
        return Packing(stretches, like, attention_on(like.device, self.run), memory)

    @property
    def _stays_resident(self) -> bool:
        return self._residence.is_on

    def _twins(self, side: int) -> nn.Module | None:
        if not (self.teacher and self.settings.teacher_ema):
            return None
        return nn.ParameterList(pair[side] for pair in self.teacher.twins(self.student))


def probed_stretch(batch: LatentBatch) -> Stretch:
    """It has all that depends on a latent or is aligned, and starts before the two masks differ."""
    sequences = batch.student
    starts = sequences.lead_ins.starts(sequences.slots.starts(batch.aligned.starts(sequences.lengths)))
    starts[(sequences.slots.counts == 0) & (batch.aligned.counts > 0)] = 0  # the rollout skipped the row
    return Stretch(starts, sequences.lengths, sequences.roles.scoring)


def replayed_stretch(batch: LatentBatch) -> Stretch:
    """Empty in stage 3, where the rollout and the loss see the same."""
    sequences = batch.student
    return Stretch(
        sequences.lead_ins.starts(sequences.lengths), sequences.slots.ends - 1, sequences.roles.rollout
    )


def _scaled(sums: Mapping[str, Tensor], scales: Mapping[str, float]) -> Tensor:
    return torch.stack([sums[term] * scale for term, scale in scales.items()]).sum()
