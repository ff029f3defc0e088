"""Monet's losses, in passes that ZeRO-3 can run.

Without latents, one pass is all. A latent z is the model's own output, fed back as an input, and the
gradient becomes

    d loss / d weights  +  (dz / d weights)^T d loss / dz.

With the latent-only gradient, the alignment is left out of the first term: it changes the weights only by
changing how z is produced. ZeRO-3 can walk a graph once, so each part has a pass of its own:

1. The rollout finds the values of z, without a graph.
2. For the latent-only gradient, the alignment pass finds d alignment / dz, with the weights constant.
3. The scoring pass backpropagates the rest of the loss into the weights, and finds its d / dz on the way.
4. The replay recomputes z in parallel, and carries the gradients from there into the weights.

Each graph is walked before the next is built. One backward over passes 3 and 4 together would keep
every layer's weights gathered, and its gradient unsharded, from the one until the other.
"""

from dataclasses import replace

import torch
from torch import Tensor, nn

from monet_ds import distributed
from monet_ds.engine.recipe import Backprop, Loss
from monet_ds.models.modes import weights_constant
from monet_ds.models.qwen_vl import DecoderInput, decode, encode_images, merge_images
from monet_ds.models.trainable import TrainableModel
from monet_ds.recipes.latent.alignment import alignment_sum
from monet_ds.recipes.latent.batch import ALIGNMENT, CROSS_ENTROPY, LatentBatch
from monet_ds.recipes.latent.config import LatentRun
from monet_ds.recipes.latent.rollout import roll_out
from monet_ds.recipes.latent.teacher import Teacher


class LatentModel(nn.Module):
    def __init__(self, student: TrainableModel, teacher: Teacher | None, config: LatentRun) -> None:
        super().__init__()
        self.student, self.teacher = student, teacher
        self.run, self.settings = config, config.latent  # DeepSpeed would read an attribute named `config`
        self.latents: list[Tensor] = []
        """Those of the training step under way, [slots, D] for each micro-batch."""

    @property
    def context_model(self) -> nn.Module | None:
        """The engine keeps `target_model` at the moving average of this."""
        return self._twins(0)

    @property
    def target_model(self) -> nn.Module | None:
        return self._twins(1)

    def loss(self, batch: LatentBatch, backprop: Backprop | None) -> Loss:
        pretrained, sequences, settings = self.student.pretrained, batch.student, self.settings
        slots, aligns = sequences.slots, bool(settings.alignment_weight)
        # The ranks take every branch together, whatever their own rows hold.
        blocks = distributed.max_over_ranks(slots.most_blocks) if settings.has_blocks else 0
        features = encode_images(pretrained, batch.images)
        embeddings = self.student.embed(sequences.token_ids)
        inputs = merge_images(embeddings, sequences.positions, sequences.feature_rows, features)
        if blocks == 0:  # then there is no observation either
            sums = self._score(inputs, batch, None, aligns=False)
            return Loss(sums, sums[CROSS_ENTROPY] * backprop.scales[CROSS_ENTROPY] if backprop else None)

        targets = batch.cached
        if self.teacher and batch.teacher:
            targets = self.teacher.targets(batch.teacher, blocks, (pretrained, batch.images, features))
        filled = roll_out(pretrained, inputs, sequences, blocks, settings.size)
        if backprop is None:
            return Loss(self._score(filled, batch, targets, aligns))

        self.latents.append(filled.embeddings[slots.rows, slots.columns])
        leaves, apart, latent_grad = _as_leaves(filled), {}, torch.zeros_like(self.latents[-1]).float()
        if aligns and settings.alignment_gradient == "latents":
            apart[ALIGNMENT], latent_grad = self._align(leaves, batch, targets)
        sums = self._score(leaves, batch, targets, aligns and not apart)
        backprop.backward(torch.stack([sums[term] * scale for term, scale in backprop.scales.items()]).sum())

        input_grad = _grad(leaves.embeddings)
        latent_grad = latent_grad * backprop.scales[ALIGNMENT] + input_grad[slots.rows, slots.columns]
        pairs = [
            (self._replay(inputs, filled.embeddings, batch), latent_grad),
            # The scoring pass stopped at its inputs. Hand their gradients on to the embedding and the tower.
            (inputs.embeddings, input_grad.masked_fill(sequences.roles.block[..., None] > 0, 0)),
            *(
                (level, _grad(leaf))
                for level, leaf in zip(inputs.deepstack, leaves.deepstack, strict=True)
                if level.requires_grad
            ),
        ]
        surrogate = torch.stack([(value * grad).sum(dtype=torch.float32) for value, grad in pairs]).sum()
        return Loss({term: value.detach() for term, value in sums.items()} | apart, surrogate)

    def _score(
        self, inputs: DecoderInput, batch: LatentBatch, targets: Tensor | None, aligns: bool
    ) -> dict[str, Tensor]:
        mask = batch.student.roles.scoring_mask(inputs.embeddings.shape[1])
        all_layers = aligns and self.settings.alignment_layers == "all"
        output = decode(self.student.pretrained, inputs, mask, all_layers=all_layers)
        cross_entropy = self.student.head(output.last_hidden_state, targets=batch.targets)
        alignment = alignment_sum(output, batch, targets, self.run) if aligns else cross_entropy.new_zeros(())
        return {CROSS_ENTROPY: cross_entropy, ALIGNMENT: alignment}

    def _align(
        self, inputs: DecoderInput, batch: LatentBatch, targets: Tensor | None
    ) -> tuple[Tensor, Tensor]:
        """The alignment loss under the scoring mask, and its gradient at the latents."""
        slots, all_layers = batch.student.slots, self.settings.alignment_layers == "all"
        length = max(slots.end, batch.aligned.end)
        inputs, mask = inputs.first(length), batch.student.roles.scoring_mask(length)
        with weights_constant(self.student):
            output = decode(self.student.pretrained, inputs, mask, all_layers=all_layers)
            alignment = alignment_sum(output, batch, targets, self.run)
            (grad,) = torch.autograd.grad(alignment, inputs.embeddings)
        return alignment.detach(), grad[slots.rows, slots.columns].float()

    def _replay(self, inputs: DecoderInput, filled: Tensor, batch: LatentBatch) -> Tensor:
        """The latents again, with a graph. As in Monet, slots and their lead-in are constant inputs."""
        roles, slots = batch.student.roles, batch.student.slots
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

    def _twins(self, side: int) -> nn.Module | None:
        if not (self.teacher and self.settings.teacher_ema):
            return None
        return nn.ParameterList(pair[side] for pair in self.teacher.twins(self.student))


def _as_leaves(inputs: DecoderInput) -> DecoderInput:
    return replace(
        inputs,
        embeddings=inputs.embeddings.detach().requires_grad_(),
        deepstack=[level.detach().requires_grad_(level.requires_grad) for level in inputs.deepstack],
    )


def _grad(leaf: Tensor) -> Tensor:
    assert leaf.grad is not None
    return leaf.grad
