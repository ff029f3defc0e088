"""Tokenises a row of text, which is either a document or a dialogue."""

from collections.abc import Collection, Iterator
from typing import Any, NamedTuple

import numpy as np

from monet_ds.data.conversations.conversation import Conversation, Turn
from monet_ds.data.conversations.keys import Keys
from monet_ds.data.conversations.parser import NoDialogue, RowParser
from monet_ds.data.conversations.template import Chat, ChatTemplate
from monet_ds.data.notes import Notes
from monet_ds.data.packed import PackedRows
from monet_ds.data.rows import BrokenRow, DroppedRow, Fields
from monet_ds.data.text import TextEncoder, too_long
from monet_ds.recipes.diffusion.config import DiffusionRun
from monet_ds.utils.errors import UserError

MAX_DOCUMENT_CHARACTERS = 2**24
"""Each draw of a document tokenises all of it."""


class Example(NamedTuple):
    """Holds a clean token sequence, and says which part of it may be noised."""

    token_ids: list[int]
    prompt_length: int
    """This many tokens at the start are never noised."""
    suffix_length: int = 0
    """This many tokens at the end are never noised."""

    @property
    def noised(self) -> slice:
        return slice(self.prompt_length, len(self.token_ids) - self.suffix_length)


class Answers(NamedTuple):
    """Holds a dialogue, and the indices of the messages that training may draw as its answer."""

    chat: Chat
    indices: list[int]
    notes: Notes


