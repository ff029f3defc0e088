"""Turns a dialogue into its layout and pixels. Training, teachers and decoding all use this code."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

from PIL import Image

from monet_ds.data.images import Box, ImageSource, Size, image_size, load_image
from monet_ds.data.notes import CORRECTED
from monet_ds.data.text import TextEncoder, too_long
from monet_ds.models.backbones.qwen_vl import QwenVLBackbone, pixels_per_token
from monet_ds.models.multimodal import Images
from monet_ds.recipes.latent.budget import final_sizes, were_resized_otherwise
from monet_ds.recipes.latent.config import ImageBudgetSection, LatentRun, Stage
from monet_ds.recipes.latent.dialogue import Dialogue, DialogueWriter
from monet_ds.recipes.latent.layout import Layout, answer_spans, lay_out, layout_length
from monet_ds.recipes.latent.tokens import LATENT_TOKENS, TokenIds


class TokenizedRow(NamedTuple):
    """Holds a row's length and image sizes, which need only its text and the images' headers."""

    length: int
    images: list[tuple[ImageSource, Size]]
    """These are the images that appear in the layout, with their target sizes."""
    lay_out: Callable[[], Layout]

    def pictures(self, blanked: Sequence[Box] = ()) -> list[Image.Image]:
        """Loads the images. The `blanked` boxes lie in the first."""
        return [
            load_image(source, size, blanked=() if number else blanked)
            for number, (source, size) in enumerate(self.images)
        ]


class RowTokenizer:
    def __init__(self, config: LatentRun, backbone: QwenVLBackbone, processor: Any) -> None:
        self._image_processor = images = processor.image_processor
        self._factor, self._latent_size, tokenizer = (
            pixels_per_token(images),
            config.latent.size,
            processor.tokenizer,
        )
        reserved = [*LATENT_TOKENS, *backbone.end_tokens, backbone.image_markup]
        self.text = TextEncoder(tokenizer, config.data.special_tokens, reserved)
        self.ids, self.end_ids = (
            TokenIds.of(tokenizer, backbone.chat_token_ids(tokenizer)),
            backbone.end_ids(tokenizer),
        )
        self.dialogues = DialogueWriter(config.latent, self.text, backbone.image_markup)
        self.image_rules = [self._factor, images.size.shortest_edge, images.size.longest_edge]

    def tokenize(
        self,
        dialogue: Dialogue,
        images: Sequence[ImageSource],
        stage: Stage,
        budget: ImageBudgetSection,
        max_length: int | None = None,
    ) -> TokenizedRow:
        """Tokenises a dialogue. As in Monet, the image budget counts auxiliary images even in stage 3."""
        chat, template, is_auxiliary = dialogue.chat, self.dialogues.template, dialogue.is_auxiliary
        rendered = template.render(chat, open_answer=chat.messages[-1]["role"] != "assistant")
        # Stage 1 leaves out two of the five tokens that an auxiliary image and its block have here.
        if max_length and self.text.is_far_longer(rendered, 2 * max_length):
            raise too_long(max_length)
        compact_ids = self.text.encode_prompt(rendered)
        template.note_omissions(chat, rendered, dialogue.notes)
        answer_spans(
            compact_ids, len(images), self.ids, dialogue.is_trained
        )  # This only checks the template.

        stored_sizes = list(map(image_size, images))
        sizes = final_sizes(stored_sizes, is_auxiliary, budget, self._image_processor)
        if were_resized_otherwise(stored_sizes, is_auxiliary, budget, self._image_processor):
            dialogue.notes.add(CORRECTED)
        grids = [(height // self._factor, width // self._factor) for width, height in sizes]
        shown = [index for index in range(len(images)) if stage != 3 or not is_auxiliary[index]]
        shown_grids, blocks = [grids[index] for index in shown], sum(is_auxiliary)
        length = layout_length(len(compact_ids), shown_grids, blocks, self.ids, stage, self._latent_size)
        if max_length and length > max_length:
            raise too_long(max_length)
        layout = partial(lay_out, compact_ids, grids, self.ids, stage, self._latent_size, dialogue.is_trained)
        return TokenizedRow(length, [(images[index], sizes[index]) for index in shown], layout)

    def filler(self) -> Layout:
        """Returns a row without targets, for an empty micro-batch: an answer's header and one tag."""
        return lay_out([*self.ids.answer_header, self.ids.observation_end], [], self.ids, 1, 0)

    def pixels(self, pictures: Sequence[Sequence[Image.Image]]) -> Images:
        """Returns the vision tower's input for the pictures of all rows."""
        # Every rank must call the vision tower. No token reads the dummy image.
        images = [picture for row in pictures for picture in row] or [Image.new("RGB", (self._factor,) * 2)]
        pixels = self._image_processor(images=images, do_resize=False, return_tensors="pt")
        return Images(pixels["pixel_values"], pixels["image_grid_thw"].numpy())
