"""Recognises the form of a row, and parses it into a `Conversation`. docs/formats.md lists the forms."""

import re
from collections.abc import Collection
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from monet_ds.data.conversations.conversation import REJECTED_ANSWER, Conversation, Form, Turn
from monet_ds.data.conversations.images import place_images, split_at_tags, take_images
from monet_ds.data.conversations.keys import (
    ANSWERS,
    DEFAULT_SYSTEM,
    OPTIONS,
    PROMPT_SUFFIX,
    PROMPTS,
    Keys,
    is_empty,
)
from monet_ds.data.conversations.messages import IMAGE_TAG, read_content, read_messages, without_nulls
from monet_ds.data.conversations.options import Options, index_as_letter, listed_in, listing, take_options
from monet_ds.data.notes import CORRECTED, Notes
from monet_ds.data.rows import BrokenRow, DroppedRow, Fields, parse_embedded

_SHAREGPT = ("conversations", "conversation")
_PAIRED_PREFERENCES = ("rejected", "rejected_response", "rejected_messages", "chosen", "chosen_messages")
_GROUNDING_TAG = re.compile("<bbox>|<ref-object>")
_MEDIA_TAG = re.compile(r"<(image(?: \d)?|img|video|audio|bbox|ref-object)>")


class NoDialogue(BrokenRow):
    """Signals that a row lacks the keys of every form."""


