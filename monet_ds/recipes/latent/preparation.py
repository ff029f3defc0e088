"""Runs the passes before a step's main ones: the vision tower, an online teacher, the rollout and the probe.

The rollout produces the latents, and the probe finds the loss's gradient with respect to them (see
`objective.py`). Each decoder call of the rollout takes as much host time for one row as for many. So each
pass runs on a group of as many micro-batches as fit in memory. If there is room, the weights are gathered
once for the whole step.
"""

from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from monet_ds import distributed
from monet_ds.data.tensors import to_device
from monet_ds.distributed.zero import unsharded
from monet_ds.engine.recipe import Backprop
from monet_ds.models.modes import inference, weights_constant
from monet_ds.models.multimodal import ImageFeatures, Images, join_features
from monet_ds.recipes.latent.batch import LatentBatch, stack_students, stack_teachers
from monet_ds.recipes.latent.objective import LatentModel, RolledOutBatch, embed, probed_spans
from monet_ds.recipes.latent.rollout import Rollout
from monet_ds.recipes.latent.rollout_memory import RolloutMemory

_INPUT_COPIES = 8
"""A token's inputs take this many vectors of the hidden size: its embedding before and after padding, and its
image features at each DeepStack level."""

Encoded = tuple[LatentBatch, ImageFeatures]
"""This pairs a micro-batch, including its teacher's states, with the features of its images."""


def split_into_groups(
    batches: Sequence[LatentBatch], model: LatentModel, max_bytes: int, lockstep: bool
) -> list[Sequence[LatentBatch]]:
    """Splits the micro-batches into consecutive groups that each need at most `max_bytes` bytes.

    A micro-batch that needs more is a group of its own. With `lockstep`, all ranks get the same groups.
    """
    sizes = np.array(list(map(_measure, batches)))
    if lockstep:
        sizes = np.reshape(distributed.all_reduce_max_each(sizes.ravel().tolist()), sizes.shape)
    max_rows, starts = model.settings.rollout_rows, [0]
    for end in range(2, len(batches) + 1):
        group_sizes = sizes[starts[-1] : end]
        # `latent.rollout_rows`, if set, replaces the memory limit. Column 0 holds the numbers of rows.
        if group_sizes[:, 0].sum() > max_rows if max_rows else estimate_bytes(model, group_sizes) > max_bytes:
            starts.append(end - 1)
    return [batches[start:end] for start, end in zip(starts, [*starts[1:], None], strict=True)]


def estimate_bytes(model: LatentModel, sizes: np.ndarray) -> int:
    """Estimates the peak memory of the rollout and the probe, given each micro-batch's `_measure`."""
    config, attention = model.decoder.config, model.decoder.layers[0].self_attn
    layers, width = config.num_hidden_layers, config.hidden_size
    rows, _, tokens, probed, aligned = sizes.sum(0)
    longest = sizes[:, 1].max()
    # These count elements per token and layer: the KV cache, and the activations kept for the backward pass.
    kv_cache = 2 * config.num_key_value_heads * attention.head_dim
    activations = 4 * config.intermediate_size + 12 * width
    if model.run.train.activation_checkpointing:
        in_probe = probed * (layers * width + 2 * activations)
    else:  # each layer keeps the keys and values that it has read, repeated for every head
        in_probe = layers * (probed * activations + rows * longest * 2 * width)
    masks = rows * longest**2 * 2 * (model.decoder.attention_kernel in ("sdpa", "flex"))
    resident = rows * longest * (layers * kv_cache + _INPUT_COPIES * width)
    if model.settings.alignment_weight:  # the teacher's states exist both per micro-batch and joined
        resident += 2 * aligned * (layers + 1) * width
    return int(resident + masks + max(tokens * activations, in_probe)) * model.decoder.norm.weight.itemsize


def _measure(batch: LatentBatch) -> tuple[int, ...]:
    """Returns the number of rows, the longest row's length, and the total, probed and aligned tokens."""
    lengths = batch.student.lengths
    if batch.teacher:  # the teacher's rows may be longer
        lengths = np.maximum(lengths, batch.teacher.sequences.lengths)
    return len(lengths), lengths.max(), lengths.sum(), len(probed_spans(batch)), len(batch.aligned)


