"""From laid-out rows to a micro-batch."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from monet_ds.data.tensors import Targets, stack_padded
from monet_ds.models.qwen_vl import Images
from monet_ds.recipes.latent.layout import Layout
from monet_ds.recipes.latent.masks import Roles

CROSS_ENTROPY, ALIGNMENT = "cross_entropy", "alignment"


@dataclass(frozen=True)
class Sequences:
    """One layout of a micro-batch, padded on the right."""

    token_ids: Tensor
    positions: Tensor
    feature_rows: Tensor


@dataclass(frozen=True)
class TeacherBatch:
    sequences: Sequences
    """Cut after the last auxiliary image, since nothing later is a target."""
    image_tokens: list[int]
    """The flat positions of all auxiliary images, end to end. A list, to stay on the host."""
    image_offsets: list[int]


@dataclass(frozen=True)
class Slots:
    """The latent slots, row after row."""

    rows: Tensor
    columns: Tensor
    shares: Tensor
    """One over the number of slots in the same row."""
    block_starts: list[list[int]]
    end: int
    """The length that covers every slot."""


@dataclass(frozen=True)
class LatentBatch:
    images: Images
    student: Sequences
    roles: Roles
    slots: Slots
    targets: Targets
    teacher: TeacherBatch
    counts: Mapping[str, float]


def stack_layouts(
    students: Sequence[Layout], teachers: Sequence[Layout], images: Images, rows: int, latent_size: int
) -> LatentBatch:
    """`rows` leaves out a layout that only fills an empty micro-batch."""
    student = _sequences(students)
    roles = Roles(
        stack_padded([layout.auxiliary_image for layout in students], 0),
        stack_padded([layout.block for layout in students], 0),
        stack_padded([layout.in_lead_in for layout in students], False),
    )
    # The state at a position predicts the next token. The first has weight 0, so it can wrap.
    weights = stack_padded([layout.weights for layout in students], 0).roll(-1, 1)
    return LatentBatch(
        images=images,
        student=student,
        roles=roles,
        slots=_slots(roles.block, latent_size),
        targets=Targets.where_weighted(student.token_ids.roll(-1, 1), weights),
        teacher=_teacher_batch(teachers),
        counts={CROSS_ENTROPY: float(weights.double().sum()), ALIGNMENT: rows},
    )


def _sequences(layouts: Sequence[Layout], length: int | None = None) -> Sequences:
    is_image = stack_padded([layout.is_image for layout in layouts], False)
    feature_rows = (is_image.flatten().cumsum(0) - 1).view_as(is_image).masked_fill(~is_image, -1)
    return Sequences(
        stack_padded([layout.token_ids for layout in layouts], 0)[:, :length],
        stack_padded([layout.positions for layout in layouts], 0)[:, :length],
        feature_rows[:, :length],
    )


def _slots(block: Tensor, latent_size: int) -> Slots:
    rows, columns = block.nonzero(as_tuple=True)
    return Slots(
        rows=rows,
        columns=columns,
        shares=1 / block.count_nonzero(1)[rows],
        block_starts=[row.nonzero().flatten()[::latent_size].tolist() for row in block],
        end=_covering_length(block),
    )


def _teacher_batch(layouts: Sequence[Layout]) -> TeacherBatch:
    image = stack_padded([layout.auxiliary_image for layout in layouts], 0)
    length = _covering_length(image)
    sizes = torch.cat([row.bincount()[1:] for row in image])
    return TeacherBatch(
        sequences=_sequences(layouts, length),
        image_tokens=image[:, :length].flatten().nonzero().flatten().tolist(),
        image_offsets=[0, *sizes.cumsum(0).tolist()],
    )


def _covering_length(marks: Tensor) -> int:
    """The fewest columns that hold every non-zero mark, and at least one."""
    return max(marks.any(0).nonzero().flatten().tolist(), default=0) + 1