@dataclass(frozen=True)
class RowParser:
    prompt_column: str = "prompt"
    answer_column: str = "answer"
    """If this or `prompt_column` has another name, only the columns are read."""
    prefers_columns: bool = True
    """If true, a `prompt` with an `answer` wins over a ShareGPT or Alpaca dialogue in the same row."""
    image_tag: re.Pattern[str] | None = None
    """This marks an image's place in a text. Without it, a row with images is refused."""

    def for_training(self, row: Fields, also_read: Collection[str] = ()) -> Conversation:
        """Parses a row to train on. `also_read` names the keys that the recipe reads itself."""
        keys = self._keys(row, also_read)
        if name := keys.find(*_PAIRED_PREFERENCES):
            raise DroppedRow(f"a preference pair ('{name}')")
        if _is_rejected(keys):
            raise DroppedRow(REJECTED_ANSWER)
        return self._parse(keys, row, is_question=False)

    def for_reply(self, row: Fields, also_read: Collection[str] = ()) -> Conversation:
        """Parses a row that a model is to reply to. It needs no answer."""
        keys = self._keys(row, also_read)
        is_rejected, system = _is_rejected(keys), keys.take_text(DEFAULT_SYSTEM)
        suffix = keys.take_text(PROMPT_SUFFIX)
        conversation = self._parse(keys, row, is_question=True)
        if suffix and (questions := [turn for turn in conversation.turns if turn.role == "user"]):
            questions[-1].parts.append(suffix)
        conversation.is_rejected, conversation.default_system = is_rejected, system
        if system is not None and conversation.turns and conversation.turns[0].role != "system":
            conversation.turns.insert(0, Turn("system", [system]))
        return conversation

    def notes_beside(self, row: Fields, read: Collection[str]) -> Notes:
        """Returns the notes on a row that is no dialogue, of which the recipe reads only the keys `read`."""
        keys = self._keys(row, read)
        keys.finish()
        return keys.notes

    def _keys(self, row: Fields, also_read: Collection[str]) -> Keys:
        keys = Keys(row, set(), self.image_tag is not None)
        for name in also_read:
            keys.unread.pop(name, None)
        return keys

    def _parse(self, keys: Keys, row: Fields, is_question: bool) -> Conversation:
        form = self._form_of(keys, row)
        conversation = Conversation(form, [], keys.notes)
        if form == "columns":
            self._read_columns(conversation, keys, row, is_question)
        else:
            conversation.turns = _read_dialogue(form, keys, is_question)
            _add_options(conversation.turns, keys)
            if is_question:
                is_answered = conversation.turns and conversation.turns[-1].role == "assistant"
                conversation.reference = keys.take(*(["answer"] if is_answered else ANSWERS))
        if keys.unread:
            _read_context(conversation, keys)
        self._read_images(conversation, keys)
        _note_tags(conversation)
        keys.finish()
        return conversation

    def _form_of(self, keys: Keys, row: Fields) -> Form:
        if (self.prompt_column, self.answer_column) != ("prompt", "answer"):
            return "columns"
        # A text recipe's `messages` win over `data`, which is a common name for other things too.
        if _are_messages(row.get("data")) and (self.image_tag or not keys.find("messages")):
            return "monet"
        if keys.find("messages"):
            return "messages"
        dialogue: Form | None = "sharegpt" if keys.find(*_SHAREGPT) else None
        if keys.find("instruction") or (keys.find_any("instruction") and keys.find("input")):
            dialogue = dialogue or "alpaca"
        if dialogue and self.prefers_columns and keys.find("prompt"):
            has_own_answer = dialogue == "sharegpt" or keys.find("output")
            return dialogue if has_own_answer and not keys.find("answer") else "columns"
        if dialogue or keys.find_any(*PROMPTS, "input"):
            return dialogue or "columns"
        # What is left is malformed or empty, and the form's own checks say how.
        fallbacks: dict[str, Form] = {"messages": "messages", "instruction": "alpaca", "data": "monet"}
        return next(
            (form for key, form in fallbacks.items() if isinstance(row.get(key), list | str)), "columns"
        )

    def _read_columns(self, conversation: Conversation, keys: Keys, row: Fields, is_question: bool) -> None:
        """Reads a prompt and an answer. In TRL's rows, either may be a list of messages."""
        prompts = (*PROMPTS, "input") if self.prompt_column == "prompt" else (self.prompt_column,)
        if not (name := keys.find_any(*prompts)):
            raise _lacks(row, "prompt", self.prompt_column)
        prompt = keys.unread.pop(name)
        if name != prompts[0] and row.get(prompts[0]) is not None:  # An empty key once hid its synonym.
            keys.notes.add(CORRECTED)
        if is_json := _are_messages(embedded := _embedded_list(prompt)):
            prompt = embedded
            keys.notes.add(CORRECTED)
        if isinstance(prompt, list) and len(prompt) > 1 and all(isinstance(each, str) for each in prompt):
            raise BrokenRow(f"'{name}' holds several texts. Join them, or write them as messages")
        if _are_messages(prompt):
            turns = read_messages(prompt, keys, name)
            for turn in turns:  # As in TRL, only the completion trains.
                turn.is_trained = False
        else:
            turns = [*_read_history(keys), *read_content("user", prompt, keys, name)]
            if len(turns) > 1:
                keys.notes.add(CORRECTED)
        conversation.turns = turns

        options = _add_options(turns, keys)
        names = (*ANSWERS, "answer_index") if self.answer_column == "answer" else (self.answer_column,)
        name = keys.find_any(*names)
        if not name and not is_question:
            raise _lacks(row, "answer", self.answer_column)
        if not name:
            _take_opening(conversation)
            return
        answer = keys.unread.pop(name)
        if is_json and _are_messages(embedded := _embedded_list(answer)):
            answer = embedded
        if isinstance(answer, list) and all(isinstance(each, dict) and "answer" in each for each in answer):
            answer = [_inner_answer(keys.inner(each, f"'{name}'", name)) for each in answer]
        answer = index_as_letter(answer, options, keys, name == "answer_index") if options else answer
        if _are_messages(answer):
            turns += read_messages(answer, keys, name)
        elif is_question:
            _take_opening(conversation)
            letters = [
                letter for letter, text in options.items() if text == str(answer) and text not in options
            ]
            conversation.reference = [answer, *letters] if letters else answer
        else:
            turns += read_content("assistant", _first_answer(answer, keys), keys, name)

    def _read_images(self, conversation: Conversation, keys: Keys) -> None:
        turns = conversation.turns
        if self.image_tag is None:
            return
        if (question := next((turn for turn in turns if turn.role == "user"), None)) is None:
            raise BrokenRow("its messages hold no question")
        images = take_images(keys)
        if conversation.form != "monet":  # Monet's rows have their own way of placing images.
            for turn in turns:
                split_at_tags(turn, self.image_tag)
        elif images and not any(turn.images for turn in turns):
            keys.notes.add(CORRECTED)
            split_at_tags(question, IMAGE_TAG)
        place_images(turns, images, question)


def _are_messages(value: Any) -> bool:
    first = value[0] if isinstance(value, list) and value else None
    return isinstance(first, dict) and ("role" in first or "from" in first)


def _take_opening(conversation: Conversation) -> None:
    """As in TRL, an assistant's message at the end of a prompt is the start of the reply."""
    if len(conversation.turns) > 1 and (last := conversation.turns[-1]).role == "assistant":
        if last.images or last.calls or last.reasoning:
            raise BrokenRow("its prompt ends with the start of an answer, which may hold only text")
        conversation.opening = conversation.turns.pop().text


def _embedded_list(value: Any) -> Any:
    """Returns the list of objects that a table has stored as text, or None for any other value."""
    return listed_in(value) if isinstance(value, str) and value.startswith("[{") else None


def _inner_answer(keys: Keys) -> Any:
    """Reads one of VQA's answers, which is an object."""
    answer = keys.take("answer")
    keys.finish()
    return answer


def _add_options(turns: list[Turn], keys: Keys) -> Options:
    """Reads the row's options, and lists them under its last question."""
    if not keys.find(*OPTIONS):
        return {}
    question = next((turn for turn in reversed(turns) if turn.role == "user"), None)
    options = take_options(keys) if question else {}
    if question and options and (lines := listing(options, question.text)):
        question.parts.append(lines)
        keys.notes.add(CORRECTED)
    return options


