"""Replies to prompts with a masked-diffusion model, for `generate` and `eval --answers`."""

import itertools
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from monet_ds.data.columns import renamed
from monet_ds.data.conversations.keys import is_empty
from monet_ds.data.conversations.parser import NoDialogue
from monet_ds.data.notes import Notes
from monet_ds.data.rows import Fields, Measure
from monet_ds.generation.generator import (
    Completion,
    Generator,
    Listener,
    PromptBatch,
    TypedPrompt,
    listed_answers,
)
from monet_ds.recipes.diffusion.reader import Prompt
from monet_ds.utils import activity

if TYPE_CHECKING:
    from monet_ds.recipes.diffusion.recipe import DiffusionRecipe, PartialReply

MASK_SIGN = "░"


class DiffusionGenerator(Generator):
    flags = ("--suffix",)
    shows_partial_replies = True

    def __init__(self, recipe: "DiffusionRecipe") -> None:
        super().__init__(recipe.config)
        self._recipe, self._reader, self._data = recipe, recipe.reader, recipe.config.data
        self.fingerprint = recipe.reader.fingerprint
        self.unfinished_note = f"had no room to end. {recipe.length_advice}"

    def row_of(self, prompt: TypedPrompt) -> Fields:
        suffix = {} if prompt.suffix is None else {"suffix": prompt.suffix}
        return {self._data.prompt_column: prompt.text} | suffix

    def prepare_row(self, fields: Fields, is_scored: bool) -> Fields:
        """Makes `generate` use a row's `prompt`, even if the row also has an instruction or conversation."""
        columns = (self._data.prompt_column, self._data.answer_column)
        if (
            columns != ("prompt", "answer") and columns[0] not in fields
        ):  # The parser then reads only columns.
            return renamed(fields, {columns[0]: "messages"})
        if is_scored or is_empty(fields.get("prompt")) or self._data.prompt_column != "prompt":
            return fields
        return renamed(fields, {"instruction": None, "conversations": None})

    def measure(self, fields: Fields) -> Measure:
        notes: Notes = set()
        return Measure(sum(map(len, self._reader.prompt(fields, notes))), (), notes)

    def prompt_text(self, fields: Fields) -> str:
        try:
            return self._reader.rows.question(fields).prompt()[-1].text
        except NoDialogue:  # The row holds token ids.
            return self._reader.tokenizer.decode(self.load(fields).prefix)

    def prompt_as_given(self, fields: Fields) -> str | list[Any]:
        return self._reader.rows.question(fields).prompt_as_given(fields)

    def reference_answers(self, fields: Fields) -> list[str]:
        column = self._data.answer_column
        try:
            answers = self._reader.rows.question(fields).expected()
        except NoDialogue:
            answers = fields.get(column)
        expected_form = f"an '{column}' that is text, a number or a list of them"
        return listed_answers(answers, expected_form)

    def load(self, fields: Fields) -> Prompt:
        return self._reader.prompt(fields)

    def complete(
        self, model: Any, batch: PromptBatch, show: Callable[[str], None] | None
    ) -> list[Completion]:
        listener, limit = batch.listener, self.settings.max_tokens
        for replies in self._recipe.partial_replies(model, batch.inputs, batch.rngs):
            activity.tick()
            if show:
                show(self._decode_with_masks(replies[0].token_ids))
            if listener and not any([self._goes_on(listener, *each) for each in enumerate(replies)]):  # noqa: C419 (asks all)
                break
        kept = [reply.token_ids[:limit] for reply in replies]
        return [
            Completion(self._decode_with_masks(ids), reply.is_finished and ids == reply.token_ids, len(ids))
            for ids, reply in zip(kept, replies, strict=True)
        ]

    def _goes_on(self, listener: Listener, row: int, reply: "PartialReply") -> bool:
        token_ids = reply.token_ids[: self.settings.max_tokens] if reply.only_unmasks else []
        final = list(itertools.takewhile(self._reader.mask_id.__ne__, token_ids))
        return listener.goes_on(row, len(final), lambda: self._decode_with_masks(final))

    def _decode_with_masks(self, token_ids: list[int]) -> str:
        """Returns the text, with a sign for each token that is still masked."""
        pieces: list[list[int]] = [[]]
        for token in token_ids:
            pieces.append([]) if token == self._reader.mask_id else pieces[-1].append(token)
        decode = self._reader.tokenizer.decode
        return MASK_SIGN.join(decode(piece, clean_up_tokenization_spaces=False) for piece in pieces)
