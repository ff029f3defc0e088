"""Collates rows into a micro-batch. Each row comes as a `Layout`: its tokens, and the role of each."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from monet_ds.data.tensors import Targets, stack_padded, to_tensor
from monet_ds.models.multimodal import Images
from monet_ds.models.token_spans import MaskRule, TokenSpans
from monet_ds.recipes.latent.config import LatentSection, MaskSection
from monet_ds.recipes.latent.layout import Layout
from monet_ds.recipes.latent.masks import Roles

CROSS_ENTROPY, ALIGNMENT = "cross_entropy", "alignment"


@dataclass(frozen=True)
class TokenPositions:
    """Lists positions in a padded batch, row after row. It uses NumPy arrays, which stay on the host."""

    rows: np.ndarray
    columns: np.ndarray
    row_count: int

    @classmethod
    def where(cls, marks: Sequence[Tensor] | Tensor) -> "TokenPositions":
        rows, columns = stack_padded(list(marks), False).numpy().nonzero()
        return cls(rows, columns, len(marks))

    def __len__(self) -> int:
        return len(self.rows)

    @property
    def counts(self) -> np.ndarray:
        """Returns the number of positions in each row."""
        return np.bincount(self.rows, minlength=self.row_count)

    @property
    def ends(self) -> np.ndarray:
        """Returns the column after each row's last position, or 0 if the row has none."""
        ends = np.zeros(self.row_count, dtype=np.int64)
        np.maximum.at(ends, self.rows, self.columns + 1)
        return ends

    def starts(self, at_most: np.ndarray) -> np.ndarray:
        """Returns the column of each row's first position, or its entry in `at_most` if that is smaller."""
        starts = at_most.copy()
        np.minimum.at(starts, self.rows, self.columns)
        return starts

    def within(self, spans: TokenSpans) -> np.ndarray:
        """Returns the positions' indices among the packed tokens of `spans`."""
        return spans.find(self.rows, self.columns)

    def select(self, targets: Targets, spans: TokenSpans) -> tuple[Tensor, Targets]:
        """Returns which of these positions' `targets` lie in `spans`, and those among the spans' tokens."""
        covered = np.flatnonzero(spans.covers(self.rows, self.columns))
        index, rows = to_tensor(np.stack([covered, self.within(spans)[covered]]), targets.weights.device)
        return index, Targets(rows, targets.token_ids[index], targets.weights[index])


@dataclass(frozen=True)
class Sequences:
    """Holds a micro-batch's rows in the student's or the teacher's layout, padded on the right."""

    token_ids: Tensor
    positions: Tensor
    scoring: MaskRule | None
    """The losses are computed under this attention mask. None means causal."""
    rollout: MaskRule | None
    """The latents are produced under this attention mask."""
    mask_settings: MaskSection
    lengths: np.ndarray
    is_image: np.ndarray
    slots: TokenPositions
    """The latents are fed at these positions."""
    lead_ins: TokenPositions
    """These tokens run from the start of each image in the answer up to the latents that follow it."""


@dataclass(frozen=True)
class TeacherBatch:
    """Holds the teacher's inputs for a micro-batch."""

    layouts: tuple[Layout, ...]
    sequences: Sequences
    images: Images | None
    """This is None if the teacher sees the same images as the student."""
    read: TokenPositions
    """The teacher's hidden states at these positions become the targets."""
    image_offsets: list[int]
    """For pooling, image i of the answers covers `read[image_offsets[i] : image_offsets[i + 1]]`."""


class HeldOutRow(NamedTuple):
    """Holds what the swap test needs to pair a held-out row with another."""

    number: int
    """This is the row's place in a random order of its set, which is the same on any layout."""
    answer: str


@dataclass(frozen=True)
class LatentBatch:
    """Holds a micro-batch: the student's inputs, the targets of both losses and the teacher's inputs."""

    layouts: tuple[Layout, ...]
    """These stay on the host, so that the rollout can collate the rows of several micro-batches together."""
    images: Images
    student: Sequences
    supervised: TokenPositions
    targets: Targets
    """These are the next tokens at the `supervised` positions. Their indices skip the padding."""
    aligned: TokenPositions
    aligned_weights: Tensor
    teacher: TeacherBatch | None
    """This is set only for an online teacher."""
    teacher_states: Tensor | None
    """These are the alignment's targets, with the shape [layers, aligned positions, D]. They come from a
    cache, or are set once the online teacher has run."""
    counts: Mapping[str, float]
    """These are the micro-batch's shares of the two losses' denominators."""
    held_out: tuple[HeldOutRow, ...] = ()

    def under(self, masks: MaskSection) -> "LatentBatch":
        """Returns this batch under `masks`, which may have changed since it was collated."""
        is_current = masks == self.student.mask_settings
        return self if is_current else replace(self, student=stack_sequences(self.layouts, masks))


