"""Rows of messages with an `images` list, as turns in Monet's format."""

import re
from typing import Any

from monet_ds.data.chats import Part, Turn, form_of, image_path, read_turns, until_last_answer
from monet_ds.data.rows import BrokenRow, DroppedRow, Fields, field
from monet_ds.recipes.latent.tokens import PLACEHOLDER

_IMAGE_TAG = re.compile(f"<image>|{PLACEHOLDER}")


def is_chat(row: Fields) -> bool:
    return row.get("data") is None and form_of(row) is not None


def as_monet_turns(row: Fields, *, is_answered: bool) -> list[dict[str, Any]]:
    form = form_of(row)
    assert form is not None
    turns = _with_images(list(map(_split_at_tags, read_turns(row, form))), _listed_images(row))
    if any(turn.role == "tool" or (turn.role == "system" and place) for place, turn in enumerate(turns)):
        raise DroppedRow("a tool's turn, or a system turn that is not the first")
    return list(map(_as_monet_turn, until_last_answer(turns, form) if is_answered else turns))


def _listed_images(row: Fields) -> list[str]:
    key = "images" if row.get("images") is not None else "image"
    images = field(row, key, object) if row.get(key) else []
    images = images if isinstance(images, list) else [images]
    return [image_path(image, f"item {number} of '{key}'") for number, image in enumerate(images, 1)]


def _split_at_tags(turn: Turn) -> Turn:
    parts = []
    for part in turn.parts:
        first, *later = [part.value] if part.is_image else _IMAGE_TAG.split(part.value)
        parts += [
            part._replace(value=first),
            *(each for text in later for each in (Part(True, ""), Part(False, text))),
        ]
    return turn._replace(parts=parts)


def _with_images(turns: list[Turn], images: list[str]) -> list[Turn]:
    """In order, at the places that are marked. If none is, they open the first question."""
    marked = sum(part == Part(True, "") for turn in turns for part in turn.parts)
    first = next((turn for turn in turns if turn.role == "user"), None)
    if first is None:
        raise BrokenRow("its messages hold no question")
    if not any(part.is_image for turn in turns for part in turn.parts):
        first.parts[:0] = [Part(True, image) for image in images]
    elif marked and marked != len(images):
        raise DroppedRow("different numbers of images and <image> tags")
    remaining = iter(images)
    return [
        turn._replace(
            parts=[
                Part(True, part.value or next(remaining)) if part.is_image else part for part in turn.parts
            ]
        )
        for turn in turns
    ]


def _as_monet_turn(turn: Turn) -> dict[str, Any]:
    items = []
    for is_image, value in turn.parts:
        image = [{"type": "image", "image": value}] if is_image else []
        items += [{"type": "text", "text": PLACEHOLDER if is_image else value}, *image]
    return {"role": turn.role, "content": items}
