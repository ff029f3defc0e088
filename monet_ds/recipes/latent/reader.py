"""The latent recipe's rows. This needs the processor and no weights."""

from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
from PIL import Image

from monet_ds.data.images import Size, image_size, load_image
from monet_ds.data.reader import Role, Span, code_digest, digest
from monet_ds.data.rows import DroppedRow, Fields, Measure
from monet_ds.data.text import TextEncoder
from monet_ds.models.checkpoint import Checkpoint
from monet_ds.models.new_tokens import NewTokens
from monet_ds.models.qwen_vl import Images, load_processor
from monet_ds.recipes.latent.batch import LatentBatch, stack_layouts
from monet_ds.recipes.latent.budget import final_sizes, pixels_per_token
from monet_ds.recipes.latent.config import LatentRun
from monet_ds.recipes.latent.dialogue import parse_dialogue
from monet_ds.recipes.latent.layout import Grid, Layout, lay_out
from monet_ds.recipes.latent.tokens import LATENT_TOKENS, TokenIds


class Sample(NamedTuple):
    student: Layout
    teacher: Layout
    pictures: list[Image.Image]


class _Outline(NamedTuple):
    """What follows from the text and the images' headers."""

    compact_ids: list[int]
    grids: list[Grid]
    student: Layout
    paths: list[Path]
    sizes: list[Size]


class LatentReader:
    def __init__(self, config: LatentRun, checkpoint: Checkpoint) -> None:
        self._data, self._settings = config.data, config.latent
        self.processor = load_processor(checkpoint)
        tokenizer, self._image_processor = self.processor.tokenizer, self.processor.image_processor
        self.new_tokens = NewTokens.add(tokenizer, LATENT_TOKENS, config.seed)
        self._factor = pixels_per_token(self._image_processor)
        self._text, self._ids = TextEncoder(tokenizer), TokenIds.of(tokenizer)
        limits = self._image_processor.size
        self.fingerprint = digest(
            code_digest(Path(__file__).parent),
            self._text.fingerprint(),
            [self._factor, limits.shortest_edge, limits.longest_edge],
            config.latent.model_dump(include={"size", "image_budget"}),
            config.data.model_dump(mode="json", include={"max_length", "image_root"}),
        )

    def measure(self, fields: Fields) -> Measure:
        outline = self._outline(fields)
        return Measure(len(outline.student), outline.paths)

    def decode(self, fields: Fields, rng: np.random.Generator) -> Sample:
        outline = self._outline(fields)
        teacher = self._lay_out(outline.compact_ids, outline.grids, latent_size=0)
        return Sample(outline.student, teacher, list(map(load_image, outline.paths, outline.sizes)))

    def collate(self, samples: Sequence[Sample]) -> LatentBatch:
        students, teachers, pictures = zip(*samples or [self._filler()], strict=True)
        # Every rank must call the vision tower. No token reads the dummy image.
        shown = [picture for own in pictures for picture in own] or [Image.new("RGB", (self._factor,) * 2)]
        pixels = self._image_processor(images=shown, do_resize=False, return_tensors="pt")
        images = Images(pixels["pixel_values"], pixels["image_grid_thw"])
        return stack_layouts(students, teachers, images, len(samples), self._settings.size)

    def preview(self, sample: Sample) -> list[Span]:
        layout = sample.student
        weights = layout.weights.tolist()
        roles: list[Role] = [
            "latent" if block else "image" if is_image else "supervised" if weight else "context"
            for block, is_image, weight in zip(
                layout.block.tolist(), layout.is_image.tolist(), weights, strict=True
            )
        ]
        return self._text.spans(layout.token_ids.tolist(), roles, weights)

    def _outline(self, fields: Fields) -> _Outline:
        dialogue = parse_dialogue(fields, self._text.literal)
        paths = [self._data.image_root / name for name in dialogue.images]
        try:
            sizes = final_sizes(
                list(map(image_size, paths)), self._settings.image_budget, self._image_processor
            )
            grids = [(height // self._factor, width // self._factor) for width, height in sizes]
            compact_ids = self._text.encode(self._text.render(dialogue.messages))
            student = self._lay_out(compact_ids, grids, self._settings.size)
            if len(student) > self._data.max_length:
                raise DroppedRow(f"more than data.max_length = {self._data.max_length} tokens")
        except DroppedRow as reason:
            reason.files = paths  # with other images, the row might be kept
            raise
        return _Outline(compact_ids, grids, student, paths, sizes)

    def _lay_out(self, compact_ids: Sequence[int], grids: Sequence[Grid], latent_size: int) -> Layout:
        return lay_out(compact_ids, grids, self._ids, latent_size, self._settings.observation_weight)

    def _filler(self) -> Sample:
        """A row in which nothing is supervised: an answer's header and one tag."""
        layout = self._lay_out([*self._ids.answer_header, self._ids.observation_end], [], latent_size=0)
        return Sample(layout, layout, [])
