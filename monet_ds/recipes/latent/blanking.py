"""Reads the boxes that say which part of the question's image a row's auxiliary images show.

Blanking that part in training leaves the auxiliary image as the only source (arXiv:2605.18445).
"""

import math
from collections.abc import Sequence
from typing import Any

from monet_ds.data.images import Box, ImageSource, Size, image_size
from monet_ds.data.notes import Advice
from monet_ds.data.rows import BrokenRow, Fields, parse_embedded
from monet_ds.recipes.latent.config import BoxUnits
from monet_ds.recipes.latent.dialogue import Dialogue, box_key

_NOT_BLANKED = "nothing to blank, which needs a 'bbox', one question's image and an auxiliary image"
BLANKING_ADVICE = {
    _NOT_BLANKED: Advice(
        "latent.blanking is on, but no row has a 'bbox' with one question's image and an auxiliary image. "
        "If a column holds the boxes, name it as data.columns.bbox.",
        stops_training=True,
    )
}
_SLACK = 0.02
"""A box may reach past its image by this share of the image's side, as rounded annotations do."""


def boxes_to_blank(
    fields: Fields, dialogue: Dialogue, images: Sequence[ImageSource], units: BoxUnits
) -> list[Box]:
    """Returns the boxes in the row's first image. If there are none to blank, the dialogue gets a note."""
    name, is_auxiliary = box_key(fields), dialogue.is_auxiliary
    if not name or len(images) < 2 or is_auxiliary != [False] + [True] * (len(images) - 1):
        dialogue.notes.add(_NOT_BLANKED)
        return []
    value, size = fields[name], image_size(images[0])
    value = parse_embedded(value, f"'{name}'") if isinstance(value, str) else value
    boxes = value if isinstance(value, list) and value and isinstance(value[0], list) else [value]
    return [_in_pixels(box, size, units, name) for box in boxes]


def _in_pixels(box: Any, size: Size, units: BoxUnits, name: str) -> Box:
    def broken(problem: str) -> BrokenRow:
        return BrokenRow(f"the box {box!r:.80} in '{name}' {problem}", reason="an unusable box")

    are_numbers = isinstance(box, list) and all(
        isinstance(each, int | float) and not isinstance(each, bool) and abs(each) < 1e9 for each in box
    )
    if not are_numbers or len(box) != 4:
        raise broken("must be four numbers: left, top, right and bottom")
    if box[0] >= box[2] or box[1] >= box[3]:
        raise broken("must give left, top, right and bottom, and not a width and a height")
    sides = size * 2
    scales = {"pixels": sides, "fractions": (1,) * 4, "thousandths": (1000,) * 4}[units]
    if units != "fractions" and max(box) <= 1:
        raise broken("seems to be in fractions of the image. Set latent.blanking.units=fractions")
    if not all(-_SLACK <= edge / scale <= 1 + _SLACK for edge, scale in zip(box, scales, strict=True)):
        raise broken(
            f"lies outside its image of {size[0]}x{size[1]} pixels, if it is in {units}. Check "
            "latent.blanking.units"
        )
    # Rounding removes floating-point noise, which would move an edge outwards by a whole pixel.
    left, top, right, bottom = (
        round(edge * side / scale, 6) for edge, side, scale in zip(box, sides, scales, strict=True)
    )
    return math.floor(left), math.floor(top), math.ceil(right), math.ceil(bottom)
