"""Writes the model and data of the `digits-*` presets.

The task is to zoom in on one of four handwritten digits and read it. The digits are the UCI "Optical
Recognition of Handwritten Digits" set (E. Alpaydin and C. Kaynak), as scikit-learn ships it.
"""

import random
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from PIL import Image, ImageOps

from monet_ds.presets.sample_rows import Turn, monet_row, monet_texts, write_rows
from monet_ds.presets.tiny_models import Tower, write_qwen3_vl
from monet_ds.recipes.latent.tokens import PLACEHOLDER
from monet_ds.utils.errors import UserError

_CORNERS = ("top left", "top right", "bottom left", "bottom right")
_TRAINING_DIGITS, _VARIANTS = 1500, 8
_TOWER = Tower(width=64, pixel_mean=0.7, pixel_spread=0.3, patch_spread=0.02, position_spread=0.5)

Digit = tuple[Image.Image, int]
Exchange = tuple[Turn, Turn]


def write(folder: Path) -> None:
    """Writes `digits-latent`, in which the question names a corner."""
    rng = random.Random(0)
    training, held_out = ([_by_corner(rng, digit, pool) for digit in pool] for pool in _load_digits())
    _write_project(folder, training, held_out, None)


def write_for_pipeline(folder: Path, names_corner: bool = True) -> None:
    """Writes `digits-pipeline`, in which the model has to find the corner that holds the red digit."""
    (training, held_out), rng = _load_digits(), random.Random(0)
    varied = [(_distorted(image, rng), label) for _ in range(_VARIANTS) for image, label in training]
    # The loss skips observation tags, so tagged rows never teach a model trained from scratch what to predict
    # where a tag stands. A third of the rows therefore have no tags.
    exchanges = [_by_colour(rng, digit, varied, names_corner, rng.random() < 2 / 3) for digit in varied]
    questions = [_by_colour(rng, digit, held_out, names_corner, is_tagged=True) for digit in held_out]
    _write_project(folder, exchanges, questions, _TOWER)


def write_for_bottleneck(folder: Path) -> None:
    """Writes `digits-bottleneck`. Its answers open with the block, since blind text cannot name a corner."""
    write_for_pipeline(folder, names_corner=False)


def write_for_reinforcement(folder: Path) -> None:
    """Writes `digits-rl`. Its `few.jsonl` has the rows of the first ten images, one of each digit."""
    write_for_bottleneck(folder)
    lines = (folder / "data" / "train.jsonl").read_text().splitlines(keepends=True)
    few = (line for number, line in enumerate(lines) if number % _TRAINING_DIGITS < 10)
    (folder / "data" / "few.jsonl").write_text("".join(few))


def _load_digits() -> tuple[list[Digit], list[Digit]]:
    """Returns the training digits and the held-out digits, which never appear in a training picture."""
    try:
        from sklearn.datasets import load_digits
    except ImportError as error:
        raise UserError(
            "This preset reads scikit-learn's digits. Run: pip install 'monet-ds[digits]'"
        ) from error
    dataset = load_digits()
    digits = [
        (Image.fromarray((255 - pixels * 255 / 16).astype(np.uint8)), int(label))
        for pixels, label in zip(dataset.images, dataset.target, strict=True)
    ]
    return digits[:_TRAINING_DIGITS], digits[_TRAINING_DIGITS:]


def _write_project(
    folder: Path, training: Sequence[Exchange], held_out: Sequence[Exchange], tower: Tower | None
) -> None:
    root = folder / "data"
    rows = [monet_row(root, "digits", number, *each) for number, each in enumerate([*training, *held_out])]
    write_rows(root / "train.jsonl", rows[: len(training)])
    write_rows(root / "eval.jsonl", rows[len(training) :])
    write_qwen3_vl(folder / "model", monet_texts(rows), width=128, tower=tower)


def _distorted(image: Image.Image, rng: random.Random) -> Image.Image:
    shift = (rng.randint(-2, 2), rng.randint(-2, 2))
    return image.resize((32, 32)).rotate(
        rng.uniform(-10, 10), Image.Resampling.BILINEAR, translate=shift, fillcolor=255
    )


def _by_corner(rng: random.Random, digit: Digit, pool: Sequence[Digit]) -> Exchange:
    asked, (image, label) = rng.randrange(len(_CORNERS)), digit
    images = [image if corner == asked else rng.choice(pool)[0] for corner in range(len(_CORNERS))]
    question: Turn = [_in_corners(images), f"Which digit is at the {_CORNERS[asked]}?"]
    return question, _answer(_CORNERS[asked], image, label, is_tagged=True)


def _by_colour(
    rng: random.Random, digit: Digit, pool: Sequence[Digit], names_corner: bool, is_tagged: bool
) -> Exchange:
    asked, red = rng.randrange(len(_CORNERS)), ImageOps.colorize(digit[0], "red", "white")
    images = [ImageOps.colorize(image, "cyan", "white") for image, _ in rng.choices(pool, k=len(_CORNERS))]
    images[asked] = red
    answer = _answer(_CORNERS[asked] if names_corner else None, red, digit[1], is_tagged)
    return [_in_corners(images), "Which digit is red?"], answer


def _in_corners(images: Sequence[Image.Image]) -> Image.Image:
    picture = Image.new(images[0].mode, (64, 64))
    for corner, image in enumerate(images):
        picture.paste(image.resize((32, 32)), (32 * (corner % 2), 32 * (corner // 2)))
    return picture


def _answer(corner: str | None, image: Image.Image, label: int, is_tagged: bool) -> Turn:
    reading = f"<observation>{label}</observation>" if is_tagged else label
    zoom_text = f"I enlarge the {corner}. {PLACEHOLDER}" if corner else PLACEHOLDER
    return [zoom_text, image.resize((64, 64)), f"It reads {reading}, so \\boxed{{{label}}}."]
