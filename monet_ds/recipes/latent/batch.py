"""From laid-out rows to a micro-batch."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from monet_ds.data.tensors import Targets, stack_padded
from monet_ds.models.qwen_vl import Images
from monet_ds.recipes.latent.config import LatentSection, MaskSection
from monet_ds.recipes.latent.layout import Layout
from monet_ds.recipes.latent.masks import Roles

CROSS_ENTROPY, ALIGNMENT = "cross_entropy", "alignment"


@dataclass(frozen=True)
class Slots:
    """The latent slots, row after row."""

    rows: Tensor
    columns: Tensor
    block_starts: list[list[int]]
    end: int
    """The length that covers every slot."""

    @property
    def most_blocks(self) -> int:
        return max(map(len, self.block_starts))


@dataclass(frozen=True)
class Sequences:
    """One layout of a micro-batch, padded on the right."""

    token_ids: Tensor
    positions: Tensor
    feature_rows: Tensor
    roles: Roles
    slots: Slots


@dataclass(frozen=True)
class Marks:
    """Some positions, row after row. They are arrays so as to stay on the host."""

    rows: np.ndarray
    columns: np.ndarray

    @classmethod
    def where(cls, marks: Sequence[Tensor]) -> "Marks":
        return cls(*stack_padded(marks, False).numpy().nonzero())

    @property
    def end(self) -> int:
        """The length that covers them, and at least one."""
        return int(self.columns.max(initial=0)) + 1

    def flat(self, length: int) -> Tensor:
        return torch.from_numpy(self.rows * length + self.columns)


@dataclass(frozen=True)
class TeacherBatch:
    sequences: Sequences
    images: Images | None
    """None where they are the student's."""
    read: Marks
    """The states that become targets."""
    image_offsets: list[int]
    """For pooling: where in `read` each auxiliary image starts, and where the last ends."""


@dataclass(frozen=True)
class LatentBatch:
    images: Images
    student: Sequences
    targets: Targets
    aligned: Marks
    aligned_weights: Tensor
    teacher: TeacherBatch | None
    """For a teacher that runs now."""
    cached: Tensor | None
    """Or else its targets, [layers, aligned positions, D]."""
    counts: Mapping[str, float]


def token_weights(layout: Layout, settings: LatentSection) -> Tensor:
    outside = 0.0 if settings.only_observations else 1.0
    return layout.is_supervised * torch.where(layout.in_observation, settings.observation_weight, outside)


def stack_students(
    layouts: Sequence[Layout],
    images: Images,
    rows: int,
    settings: LatentSection,
    teacher: TeacherBatch | None,
    cached: Tensor | None,
) -> LatentBatch:
    """`rows` leaves out a layout that only fills an empty micro-batch."""
    student = stack_sequences(layouts, settings.size, settings.masks)
    # The state at a position predicts the next token. The first has weight 0, so it can wrap.
    weights = stack_padded([token_weights(layout, settings) for layout in layouts], 0).roll(-1, 1)
    aligned = Marks.where([layout.aligned(settings.alignment) for layout in layouts])
    aligned_weights = torch.ones(len(aligned.rows))
    counts = {CROSS_ENTROPY: float(weights.double().sum()), ALIGNMENT: len(aligned.rows)}
    if settings.average.cross_entropy == "row":
        weights, counts[CROSS_ENTROPY] = weights / weights.sum(1, keepdim=True).clamp(min=1), rows
    if settings.average.alignment == "row":
        aligned_weights /= torch.from_numpy(np.bincount(aligned.rows)[aligned.rows])
        counts[ALIGNMENT] = rows
    targets = Targets.where_weighted(student.token_ids.roll(-1, 1), weights)
    return LatentBatch(images, student, targets, aligned, aligned_weights, teacher, cached, counts)


def stack_teachers(layouts: Sequence[Layout], images: Images | None, settings: LatentSection) -> TeacherBatch:
    is_pooled = settings.alignment == "pooled"
    marks = [each.auxiliary_image > 0 if is_pooled else each.aligned(settings.alignment) for each in layouts]
    sizes = torch.cat([layout.auxiliary_image.bincount()[1:] for layout in layouts])
    sequences = stack_sequences(layouts, settings.size, settings.teacher_masks)
    return TeacherBatch(sequences, images, Marks.where(marks), [0, *sizes.cumsum(0).tolist()])


def stack_sequences(layouts: Sequence[Layout], latent_size: int, switches: MaskSection) -> Sequences:
    def stacked(name: str) -> Tensor:
        return stack_padded([getattr(layout, name) for layout in layouts], 0)

    is_image, block, lead_in = stacked("is_image"), stacked("block"), stacked("in_lead_in")
    roles = Roles(
        auxiliary_image=stacked("auxiliary_image"),
        block=block,
        in_lead_in=lead_in,
        is_question_image=stacked("is_question_image"),
        is_question_text=stacked("is_question_text"),
        in_observation=stacked("in_observation"),
        switches=switches,
        hides_images=bool(lead_in.any()) and not switches.show_auxiliary_images,
    )
    rows, columns = block.nonzero(as_tuple=True)
    starts = [row.nonzero().flatten()[::latent_size].tolist() for row in block]
    slots = Slots(rows, columns, starts, end=max(columns.tolist(), default=0) + 1)
    feature_rows = (is_image.flatten().cumsum(0) - 1).view_as(is_image).masked_fill(~is_image, -1)
    return Sequences(stacked("token_ids"), stacked("positions"), feature_rows, roles, slots)