class TextRows:
    """Reads dialogues and documents from rows of any form, and tokenises them."""

    def __init__(self, config: DiffusionRun, tokenizer: Any, eos_id: int, mask_id: int) -> None:
        self._data, self._settings, self._section = config.data, config.method, config.method_name
        self._mask_id, reserved = mask_id, tokenizer.convert_ids_to_tokens([mask_id, eos_id])
        self.text = TextEncoder(tokenizer, self._data.special_tokens, reserved)
        self.parser = RowParser(self._data.prompt_column, self._data.answer_column)
        self._template = ChatTemplate(self.text)
        # LLaDA's tokenizer and Qwen's add nothing; Llama's starts every text with BOS.
        sample_ids = tokenizer.encode("a")
        if self._settings.add_bos and tokenizer.bos_token_id is None:
            raise UserError(f"{self._section}.add_bos is on, but the model's tokenizer has no BOS token.")
        has_bos = self._settings.add_bos or sample_ids[:1] == [tokenizer.bos_token_id]
        self.bos: list[int] = [tokenizer.bos_token_id] * has_bos
        self.packed = PackedRows(tokenizer, [*self.bos, eos_id])
        self.has_template = self._settings.has_prompts and self._settings.chat_template

    def document_text(self, row: Fields, notes: Notes | None = None, also_read: Collection[str] = ()) -> str:
        """Returns the row's plain text, escaped. What else the row holds is added to `notes`."""
        keys, name = Keys(row, set() if notes is None else notes, reads_images=False), self._data.text_column
        if (text := keys.take_text(name)) is None:
            raise BrokenRow(f"the row has no '{name}'. Set data.text_column to one of {list(row)!s:.400}")
        keys.notes |= self.parser.notes_beside(keys.unread, also_read)
        if not text.strip():
            raise DroppedRow("no text")
        if len(text) > MAX_DOCUMENT_CHARACTERS:
            raise DroppedRow(f"a text of more than {MAX_DOCUMENT_CHARACTERS:,} characters")
        return self.text.literal(text, notes)

    def stored_token_ids(self, row: Fields) -> list[int]:
        """Returns the `input_ids` of a row that is already tokenised."""
        token_ids = self.packed.unpack(row)
        if self._mask_id in token_ids:
            raise BrokenRow(f"its input_ids hold the mask token, {self._mask_id}")
        return token_ids

    def answers(self, row: Fields, also_read: Collection[str] = ()) -> Answers:
        """Returns a training row's dialogue, up to the last answer that trains."""
        try:
            conversation = self.parser.for_training(row, also_read)
        except NoDialogue:
            for key in ("input_ids", self._data.text_column):
                if row.get(key):
                    raise BrokenRow(
                        f"the row has no '{self._data.prompt_column}'. To train on its {key}, change "
                        f"{self._section}.objective"
                    ) from None
            raise
        indices = conversation.answers()
        if self._settings.turns == "last" and len(indices) > 1:
            conversation.notes.add(
                f"earlier answers, which are only context while {self._section}.turns is last"
            )
            del indices[:-1]
        return Answers(
            self._chat(conversation, conversation.turns[: indices[-1] + 1]), indices, conversation.notes
        )

    def every_example(self, answers: Answers) -> Iterator[Example]:
        """Yields each answer with its prompt. The longest comes first, so a long row is soon dropped."""
        return (self.example(answers, index) for index in reversed(answers.indices))

    def draw_examples(self, answers: Answers, rng: np.random.Generator) -> list[Example]:
        """Returns the sequences that one draw of the row trains on."""
        indices = answers.indices
        if self._settings.turns == "random" and len(indices) > 1:
            indices = [indices[int(rng.integers(len(indices)))]]
        return [self.example(answers, index) for index in indices]

    def scored_examples(self, answers: Answers) -> list[Example]:
        """Returns the sequences whose likelihood is the row's: every answer's, or only the last one's."""
        indices = answers.indices if self._settings.turns == "all" else answers.indices[-1:]
        return [self.example(answers, index) for index in indices]

    def example(self, answers: Answers, index: int) -> Example:
        """Tokenises one answer after its prompt. With a chat template, it includes its end-of-turn token."""
        chat, max_length = answers.chat.until(index + 1), self._data.max_length
        if self.has_template:
            prompt, answer = self._template.render_exchange(chat)
        else:
            prompt, answer = (message["content"] for message in chat.messages)
        if self.text.is_far_longer(prompt, max_length) or self.text.is_far_longer(answer, max_length):
            raise too_long(max_length)
        self._template.note_omissions(chat, prompt + answer, answers.notes)
        prompt_ids = self.text.encode(prompt) if self.has_template else self.bos + self.text.encode(prompt)
        return Example(prompt_ids + self.text.encode(answer), len(prompt_ids))

    def question(self, row: Fields) -> Conversation:
        """Parses a row that the model is to reply to. A model without prompts may continue a plain text."""
        parser = self.parser
        if (
            not self._settings.has_prompts
            and row.get(parser.prompt_column) is None
            and self._data.text_column in row
        ):
            parser = RowParser(self._data.text_column, parser.answer_column)
        return parser.for_reply(row, also_read=["suffix"])

    def prompt_tokens(self, conversation: Conversation) -> list[int]:
        """Returns the tokens of a prompt, ready for the model to continue."""
        chat = self._chat(conversation, conversation.prompt())
        if not self.has_template:
            return self.bos + self.text.encode_prompt(chat.messages[0]["content"] + chat.opening)
        return self._template.prompt_ids(chat, conversation.notes)

    def _chat(self, conversation: Conversation, turns: list[Turn]) -> Chat:
        if self.has_template:
            return self._template.chat(conversation, turns)
        is_one_exchange = [turn.role for turn in turns] in (["user"], ["user", "assistant"])
        if not is_one_exchange or turns[-1].calls:
            cause = "chat_template is false" if self._settings.has_prompts else "objective uses none"
            raise BrokenRow(f"a row of messages needs a template, but {self._section}.{cause}")
        if turns[-1].reasoning or conversation.tools:
            conversation.notes.add("reasoning or tools, which have no place without a chat template")
        return Chat(
            [
                {"role": turn.role, "content": self.text.literal(turn.text, conversation.notes)}
                for turn in turns
            ],
            opening=self.text.literal(conversation.opening, conversation.notes),
        )