def token_weights(layout: Layout, settings: LatentSection) -> Tensor:
    """Returns each token's weight in the cross-entropy."""
    default = 0.0 if settings.only_observations else 1.0
    return layout.is_supervised * torch.where(layout.in_observation, settings.observation_weight, default)


def stack_students(
    layouts: Sequence[Layout],
    images: Images,
    rows: int,
    settings: LatentSection,
    masks: MaskSection,
    teacher: TeacherBatch | None,
    teacher_states: Tensor | None,
) -> LatentBatch:
    """Builds a micro-batch. `rows` counts the real rows, and so is 0 if the batch holds only a dummy row."""
    student = stack_sequences(layouts, masks)
    # Each position predicts the next token. The first token has weight 0, so the roll may wrap around.
    weights = stack_padded([token_weights(layout, settings) for layout in layouts], 0).roll(-1, 1)
    aligned = TokenPositions.where([layout.aligned(settings.alignment) for layout in layouts])
    aligned_weights = torch.ones(len(aligned))
    counts = {CROSS_ENTROPY: float(weights.double().sum()), ALIGNMENT: len(aligned)}
    if settings.average.cross_entropy == "row":
        weights, counts[CROSS_ENTROPY] = weights / weights.sum(1, keepdim=True).clamp(min=1), rows
    if settings.average.alignment == "row":
        aligned_weights /= torch.from_numpy(aligned.counts[aligned.rows])
        counts[ALIGNMENT] = rows
    supervised = TokenPositions.where(weights != 0)
    targets = Targets.where_weighted(student.token_ids.roll(-1, 1), weights)
    targets = replace(targets, rows=torch.from_numpy(supervised.within(TokenSpans.up_to(student.lengths))))
    return LatentBatch(
        tuple(layouts),
        images,
        student,
        supervised,
        targets,
        aligned,
        aligned_weights,
        teacher,
        teacher_states,
        counts,
    )


def stack_teachers(layouts: Sequence[Layout], images: Images | None, settings: LatentSection) -> TeacherBatch:
    is_pooled = settings.alignment == "pooled"
    marks = [each.auxiliary_image > 0 if is_pooled else each.aligned(settings.alignment) for each in layouts]
    image_tokens = torch.cat([layout.auxiliary_image.bincount()[1:] for layout in layouts])
    sequences = stack_sequences(layouts, settings.teacher_masks)
    return TeacherBatch(
        tuple(layouts), sequences, images, TokenPositions.where(marks), [0, *image_tokens.cumsum(0).tolist()]
    )


def stack_sequences(layouts: Sequence[Layout], mask_settings: MaskSection) -> Sequences:
    roles = stack_roles(layouts, mask_settings)
    return Sequences(
        _stacked(layouts, "token_ids"),
        _stacked(layouts, "positions"),
        *roles.rules(),
        mask_settings=mask_settings,
        lengths=np.array(list(map(len, layouts))),
        is_image=_stacked(layouts, "is_image").numpy(),
        slots=TokenPositions.where(roles.block > 0),
        lead_ins=TokenPositions.where(roles.in_lead_in),
    )


def stack_roles(layouts: Sequence[Layout], mask_settings: MaskSection) -> Roles:
    lead_in = _stacked(layouts, "in_lead_in")
    return Roles(
        auxiliary_image=_stacked(layouts, "auxiliary_image"),
        block=_stacked(layouts, "block"),
        in_lead_in=lead_in,
        is_question_image=_stacked(layouts, "is_question_image"),
        is_question_text=_stacked(layouts, "is_question_text"),
        in_observation=_stacked(layouts, "in_observation"),
        mask_settings=mask_settings,
        hides_images=bool(lead_in.any()) and not mask_settings.show_auxiliary_images,
    )


def _stacked(layouts: Sequence[Layout], name: str) -> Tensor:
    return stack_padded([getattr(layout, name) for layout in layouts], 0)
