"""Checks and normalises a conversation as Monet does, and writes it as chat messages with image markup."""

import re
from collections.abc import Sequence
from dataclasses import dataclass

from monet_ds.data.conversations.conversation import Conversation, ImagePart, Part, Turn
from monet_ds.data.conversations.keys import is_empty
from monet_ds.data.conversations.parser import RowParser
from monet_ds.data.conversations.template import Chat, ChatTemplate
from monet_ds.data.notes import NO_IMAGE, Notes, unread_key
from monet_ds.data.rows import BrokenRow, DroppedRow, Fields
from monet_ds.data.text import TextEncoder
from monet_ds.recipes.latent import tokens
from monet_ds.recipes.latent.config import LatentSection
from monet_ds.recipes.latent.crops import has_crops, merge_crops
from monet_ds.recipes.latent.tokens import PLACEHOLDER

SYSTEM_TEXT = "You are a helpful assistant."
NAMING_KEYS = ("dataset_name", "sample_id")
"""The teacher cache knows a row by these keys of its `metadata`."""

BOX_KEYS = ("bbox", "bboxes", "bboxs", "box", "boxes")
"""The first of these that is not empty holds the boxes for `latent.blanking`."""

_PARSER = RowParser(prefers_columns=False, image_tag=re.compile(f"<image>|{PLACEHOLDER}"))
_BOXED_REQUEST = "\nPut your final answer within \\boxed{}."
_SUBSETS_WITH_BOXED_REQUEST = ("Zebra_CoT_visual_search", "Zebra_CoT_count")
_OBSERVATION_TAG = re.compile(f"({tokens.OBSERVATION_START}|{tokens.OBSERVATION_END})")
_OBSERVED_WORDS = re.compile(f"{tokens.OBSERVATION_START}(?!{tokens.OBSERVATION_END})")


@dataclass(frozen=True)
class Dialogue:
    """Holds a row as chat messages, with its images."""

    chat: Chat
    """Each image is a single pad token here, and each latent block is still empty."""
    turns: list[Turn]
    """The messages were written from these turns."""
    is_monet: bool
    """This is true if the row is in Monet's own form."""
    images: list[str | bytes]
    is_auxiliary: list[bool]
    """This is true for each image that lies in an answer which trains."""
    is_trained: list[bool]
    """This says which answers train, from the first that does to the last."""
    notes: Notes
    has_observation: bool = False
    has_observed_words: bool = False


