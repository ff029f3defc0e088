"""Reads and collates rows for the latent recipe. It needs the processor but no weights."""

import itertools
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from monet_ds.data.archives import stored_at, under
from monet_ds.data.images import Box, ImageSource
from monet_ds.data.notes import IMAGE_ADVICE, Advice
from monet_ds.data.reader import BatchPosition, Role, Span
from monet_ds.data.rows import DroppedRow, Fields, Measure
from monet_ds.generation.scoring.extraction import answer_in
from monet_ds.models.backbones.families import vision_backbone
from monet_ds.models.checkpoint import Checkpoint
from monet_ds.models.new_tokens import NewTokens
from monet_ds.recipes.latent.batch import (
    HeldOutRow,
    LatentBatch,
    stack_students,
    stack_teachers,
    token_weights,
)
from monet_ds.recipes.latent.blanking import BLANKING_ADVICE, boxes_to_blank
from monet_ds.recipes.latent.config import LatentRun
from monet_ds.recipes.latent.dialogue import Dialogue, plain_words
from monet_ds.recipes.latent.layout import Layout
from monet_ds.recipes.latent.tokenizing import RowTokenizer, TokenizedRow
from monet_ds.recipes.latent.tokens import LATENT_TOKENS
from monet_ds.utils.hashing import code_digest, digest

_KEYS_THAT_AFFECT_MEASURE = {
    *("stage", "size", "image_budget", "turns", "merge_crops"),
    *("alignment", "require_observations", "only_observations", "blanking"),
}
_NO_BLOCK = "no auxiliary image, and so no latent block"
_UNSEEN_IMAGE = "a question's image that no latent block follows, and that the bottleneck therefore hides"
_BLIND_TEXT = "text before the first latent block, which the bottleneck keeps from seeing the image"
_NO_ALIGNMENT = "nothing for the alignment loss to score"
_NO_CROSS_ENTROPY = "nothing for the cross-entropy to score"


class Sample(NamedTuple):
    """Holds a decoded row, with either the online teacher's inputs or the cached targets."""

    student: Layout
    pictures: Sequence[Image.Image] = ()
    teacher: Layout | None = None
    teacher_pictures: Sequence[Image.Image] = ()
    cached: Tensor | None = None
    held_out: HeldOutRow | None = None


