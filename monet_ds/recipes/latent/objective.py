"""Monet's stage 2 loss, in passes that ZeRO-3 can run.

A latent z is the model's own output, fed back as an input. The gradient is

    d CE / d weights  +  (dz / d weights)^T (d CE / dz + d alignment / dz),

so alignment changes the weights only by changing how z is produced. ZeRO-3 can walk a graph once,
so each part has a pass of its own:

1. The rollout finds the values of z, without a graph.
2. The alignment pass finds d alignment / dz, with the weights constant.
3. The scoring pass backpropagates CE into the weights, and finds d CE / dz on the way.
4. The replay recomputes z in parallel, and carries both gradients from there into the weights.

Each graph is walked before the next is built. One backward over passes 3 and 4 together would keep
every layer's weights gathered, and its gradient unsharded, from the one until the other.
"""

from collections.abc import Sequence
from dataclasses import replace

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from monet_ds import distributed
from monet_ds.engine.recipe import Backprop, Loss
from monet_ds.models.modes import weights_constant
from monet_ds.models.qwen_vl import DecoderInput, decode, encode_images, merge_images
from monet_ds.models.trainable import TrainableModel
from monet_ds.recipes.latent.batch import ALIGNMENT, CROSS_ENTROPY, LatentBatch, Slots
from monet_ds.recipes.latent.rollout import roll_out
from monet_ds.recipes.latent.teacher import Teacher


class LatentModel(nn.Module):
    def __init__(self, student: TrainableModel, teacher: Teacher | None, latent_size: int) -> None:
        super().__init__()
        self.student, self.teacher, self.latent_size = student, teacher, latent_size

    def loss(self, batch: LatentBatch, backprop: Backprop | None) -> Loss:
        pretrained, sequences = self.student.pretrained, batch.student
        # The ranks take every branch together, whatever their own rows hold.
        blocks = distributed.max_over_ranks(max(map(len, batch.slots.block_starts)))
        features = encode_images(pretrained, batch.images)
        embeddings = self.student.embed(sequences.token_ids)
        inputs = merge_images(embeddings, sequences.positions, sequences.feature_rows, features)
        if blocks == 0:
            sums = self._score(inputs, batch, None, None)
            return Loss(sums, sums[CROSS_ENTROPY] * backprop.scales[CROSS_ENTROPY] if backprop else None)

        targets = self.teacher.pooled_states(pretrained, batch, features) if self.teacher else None
        filled = roll_out(pretrained, inputs, batch.roles, batch.slots.block_starts, blocks, self.latent_size)
        mask = batch.roles.scoring_mask(filled.shape[1])
        if backprop is None:
            return Loss(self._score(replace(inputs, embeddings=filled), batch, mask, targets))

        leaves = _as_leaves(replace(inputs, embeddings=filled))
        alignment, latent_grad = self._align(leaves, batch.slots, mask, targets)
        cross_entropy = self._score(leaves, batch, mask, None)[CROSS_ENTROPY]
        backprop.backward(cross_entropy * backprop.scales[CROSS_ENTROPY])

        input_grad = _grad(leaves.embeddings)
        latent_grad = (
            latent_grad * backprop.scales[ALIGNMENT] + input_grad[batch.slots.rows, batch.slots.columns]
        )
        pairs = [
            (self._replay(inputs, filled, batch), latent_grad),
            # The scoring pass stopped at its inputs. Hand their gradients on to the embedding and the tower.
            (inputs.embeddings, input_grad.masked_fill(batch.roles.block[..., None] > 0, 0)),
            *(
                (level, _grad(leaf))
                for level, leaf in zip(inputs.deepstack, leaves.deepstack, strict=True)
                if level.requires_grad
            ),
        ]
        surrogate = torch.stack([(value * grad).sum(dtype=torch.float32) for value, grad in pairs]).sum()
        return Loss({CROSS_ENTROPY: cross_entropy.detach(), ALIGNMENT: alignment}, surrogate)

    def _score(
        self, inputs: DecoderInput, batch: LatentBatch, mask: Tensor | None, targets: Tensor | None
    ) -> dict[str, Tensor]:
        output = decode(self.student.pretrained, inputs, mask, all_layers=targets is not None)
        cross_entropy = self.student.head(output.last_hidden_state, targets=batch.targets)
        if targets is None:
            return {CROSS_ENTROPY: cross_entropy, ALIGNMENT: cross_entropy.new_zeros(())}
        return {
            CROSS_ENTROPY: cross_entropy,
            ALIGNMENT: _alignment(output.hidden_states, targets, batch.slots),
        }

    def _align(
        self, inputs: DecoderInput, slots: Slots, mask: Tensor, targets: Tensor | None
    ) -> tuple[Tensor, Tensor]:
        """The alignment loss under the scoring mask, and its gradient at the latents."""
        if targets is None:
            return slots.shares.new_zeros(()), slots.shares.new_zeros(())
        inputs = inputs.first(slots.end)
        with weights_constant(self.student):
            output = decode(
                self.student.pretrained, inputs, mask[:, : slots.end, : slots.end], all_layers=True
            )
            alignment = _alignment(output.hidden_states, targets, slots)
            (grad,) = torch.autograd.grad(alignment, inputs.embeddings)
        return alignment.detach(), grad[slots.rows, slots.columns].float()

    def _replay(self, inputs: DecoderInput, filled: Tensor, batch: LatentBatch) -> Tensor:
        """The latents again, with a graph. As in Monet, slots and their lead-in are constant inputs."""
        roles, slots = batch.roles, batch.slots
        constant = ((roles.block > 0) | roles.in_lead_in)[..., None]
        auxiliary_rows = inputs.feature_rows[roles.auxiliary_image > 0]
        replayed = replace(
            inputs,
            embeddings=torch.where(constant, filled, inputs.embeddings),
            deepstack=[
                level.index_put((auxiliary_rows,), level.detach()[auxiliary_rows])
                if level.requires_grad
                else level
                for level in inputs.deepstack
            ],
        )
        output = decode(self.student.pretrained, replayed.first(slots.end), roles.replay_mask(slots.end))
        return output.last_hidden_state[slots.rows, slots.columns - 1]


def _alignment(states: Sequence[Tensor], targets: Tensor, slots: Slots) -> Tensor:
    """One minus the cosine over features: its mean over each row's layers and slots, summed over rows."""
    at_slots = torch.stack([layer[slots.rows, slots.columns] for layer in states])
    distance = 1 - F.cosine_similarity(at_slots.float(), targets.float(), dim=-1)
    return (distance.mean(0) * slots.shares).sum()


def _as_leaves(inputs: DecoderInput) -> DecoderInput:
    return replace(
        inputs,
        embeddings=inputs.embeddings.detach().requires_grad_(),
        deepstack=[level.detach().requires_grad_(level.requires_grad) for level in inputs.deepstack],
    )


def _grad(leaf: Tensor) -> Tensor:
    assert leaf.grad is not None
    return leaf.grad
