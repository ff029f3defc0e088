"""Replies to questions with latent reasoning, and measures how much the answers depend on the latents."""

from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any
from zipfile import BadZipFile

import numpy as np
import torch
from PIL import Image

from monet_ds.data.archives import stored_at, under
from monet_ds.data.rows import Fields, Measure
from monet_ds.generation.generator import (
    Completion,
    Generator,
    Listener,
    PromptBatch,
    Regenerate,
    ScoredReplies,
    TypedPrompt,
    listed_answers,
)
from monet_ds.generation.scoring.extraction import marked_answer
from monet_ds.generation.scoring.metrics import share
from monet_ds.generation.scoring.spelling import spelled_alike
from monet_ds.models.multimodal import Images
from monet_ds.recipes.latent.config import LatentRun
from monet_ds.recipes.latent.decoder import Decoder, Reply
from monet_ds.recipes.latent.dialogue import Dialogue, plain_words
from monet_ds.recipes.latent.diversity import measure_diversity
from monet_ds.recipes.latent.layout import Layout
from monet_ds.recipes.latent.reader import LatentReader, files_among
from monet_ds.recipes.latent.swapping import choose_donors
from monet_ds.recipes.latent.tokenizing import TokenizedRow
from monet_ds.utils.hashing import digest

_MAX_BLOCKS_MEASURED = 1024

LoadedPrompt = tuple[Layout, list[Image.Image]]