def _note_tags(conversation: Conversation) -> None:
    """Notes the tags at which other trainers put media or boxes, and for which this row has nothing."""
    for turn in conversation.turns:
        for part in turn.parts:
            if isinstance(part, str) and "<" in part:
                conversation.notes.update(
                    f"the tag <{tag}>, which stays text" for tag in _MEDIA_TAG.findall(part)
                )


def _lacks(row: Fields, column: str, name: str) -> BrokenRow:
    held = [key for key, value in row.items() if not is_empty(value)]
    wanted = "dialogue, and no 'prompt'" if name == "prompt" else f"'{name}'"
    key = f"data.columns.{column}" if name == column else f"data.{column}_column"
    return NoDialogue(f"the row has no {wanted}. Set {key} to one of {held!s:.400}")


def _is_rejected(keys: Keys) -> bool:
    """Reads KTO's label, which says whether the row's answer is a good one."""
    is_rejected = False
    for name in ("label", "kto_tag"):
        # A `label` of 0 or 1 is a class, and stays unread, unless the row has KTO's `completion`.
        is_kto = name == "kto_tag" or "completion" in keys.unread
        spellings = ("false", "true", "0", "1") if is_kto else ("false", "true")
        if name in keys.unread and (value := str(keys.unread[name]).lower()) in spellings:
            keys.take(name)
            is_rejected |= value in ("false", "0")
    return is_rejected


def _first_answer(answer: Any, keys: Keys) -> Any:
    """Returns the first of a list of alternative answers, and any other value as it is."""
    if not (isinstance(answer, list) and answer and not isinstance(answer[0], dict)):
        return answer
    if any(other != answer[0] for other in answer):
        keys.notes.add("several answers, of which only the first trains")
    return answer[0]


def _read_dialogue(form: Form, keys: Keys, is_question: bool) -> list[Turn]:
    if form != "alpaca":
        name = keys.find(*_SHAREGPT) if form == "sharegpt" else "data" if form == "monet" else form
        assert name is not None
        return read_messages(keys.unread.pop(name), keys, name, "turn" if form == "monet" else "message")
    question = "\n".join(filter(None, (keys.take_text("instruction"), keys.take_text("input"))))
    # When a reply is scored, `answer` is read as its reference instead.
    answer = keys.take_text("output", *(name for name in ANSWERS if name != "answer" or not is_question))
    return [
        *_read_history(keys),
        Turn("user", [question]),
        *([] if answer is None else [Turn("assistant", [answer])]),
    ]


def _read_history(keys: Keys) -> list[Turn]:
    if (history := keys.take("history")) is None:
        return []
    turns = []
    for number, pair in enumerate(history if isinstance(history, list) else [history], 1):
        if not (isinstance(pair, list) and len(pair) == 2):
            raise BrokenRow(f"item {number} of 'history' must be a prompt and its answer, as two texts")
        question, answer = (keys.text(text, "history") for text in pair)
        turns += [Turn("user", [question]), Turn("assistant", [answer])]
    return turns


def _read_context(conversation: Conversation, keys: Keys) -> None:
    """Reads the keys that may stand beside any form of dialogue."""
    turns = conversation.turns
    has_system = bool(turns) and turns[0].role == "system"
    if (name := keys.find("system", "system_prompt")) and not (has_system and not turns[0].is_empty):
        if has_system or name != "system" or conversation.form not in ("sharegpt", "alpaca"):
            keys.notes.add(CORRECTED)
        turns[: int(has_system)] = read_content("system", keys.take(name), keys, name)
    elif keys.unread.get("system") and not has_system and conversation.form in ("sharegpt", "alpaca"):
        keys.notes.add(CORRECTED)  # A system text of nothing but spaces once became a turn.
    if keys.find("tools"):
        with suppress(BrokenRow):  # A `tools` key that holds anything else stays unread.
            conversation.tools = _tool_definitions(without_nulls(keys.unread["tools"], keys.notes))
            keys.take("tools")
    # How a box is written depends on the model and on the image's final size, so it is not guessed.
    if keys.find("objects") and any(_GROUNDING_TAG.search(turn.text) for turn in turns):
        raise DroppedRow("<bbox> or <ref-object> tags that are still to be filled in from 'objects'")


def _tool_definitions(value: Any) -> list[Any]:
    """Returns the definitions in a value, which is one tool, a list of them, or the JSON text of either."""
    value = parse_embedded(value, "'tools'") if isinstance(value, str) else value
    if isinstance(value, list):
        return [tool for item in value for tool in _tool_definitions(item)]
    if not isinstance(value, dict):
        raise BrokenRow("a tool must be a JSON object")
    # LLaMA-Factory leaves out the wrapper that OpenAI's rows have, and that templates expect.
    return [value if "function" in value else {"type": "function", "function": value}]