class DialogueWriter:
    """Turns rows into dialogues, for training and for generation."""

    def __init__(self, settings: LatentSection, text: TextEncoder, image_markup: str) -> None:
        """`image_markup` is the text that stands for one image in the backbone's chat format."""
        self._settings, self._text, self._image_markup = settings, text, image_markup
        self.template = ChatTemplate(text)

    def for_training(self, row: Fields) -> Dialogue:
        metadata = row["metadata"] if isinstance(row.get("metadata"), dict) else {}
        also_read = ["metadata"] if metadata else []
        if self._settings.blanking.share and (name := box_key(row)):
            also_read.append(name)
        conversation = self._normalised(_PARSER.for_training(row, also_read), needs_answer=True)
        for key, value in metadata.items():
            if key not in NAMING_KEYS and not is_empty(value):
                conversation.notes.add(unread_key(f"metadata.{key}"))
        answers = conversation.answers()
        if self._settings.turns == "last" and len(answers) > 1:
            conversation.notes.add("earlier answers, which are only context while latent.turns is last")
            del answers[:-1]
        return self._write(conversation, conversation.turns[: answers[-1] + 1], {*answers})

    def question(self, row: Fields) -> Conversation:
        """Parses a row that the model is to reply to."""
        return self._normalised(_PARSER.for_reply(row), needs_answer=False)

    def for_reply(self, conversation: Conversation) -> Dialogue:
        return self._write(conversation, conversation.prompt(), set())

    def _normalised(self, conversation: Conversation, needs_answer: bool) -> Conversation:
        turns = conversation.turns
        if conversation.form == "monet":
            roles = [turn.role for turn in turns]
            if roles[roles[0] == "system" :] not in (
                ["user", "assistant"],
                None if needs_answer else ["user"],
            ):
                raise BrokenRow(
                    f"its turns must be system (optional), user and assistant, got {roles!s:.200}"
                )
            if roles[0] == "system" and (turns[0].images or turns[0].text.strip() not in ("", SYSTEM_TEXT)):
                conversation.notes.add("a system turn that is replaced, as in Monet")
        elif self._settings.merge_crops:
            merge_crops(conversation)
        elif has_crops(turns):
            if any(turn.calls or turn.role == "tool" for turn in turns) and not self.template.shows_calls:
                raise DroppedRow("a crop from a tool call, which needs latent.merge_crops=true")
            conversation.notes.add("a crop as a turn, which gets no latents without latent.merge_crops")
        return conversation

    def _write(self, conversation: Conversation, turns: list[Turn], answers: set[int]) -> Dialogue:
        """Writes the turns as messages. Those with an index in `answers` train, and the rest are context."""
        is_monet, is_plain = conversation.form == "monet", self._settings.stage == "plain"
        notes = conversation.notes
        self._check_order(turns, answers)
        contents, images, is_auxiliary, answer_texts = [], list[str | bytes](), list[bool](), []
        for index, turn in enumerate(turns):
            parts = turn.parts if is_monet else with_placeholders(turn.parts)
            own_images = [image.source for image in turn.images]
            if is_monet and turn.role == "system":
                content, own_images = (
                    self._text.literal(conversation.default_system or SYSTEM_TEXT, notes),
                    [],
                )
            elif index not in answers:
                content = self._write_context(parts, notes, keeps_request=not is_monet)
            else:
                pieces = _answer_pieces(parts, notes)
                if not (turn.calls or PLACEHOLDER.join(pieces).strip()):
                    raise DroppedRow("an empty answer")
                answer_texts.append(PLACEHOLDER.join(pieces))
                content = self._write_answer(pieces, notes)
                if is_plain and own_images:
                    notes.add("auxiliary images, which stage plain leaves out")
                    own_images = []
            contents.append(content)
            images += own_images
            is_auxiliary += [index in answers] * len(own_images)
        if not any(turn.images for turn in turns):
            notes.add(NO_IMAGE)

        chat = self.template.chat(conversation, turns, contents)
        if turns[0].role != "system":
            chat.messages.insert(0, {"role": "system", "content": SYSTEM_TEXT})
        later_turns = range(min(answers, default=len(turns)), len(turns))
        is_trained = [index in answers for index in later_turns if turns[index].role == "assistant"]
        text = "".join(answer_texts)
        has_observation, has_words = tokens.OBSERVATION_START in text, bool(_OBSERVED_WORDS.search(text))
        return Dialogue(
            chat,
            turns,
            is_monet,
            images,
            is_auxiliary,
            is_trained or [True],
            notes,
            has_observation,
            has_words,
        )

    def _check_order(self, turns: Sequence[Turn], answers: set[int]) -> None:
        if any(turn.role == "system" for turn in turns[1:]):
            raise DroppedRow("a system turn that is not the first")
        if any(turn.role == "tool" for turn in turns) and not self.template.shows_calls:
            raise DroppedRow("a tool's turn, for which the chat template has no place")
        if any(turns[index - 1].role not in ("user", "tool") for index in answers or [len(turns)]):
            raise DroppedRow("an answer that follows no question")

    def _write_context(self, parts: Sequence[Part], notes: Notes, keeps_request: bool) -> str:
        """Writes a turn that does not train. Monet removes the request for a box, except in two subsets."""
        images = [part.source for part in parts if isinstance(part, ImagePart)]
        first_path = images[0] if images and isinstance(images[0], str) else ""
        keeps_request |= any(subset in first_path for subset in _SUBSETS_WITH_BOXED_REQUEST)
        # If the text has placeholders, the images go there. Otherwise they stay where the turn lists them.
        has_placeholders = any(PLACEHOLDER in part for part in parts if isinstance(part, str))
        text = "".join(
            part if isinstance(part, str) else "" if has_placeholders else PLACEHOLDER for part in parts
        )
        pieces = (text if keeps_request else text.replace(_BOXED_REQUEST, "")).split(PLACEHOLDER)
        if len(pieces) - 1 != len(images):
            raise DroppedRow("different numbers of images and placeholders in the question")
        return self._image_markup.join(self._text.literal(piece, notes) for piece in pieces)

    def _write_answer(self, pieces: Sequence[str], notes: Notes) -> str:
        """Writes an answer that trains. Stage `plain` keeps only its words."""
        if self._settings.stage == "plain":
            return self._text.literal(_OBSERVATION_TAG.sub("", "".join(pieces)), notes)

        def keep_tags(piece: str) -> str:
            texts = enumerate(_OBSERVATION_TAG.split(piece))  # The odd-numbered texts are the tags.
            return "".join(text if number % 2 else self._text.literal(text, notes) for number, text in texts)

        return (self._image_markup + PLACEHOLDER).join(map(keep_tags, pieces))


def box_key(row: Fields) -> str | None:
    return next((name for name in BOX_KEYS if not is_empty(row.get(name))), None)


def with_placeholders(parts: Sequence[Part]) -> list[Part]:
    """Puts a placeholder before each image, as Monet's own rows have it."""
    marked: list[Part] = []
    for part in parts:
        marked += [part] if isinstance(part, str) else [PLACEHOLDER, part]
    return marked


def plain_words(text: str) -> str:
    """Returns a turn's text without placeholders and observation tags."""
    return _OBSERVATION_TAG.sub("", text).replace(PLACEHOLDER, "")


def _answer_pieces(parts: Sequence[Part], notes: Notes) -> list[str]:
    """Checks an answer's tags and images, and returns the pieces of text around its placeholders."""
    texts, images = [], 0
    for previous, part in zip([None, *parts], parts, strict=False):
        if not isinstance(part, str):
            if isinstance(previous, str) and PLACEHOLDER not in previous:
                raise DroppedRow("an auxiliary image after a text without a placeholder")
            images += 1
        elif not images and _OBSERVATION_TAG.search(part):
            notes.add("observation tags before any auxiliary image, which are removed, as in Monet")
            texts.append(_OBSERVATION_TAG.sub("", part))
        else:
            texts.append(part)

    text = "".join(texts)
    pieces = text.split(PLACEHOLDER)
    if len(pieces) - 1 != images:
        raise DroppedRow("different numbers of auxiliary images and placeholders")
    if any(
        token in piece for piece in pieces for token in (tokens.SLOT, tokens.BLOCK_START, tokens.BLOCK_END)
    ):
        raise DroppedRow("a latent tag outside a placeholder")
    tags = _OBSERVATION_TAG.findall(text)
    if tags != [tokens.OBSERVATION_START, tokens.OBSERVATION_END] * (len(tags) // 2):
        raise DroppedRow("unpaired observation tags")
    return pieces