class LatentReader:
    reads_images = True

    def __init__(self, config: LatentRun, checkpoint: Checkpoint) -> None:
        self._data, self.settings = config.data, config.latent
        self.masks = config.latent.masks
        """These masks are in force now. The recipe replaces them when it lifts the bottleneck."""
        self.backbone = vision_backbone(checkpoint)
        self.processor = self.backbone.load_processor()
        self.new_tokens = NewTokens.add(self.processor.tokenizer, LATENT_TOKENS, config.seed)
        self.row_tokenizer = RowTokenizer(config, self.backbone, self.processor)
        self.read_cached: Callable[[Fields], Tensor | None] | None = None
        """The recipe sets this once it has checked the teacher's cache."""
        self._teacher_runs = bool(self.settings.alignment_weight) and not self.settings.is_cached
        self.fingerprint = digest(
            code_digest(Path(__file__).parent),
            self.backbone.code_fingerprint(),
            self.row_tokenizer.text.fingerprint(),
            self.row_tokenizer.image_rules,
            config.latent.model_dump(include=_KEYS_THAT_AFFECT_MEASURE),
            bool(self.settings.alignment_weight),
            self.masks.has_bottleneck,
            config.data.model_dump(mode="json", include={"max_length", "image_root"}),
        )

    def measure(self, fields: Fields) -> Measure:
        (dialogue, images), settings = self.parse(fields), self.settings
        length = self.tokenize_for_student(dialogue, images).length
        self._boxes(fields, dialogue, images)  # This checks the boxes, and notes any that cannot be used.
        lacks = {
            _UNSEEN_IMAGE: settings.masks.has_bottleneck and dialogue.is_auxiliary[-1:] == [False],
            _BLIND_TEXT: settings.masks.has_bottleneck and _has_blind_text(dialogue),
            _NO_BLOCK: settings.has_blocks and not any(dialogue.is_auxiliary),
            _NO_ALIGNMENT: settings.alignment_weight and not self.has_targets(dialogue),
            _NO_CROSS_ENTROPY: settings.only_observations and not dialogue.has_observed_words,
        }
        return Measure(length, files_among(images), dialogue.notes | {note for note in lacks if lacks[note]})

    def decode(self, fields: Fields, rng: np.random.Generator) -> Sample:
        return self.decode_in_batch(fields, rng, None)

    def decode_in_batch(
        self, fields: Fields, rng: np.random.Generator, batch_position: BatchPosition | None
    ) -> Sample:
        """Decodes a row. A held-out row is never blanked, and records its answer for the swap test."""
        (dialogue, images), held_out = self.parse(fields), None
        student = self.tokenize_for_student(dialogue, images)
        if batch_position and batch_position.is_held_out:
            held_out = HeldOutRow(batch_position.number, answer_in(plain_words(dialogue.turns[-1].text)))
        boxes = [] if held_out else self._boxes(fields, dialogue, images)
        is_blanked = boxes and rng.random() < self.settings.blanking.share
        sample = Sample(student.lay_out(), student.pictures(boxes if is_blanked else ()), held_out=held_out)
        if not self._teacher_runs:
            return sample._replace(cached=self.read_cached(fields) if self.read_cached else None)
        teacher = self.tokenize_for_teacher(dialogue, images)
        teacher_pictures = () if self.settings.teacher_has_same_images else teacher.pictures()
        return sample._replace(teacher=teacher.lay_out(), teacher_pictures=teacher_pictures)

    @property
    def advice(self) -> dict[str, Advice]:
        """Returns what to tell the user if all rows lack the same thing."""
        settings, observation = self.settings, "an <observation> after an auxiliary image"
        by_observations = settings.alignment == "observations"
        needed = observation if by_observations else "an auxiliary image"
        remedy = (
            "latent.alignment=pooled" if by_observations else "latent.merge_crops=true for a tool's crops"
        )
        own = {
            _UNSEEN_IMAGE: Advice(
                "The bottleneck shows a question's image only to the latent blocks after it, but no row has "
                "one. Add auxiliary images to the answers, or set latent.masks.bottleneck=none.",
                stops_training=True,
            ),
            _NO_BLOCK: Advice(
                f"No answer has an auxiliary image, so stage {settings.stage} has no latents to train. For "
                "ordinary SFT, set latent.stage=plain."
            ),
            _NO_ALIGNMENT: Advice(
                f"The alignment loss has nothing to score: latent.alignment is {settings.alignment}, but no "
                f"answer has {needed}. Add some, or set {remedy}, or latent.alignment_weight=0.",
                stops_training=True,
            ),
            _NO_CROSS_ENTROPY: Advice(
                "The cross-entropy has nothing to score: latent.only_observations is on, but no answer has "
                f"{observation}. Add some, or turn it off.",
                stops_training=True,
            ),
        }
        return IMAGE_ADVICE | BLANKING_ADVICE | own

    def collate(self, samples: Sequence[Sample]) -> LatentBatch:
        filled = samples or [Sample(self.row_tokenizer.filler(), teacher=self.row_tokenizer.filler())]
        students, pictures, teachers, teacher_pictures, cached, held_out = zip(*filled, strict=True)
        teacher, settings = None, self.settings
        if self._teacher_runs:
            images = None if settings.teacher_has_same_images else self.row_tokenizer.pixels(teacher_pictures)
            teacher = stack_teachers(teachers, images, settings)
        stored = [targets for targets in cached if targets is not None]
        targets = torch.cat(stored, 1) if stored else None
        pixels = self.row_tokenizer.pixels(pictures)
        batch = stack_students(students, pixels, len(samples), settings, self.masks, teacher, targets)
        return replace(batch, held_out=tuple(filter(None, held_out)))

    def preview(self, sample: Sample) -> list[Span]:
        layout = sample.student
        weights = token_weights(layout, self.settings).tolist()
        roles: list[Role] = [
            "latent" if block else "image" if is_image else "supervised" if weight else "context"
            for block, is_image, weight in zip(
                layout.block.tolist(), layout.is_image.tolist(), weights, strict=True
            )
        ]
        return self.row_tokenizer.text.spans(layout.token_ids.tolist(), roles, weights)

    def parse(self, fields: Fields) -> tuple[Dialogue, list[ImageSource]]:
        dialogue = self.row_tokenizer.dialogues.for_training(fields)
        if self.settings.require_observations and not dialogue.has_observation:
            raise DroppedRow("no observation after an auxiliary image (latent.require_observations)")
        root = self._data.image_root
        return dialogue, [
            under(root, image) if isinstance(image, str) else image for image in dialogue.images
        ]

    def has_targets(self, dialogue: Dialogue) -> bool:
        """Returns whether the row has any position at which the student is aligned with the teacher."""
        by_observations = self.settings.alignment == "observations"
        return dialogue.has_observation if by_observations else any(dialogue.is_auxiliary)

    def tokenize_for_student(self, dialogue: Dialogue, images: list[ImageSource]) -> TokenizedRow:
        settings, max_length = self.settings, self._data.max_length
        try:
            return self.row_tokenizer.tokenize(
                dialogue, images, settings.stage, settings.image_budget, max_length
            )
        except DroppedRow as reason:
            reason.files = [
                image for image in images if isinstance(image, Path)
            ]  # with others, it might be kept
            raise

    def tokenize_for_teacher(self, dialogue: Dialogue, images: list[ImageSource]) -> TokenizedRow:
        settings = self.settings
        return self.row_tokenizer.tokenize(dialogue, images, settings.teacher_stage, settings.teacher_budget)

    def _boxes(self, fields: Fields, dialogue: Dialogue, images: list[ImageSource]) -> list[Box]:
        blanking = self.settings.blanking
        return boxes_to_blank(fields, dialogue, images, blanking.units) if blanking.share else []


def _has_blind_text(dialogue: Dialogue) -> bool:
    """Returns whether a question has an image, and the last answer has words before its first block."""
    parts = dialogue.turns[-1].parts
    opening = list(itertools.takewhile(lambda part: isinstance(part, str), parts))
    has_words = bool(plain_words("".join(map(str, opening))).strip())
    return has_words and len(opening) < len(parts) and not all(dialogue.is_auxiliary)


def files_among(images: Iterable[ImageSource]) -> list[Path]:
    """Returns the paths whose changes the index must notice."""
    return [stored_at(image) for image in images if isinstance(image, Path)]