class Preparation:
    """Turns a step's micro-batches into `RolledOutBatch`es, ready for their main passes."""

    def __init__(self, model: LatentModel, memory: RolloutMemory, backprop: Backprop | None) -> None:
        self._model, self._rollout_memory, self._backprop = model, memory, backprop
        self._device = model.decoder.rotary_emb.inv_freq.device
        self._trains_tower = backprop is not None and model.settings.train_vision
        memory.decide(model, lambda: resident_bytes(model), backprop)

    def can_share_tower(self, batches: Sequence[LatentBatch]) -> bool:
        """Returns whether a trainable vision tower can run just once for the rollout and the main pass."""
        has_one_rollout = self._model.settings.has_latents and len(batches) == 1
        return self._trains_tower and has_one_rollout and self._rollout_memory.keeps_gathered

    def run_with_tower(self, batch: LatentBatch) -> RolledOutBatch:
        """Prepares a step's only micro-batch from within its main pass, and keeps the tower's graph."""
        model, features = self._model, self._model.encode(batch.images)
        if model.teacher:
            with self._constant(teacher_parts(model)) as parts, inference(parts):
                batch = replace(batch, teacher_states=self._run_teacher(parts, [batch], None)[0].contiguous())
        with self._constant(model.student, unused_in_rollout(model, probes=True)) as student:
            (rolled_out,) = self._roll_out(student, [(batch, features)])
        return replace(rolled_out, features=features)

    def run(self, batches: Sequence[LatentBatch]) -> list[RolledOutBatch]:
        """Prepares all micro-batches, and frees the gathered weights. Every rank must call this."""
        model, memory = self._model, self._rollout_memory
        groups = split_into_groups(batches, model, memory.group_bytes, lockstep=not memory.keeps_gathered)
        with self._constant(encoding_parts(model)) as parts, inference(parts):
            encoded = [self._encode(parts, group, len(groups) > 1) for group in groups]
        if not model.settings.has_latents:  # Pause tokens need only the teacher.
            return [self._trimmed(*pair, torch.empty(0), None) for group in encoded for pair in group]
        with self._constant(model.student, unused_in_rollout(model, self._backprop is not None)) as student:
            return [batch for group in encoded for batch in self._roll_out(student, group)]

    def _constant(self, module: nn.Module, without: Sequence[nn.Module] = ()) -> AbstractContextManager[Any]:
        """Returns a context that yields `module` with constant weights, gathered once if memory allows."""
        return (
            unsharded.unsharded_copy(module, without)
            if self._rollout_memory.keeps_gathered
            else weights_constant(module)
        )

    def _encode(self, parts: Any, group: Sequence[LatentBatch], offload: bool) -> list[Encoded]:
        """Runs the vision tower and an online teacher. With `offload`, the results move to host memory."""
        images = [to_device(batch.images, self._device) for batch in group]
        device = torch.device("cpu") if offload and self._device.type == "cuda" else self._device
        if "teacher" in parts and parts["teacher"].plan.shares_vision:
            both = self._model.backbone.encode_each(parts["tower"], images + self._teacher_images(group))
            features, teacher_features = both[: len(group)], both[-len(group) :]
        else:
            features, teacher_features = self._model.backbone.encode_each(parts["tower"], images), None
        if "teacher" in parts:
            group = [
                replace(batch, teacher_states=to_device(states.contiguous(), device))
                for batch, states in zip(
                    group, self._run_teacher(parts, group, teacher_features), strict=True
                )
            ]
        return list(zip(group, [to_device(each, device) for each in features], strict=True))

    def _teacher_images(self, group: Sequence[LatentBatch]) -> list[Images]:
        """Returns the teacher's images, or an empty list if it sees the same ones as the student."""
        teacher_images = (batch.teacher.images for batch in group if batch.teacher)
        return [to_device(images, self._device) for images in teacher_images if images]

    def _run_teacher(
        self, parts: Any, group: Sequence[LatentBatch], features: Sequence[ImageFeatures] | None
    ) -> Sequence[Tensor]:
        """Returns each micro-batch's teacher states.

        `features` are those of the teacher's images. If they are None, the teacher's own tower runs.
        """
        teacher, base = parts["teacher"], getattr(parts, "base", None)
        teacher_batches = [batch.teacher for batch in group if batch.teacher]
        if features is None:
            images = self._teacher_images(group) or [to_device(each.images, self._device) for each in group]
            features = teacher.encode(images, base)
        joined = stack_teachers(
            [row for each in teacher_batches for row in each.layouts], None, self._model.settings
        )
        joined_features = join_features(
            features, [int(each.sequences.is_image.sum()) for each in teacher_batches]
        )
        states = teacher.targets(
            to_device(joined, self._device), base, joined_features, not self._rollout_memory.keeps_gathered
        )
        return states.split([len(batch.aligned) for batch in group], 1)

    def _roll_out(self, student: Any, group: Sequence[Encoded]) -> Iterator[RolledOutBatch]:
        """Runs the rollout and, in training, the probe on a whole group, and yields its micro-batches."""
        model, backprop, lockstep = self._model, self._backprop, not self._rollout_memory.keeps_gathered
        batches, features = zip(*group, strict=True)
        joined = self._join(batches)
        image_tokens = [int(batch.student.is_image.sum()) for batch in batches]
        on_device = [to_device(each, self._device) for each in features]
        with torch.no_grad():
            inputs = embed(student, joined.student, join_features(on_device, image_tokens))
        rollout = Rollout(student.decoder, inputs, joined.student, model.run, lockstep)
        del inputs, on_device
        latents, has_probe = rollout.fill(), len(probed_spans(joined)) > 0

        grad = latents[:0]
        if backprop and (has_probe or lockstep):
            # A probe that runs only to match the other ranks' collectives must not advance the dropout RNG.
            with torch.random.fork_rng([self._device] if latents.is_cuda else [], enabled=not has_probe):
                grad = model.probe(student, rollout, joined, backprop.scales)

        slots = [len(batch.student.slots) for batch in batches]
        grads = grad.split(slots) if backprop else [None] * len(batches)
        yield from map(self._trimmed, batches, features, latents.split(slots), grads)

    def _trimmed(
        self, batch: LatentBatch, features: ImageFeatures, latents: Tensor, grad: Tensor | None
    ) -> RolledOutBatch:
        """Keeps the pixels if the main pass runs the tower, and else the features, to avoid copying both."""
        if self._trains_tower:
            return RolledOutBatch(replace(batch, teacher=None), None, latents, grad)
        images = replace(batch.images, patches=torch.empty(0))
        return RolledOutBatch(replace(batch, images=images, teacher=None), features, latents, grad)

    def _join(self, batches: Sequence[LatentBatch]) -> LatentBatch:
        """Returns the rows of all `batches` as one batch on the device, without images."""
        states = [part.teacher_states for part in batches if part.teacher_states is not None]
        joined = stack_students(
            [row for batch in batches for row in batch.layouts],
            Images(torch.empty(0), batches[0].images.grids[:0]),
            rows=0,
            settings=self._model.settings,
            masks=batches[0].student.mask_settings,
            teacher=None,
            teacher_states=torch.cat(to_device(states, self._device), 1) if states else None,
        )
        return to_device(joined, self._device)


def encoding_parts(model: LatentModel) -> nn.ModuleDict:
    """Returns the student's vision tower, and all modules that an online teacher runs."""
    parts = teacher_parts(model)
    parts["tower"] = model.tower
    return parts


def teacher_parts(model: LatentModel) -> nn.ModuleDict:
    """Returns an online teacher and, if it has no weights of its own, the student's base model."""
    parts = nn.ModuleDict()
    if model.teacher:
        parts["teacher"] = model.teacher
        if model.teacher.pretrained is None:
            parts["base"] = model.student.pretrained.base_model
    parts.training = model.training
    return parts


def unused_in_rollout(model: LatentModel, probes: bool) -> list[nn.Module]:
    """Returns the student's modules that need not be gathered for the rollout and the probe."""
    modules = [model.tower, model.student.pretrained.get_output_embeddings()]
    return modules if probes else [*modules, model.student.head]


def resident_bytes(model: LatentModel) -> int:
    """Returns the peak size of the weights that are held unsharded at one time."""
    in_rollout = unsharded.unsharded_bytes(model.student, unused_in_rollout(model, probes=True))
    return max(in_rollout, unsharded.unsharded_bytes(encoding_parts(model)))
