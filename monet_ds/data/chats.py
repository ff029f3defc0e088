"""Dialogues in the forms that people have them: OpenAI's messages, ShareGPT and Alpaca."""

import math
from collections.abc import Sequence
from typing import Any, Literal, NamedTuple

from monet_ds.data.rows import BrokenRow, DroppedRow, Fields, field

Form = Literal["messages", "conversations", "instruction"]
"""By the key that tells it."""

_ROLES = {
    **dict.fromkeys(("system", "developer"), "system"),
    **dict.fromkeys(("user", "human"), "user"),
    **dict.fromkeys(("assistant", "gpt", "chatgpt", "bard", "bing", "model"), "assistant"),
    **dict.fromkeys(("tool", "observation"), "tool"),
}
_TEXT_PARTS, _IMAGE_PARTS = ("text", "input_text", "output_text"), ("image", "image_url", "input_image")
_TOOL_CALL = "a tool call"


class Part(NamedTuple):
    is_image: bool
    value: str
    """An image's is empty if the row lists its images elsewhere."""
    place: int | None = None
    """In that list, if the part says."""


class Turn(NamedTuple):
    role: str
    parts: list[Part]
    is_trained: bool = True

    @property
    def text(self) -> str:
        return "".join(part.value for part in self.parts if not part.is_image)


def given(row: Fields, key: str) -> Any:
    """A table gives null for what a row lacks, and pandas gives NaN."""
    value = row.get(key)
    return None if isinstance(value, float) and math.isnan(value) else value


def form_of(row: Fields) -> Form | None:
    forms: tuple[Form, ...] = ("messages", "conversations", "instruction")
    return next((form for form in forms if given(row, form) is not None), None)


def read_turns(row: Fields, form: Form) -> list[Turn]:
    if form == "instruction":
        turns = _alpaca_turns(row)
    else:
        turns = [_turn(each, f"message {number}") for number, each in enumerate(field(row, form, list), 1)]
    has_own_system = form == "messages" or (turns and turns[0].role == "system")
    return turns if has_own_system or not given(row, "system") else [_said("system", row, "system"), *turns]


def attached(row: Fields, turns: Sequence[Turn], kinds: Sequence[str]) -> str | None:
    """The first of `kinds`, such as "video", of which the row brings files."""
    for kind in kinds:
        if given(row, f"{kind}s") or (given(row, kind) and any(f"<{kind}>" in turn.text for turn in turns)):
            return kind
    return None


def until_last_answer(turns: list[Turn], form: Form) -> list[Turn]:
    """ShareGPT's dialogues were cut anywhere, so they may end on a question."""
    answers = [place for place, turn in enumerate(turns) if place and turn.role == "assistant"]
    if form != "conversations" and answers[-1:] != [len(turns) - 1]:
        raise BrokenRow(
            "the row has an 'instruction' but no 'output'"
            if form == "instruction"
            else "its messages must be a prompt followed by an answer with the role 'assistant'"
        )
    if not (trained := [place for place in answers if turns[place].is_trained]):
        raise DroppedRow("no answer to train on")
    return turns[: trained[-1] + 1]


def until_expected_answer(turns: list[Turn], form: Form) -> list[Turn]:
    """For scoring a reply, which is to the last question. No earlier answer may stand in."""
    if form == "conversations" and turns and turns[-1].role != "assistant":
        raise DroppedRow("no answer to the last question")
    return until_last_answer([turn._replace(is_trained=True) for turn in turns], form)


def _turn(message: Any, place: str) -> Turn:
    is_sharegpt = (
        isinstance(message, dict) and message.get("from") is not None and message.get("role") is None
    )
    speaker, key = ("from", "value") if is_sharegpt else ("role", "content")
    role, content = field(message, speaker, str, place), message.get(key)
    if role == "function_call" or (
        not content and (message.get("tool_calls") or message.get("function_call"))
    ):
        raise DroppedRow(_TOOL_CALL)
    if role not in _ROLES:
        raise BrokenRow(f"{place} has the role {role!r}, not one of system, user, assistant, tool")
    if isinstance(content, list):
        parts = [_part(each, f"part {number} of {place}") for number, each in enumerate(content, 1)]
    else:
        parts = [Part(False, field(message, key, str, place))]
    return Turn(_ROLES[role], parts, message.get("weight") != 0)


def _part(part: Any, place: str) -> Part:
    kind = field(part, "type", str, place)
    if kind in _TEXT_PARTS:
        return Part(False, field(part, "text", str, place))
    if kind not in _IMAGE_PARTS:
        raise BrokenRow(f"{place} has the type {kind!r}, not 'text' or 'image'")
    if named := part.get("image") or part.get("image_url") or part.get("path") or part.get("url"):
        return Part(True, image_path(named, place))
    return Part(True, "", None if part.get("index") is None else field(part, "index", int, place))


def image_path(image: Any, place: str) -> str:
    has_bytes = isinstance(image, dict) and image.get("bytes")
    path = (image.get("path") or image.get("url")) if isinstance(image, dict) else image
    if has_bytes or not isinstance(path, str) or path.startswith(("http://", "https://", "data:")):
        raise BrokenRow(
            f"{place} must name an image's file. Images inside rows, and on the web, are not read",
            reason="an image that is no file",
        )
    return path.removeprefix("file://")


def _alpaca_turns(row: Fields) -> list[Turn]:
    turns = []
    for number, pair in enumerate(field(row, "history", list) if given(row, "history") else (), 1):
        if not (isinstance(pair, list) and len(pair) == 2 and all(isinstance(each, str) for each in pair)):
            raise BrokenRow(f"item {number} of 'history' must be a prompt and its answer, as two texts")
        turns += [
            Turn(role, [Part(False, text)]) for role, text in zip(("user", "assistant"), pair, strict=True)
        ]
    asked = (_said("user", row, key).text for key in ("instruction", "input") if given(row, key) is not None)
    turns.append(Turn("user", [Part(False, "\n".join(filter(None, asked)))]))
    return turns if given(row, "output") is None else [*turns, _said("assistant", row, "output")]


def _said(role: str, row: Fields, key: str) -> Turn:
    return Turn(role, [Part(False, text_in(row, key))])


def text_in(row: Fields, key: str) -> str:
    """A spreadsheet's export turns the answer 42 into a number."""
    return str(row[key]) if type(given(row, key)) in (int, float) else field(row, key, str)