class LatentGenerator(Generator):
    flags = ("--image", "--latents")
    limits_each_row, tracked_metrics = True, ("trigger_rate",)
    unfinished_note = "were cut at generate.max_tokens."

    def __init__(self, config: LatentRun, reader: LatentReader, folder: Path) -> None:
        """Images are looked for in `folder`, and then in `data.image_root`."""
        super().__init__(config)
        self._row_tokenizer, self._roots = reader.row_tokenizer, (folder, config.data.image_root)
        self._reader, self.fingerprint = reader, digest(reader.fingerprint, self._roots)
        if (stage := config.latent.stage) in (1, 2):
            self.start_notes = [
                f"This is a stage {stage} model. It was trained to be shown auxiliary images, "
                "and gets none here."
            ]

    @property
    def report_entries(self) -> Mapping[str, Any]:  # type: ignore[override]
        latent, masks = self.config.latent, self._reader.masks
        return {
            "latent_size": self.settings.latent_size or latent.size,
            "image_budget": latent.image_budget.model_dump(exclude_none=True),
            **({"bottleneck": masks.bottleneck} if masks.has_bottleneck else {}),
        }

    def row_of(self, prompt: TypedPrompt) -> Fields:
        return {"question": prompt.text, "images": [str(image.absolute()) for image in prompt.images]}

    def prepare_row(self, fields: Fields, is_scored: bool) -> Fields:
        """Removes the latent markup from earlier replies, unless the row lists images for their blocks."""
        messages, images = fields.get("messages"), fields.get("images")
        if not isinstance(messages, list) or not any(_is_reply(message) for message in messages[:-1]):
            return fields
        texts = (message.get("content") for message in messages if isinstance(message, dict))
        tags = sum(text.count("<image>") for text in texts if isinstance(text, str))
        if tags and isinstance(images, list) and len(images) > tags:
            return fields
        earlier = [
            each | {"content": _in_words(each["content"])} if _is_reply(each) else each
            for each in messages[:-1]
        ]
        return fields | {"messages": [*earlier, messages[-1]]}

    def tokenize(self, dialogue: Dialogue) -> TokenizedRow:
        images = [self._find(image) if isinstance(image, str) else image for image in dialogue.images]
        # A prompt has no auxiliary images, so it always gets stage 3's layout.
        return self._row_tokenizer.tokenize(dialogue, images, 3, self.config.latent.image_budget)

    def measure(self, fields: Fields) -> Measure:
        tokenized = self.tokenize(dialogue := self._dialogue(fields))
        return Measure(tokenized.length, files_among(image for image, _ in tokenized.images), dialogue.notes)

    def prompt_text(self, fields: Fields) -> str:
        return plain_words(self._row_tokenizer.dialogues.question(fields).prompt()[-1].text)

    def prompt_as_given(self, fields: Fields) -> str | list[Any]:
        return self._row_tokenizer.dialogues.question(fields).prompt_as_given(fields)

    def reference_answers(self, fields: Fields) -> list[str]:
        conversation = self._row_tokenizer.dialogues.question(fields)
        answers = conversation.expected()
        if answers is not None and conversation.reference is None:
            # The answer in one of Monet's rows is a whole chain of thought, so only what it marks can count.
            words = plain_words(answers)
            answers = words if conversation.form != "monet" or marked_answer(words) else None
        expected_form = "an 'answer' that is text, a number or a list of them"
        return listed_answers(answers, expected_form + ", or else an assistant turn with a \\boxed{} one")

    def load(self, fields: Fields) -> LoadedPrompt:
        tokenized = self.tokenize(self._dialogue(fields))
        return tokenized.lay_out(), tokenized.pictures()

    def collate(self, prompts: Sequence[LoadedPrompt]) -> tuple[list[Layout], Images]:
        return [layout for layout, _ in prompts], self._row_tokenizer.pixels(
            [images for _, images in prompts]
        )

    def complete(
        self, model: Any, batch: PromptBatch, show: Callable[[str], None] | None
    ) -> list[Completion]:
        decoder = Decoder(model.student, self._row_tokenizer, self.config, self._reader.masks)
        (layouts, images), replies = batch.inputs, list(map(Reply, batch.rngs, batch.variants))

        def text_of(reply: Reply) -> str:
            return self._row_tokenizer.text.tokenizer.decode(
                reply.token_ids, clean_up_tokenization_spaces=False
            )

        def completion(reply: Reply) -> Completion:
            width = model.decoder.config.hidden_size
            latents = torch.stack(reply.latents).cpu() if reply.latents else torch.empty(0, width)
            tokens = reply.sampled - reply.is_finished
            return Completion(
                text_of(reply), reply.is_finished, tokens, latents.unflatten(0, (-1, decoder.latent_size))
            )

        def follow(row: int, reply: Reply, listener: Listener) -> None:
            reply.goes_on = lambda: listener.goes_on(row, reply.sampled, lambda: text_of(reply))
            reply.on_end = lambda: listener.finish(row, completion(reply))

        if batch.listener:
            for row, reply in enumerate(replies):
                follow(row, reply, batch.listener)
        decoder.continue_prompts(layouts, images, replies)
        return list(map(completion, replies))

    def scored_text(self, text: str) -> str:
        return plain_words(text)

    def closing_notes(self, completions: Sequence[Completion]) -> list[str]:
        settings, remedy = (
            self.config.latent,
            "To start every reply with a block, set generate.force_latents=true.",
        )
        without = sum(completion.latents is None or not len(completion.latents) for completion in completions)
        if without and self._reader.masks.has_bottleneck:
            return [
                f"{without} of {len(completions)} replies have no latent block, so under the bottleneck they "
                f"saw no image. {remedy}"
            ]
        if without < len(completions):
            return []
        if not settings.has_blocks:
            return [
                f"No reply has latents. Only stages 2 and 3 teach them, and this model's is {settings.stage}."
            ]
        causes = [
            "The model has had too few steps of stage 2 or 3, or is not the trained one (see --checkpoint).",
            "Few of its training answers had an auxiliary image. `monet-ds data check` counts those without.",
            "The prompts differ from its training rows in their system text or wording, or have no image.",
        ]
        if not all(completion.is_finished for completion in completions):
            causes.insert(0, "generate.max_tokens cut the replies before their first block.")
        return ["\n  ".join(["No reply has latents. The likely causes are:", *causes]) + f"\n{remedy}"]

    def extra_metrics(self, replies: ScoredReplies, regenerate: Regenerate | None) -> dict[str, float | None]:
        """Decodes again with zeroed and with swapped latents, and measures how the answers change.

        A reply without latents cannot change, so it is not decoded again.
        """
        completions, rows, groups = replies
        latents = {
            n: each.latents
            for n, each in completions.items()
            if each.latents is not None and len(each.latents)
        }
        metrics: dict[str, float | None] = {"trigger_rate": len(latents) / len(completions)}
        if regenerate is None:
            return metrics
        if self.config.latent.pause_tokens:  # They are the same in every row, so there is nothing to swap.
            latents = {}
        numbers, rng = list(latents), np.random.default_rng(self.config.seed)
        donors = choose_donors([rows[n]["expected"] for n in numbers], [groups[n] for n in numbers], rng)
        variants = {
            "zeroed": {number: torch.zeros_like(row_latents) for number, row_latents in latents.items()},
            "swapped": {numbers[row]: latents[numbers[donor]] for row, donor in donors.items()},
        }
        for name, substitutes in variants.items() if self.settings.swap_test else ():
            for number, rerun in regenerate(f"with latents {name}, batch", substitutes).items():
                rows[number][name] = rerun
            pairs = [(row, row.get(name, row)) for row in rows.values()] if substitutes else []
            metrics[f"accuracy_{name}"] = share([rerun["correct"] for _, rerun in pairs])
            metrics[f"changed_{name}"] = share(
                [not spelled_alike(row["answer"], rerun["answer"]) for row, rerun in pairs]
            )
        if latents and (
            diversity := measure_diversity(torch.cat(list(latents.values()))[:_MAX_BLOCKS_MEASURED])
        ):
            metrics |= diversity._asdict()
        return metrics

    def _dialogue(self, fields: Fields) -> Dialogue:
        dialogues = self._row_tokenizer.dialogues
        return dialogues.for_reply(dialogues.question(fields))

    def _find(self, name: str) -> Path:
        folder, image_root = self._roots
        if _exists(in_folder := folder / name):
            return in_folder
        return in_image_root if _exists(in_image_root := under(image_root, name)) else in_folder


def _is_reply(message: Any) -> bool:
    return isinstance(message, dict) and message.get("role") == "assistant" and "content" in message


def _in_words(content: Any) -> Any:
    """Returns a message's text, or its parts, without the latent markup."""
    if isinstance(content, list):
        return list(map(_in_words, content))
    if isinstance(content, dict) and "text" in content:
        return content | {"text": _in_words(content["text"])}
    return type(content)(plain_words(content)) if isinstance(content, str) else content


def _exists(path: Path) -> bool:
    try:
        return stored_at(path).parent.is_file() or path.exists()
    except (OSError, ValueError, BadZipFile):  # opening the image reports the error later
        return False
