"""`digits-latent` and `digits-pipeline`: read one of four handwritten digits, after zooming in on it.

The digits are the UCI "Optical Recognition of Handwritten Digits" set (E. Alpaydin and C. Kaynak),
as scikit-learn ships it.
"""

import random
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from PIL import Image

from monet_ds.errors import UserError
from monet_ds.presets.sample_rows import Turn, monet_row, monet_texts, write_rows
from monet_ds.presets.tiny_models import write_qwen3_vl
from monet_ds.recipes.latent.dialogue import PLACEHOLDER

_CORNERS = ("top left", "top right", "bottom left", "bottom right")
_TRAINING_DIGITS, _VARIANTS = 1500, 8

Digit = tuple[Image.Image, int]
Exchange = tuple[Turn, Turn]


def write(folder: Path) -> None:
    training, held_out = _load_digits()
    rng = random.Random(0)
    rows, others = ([_exchange(rng, digit, pool) for digit in pool] for pool in (training, held_out))
    _write_project(folder, rows, others, tower_width=32)


def write_for_pipeline(folder: Path) -> None:
    """Observation tags are never targets, so a model that starts from nothing could not write on where one
    stood. A third of these rows have none, which teaches it what a pretrained model knows.
    """
    training, held_out = _load_digits()
    rng = random.Random(0)
    varied = [(_distorted(image, rng), label) for _ in range(_VARIANTS) for image, label in training]
    exchanges = [_exchange(rng, digit, varied, is_tagged=rng.random() < 2 / 3) for digit in varied]
    _write_project(folder, exchanges, [_exchange(rng, digit, held_out) for digit in held_out], tower_width=64)


def _load_digits() -> tuple[list[Digit], list[Digit]]:
    """No held-out digit appears in a training picture."""
    try:
        from sklearn.datasets import load_digits
    except ImportError as error:
        raise UserError("This preset reads scikit-learn's digits. Run: pip install scikit-learn") from error
    dataset = load_digits()
    digits = [
        (Image.fromarray((255 - pixels * 255 / 16).astype(np.uint8)), int(label))
        for pixels, label in zip(dataset.images, dataset.target, strict=True)
    ]
    return digits[:_TRAINING_DIGITS], digits[_TRAINING_DIGITS:]


def _write_project(
    folder: Path, training: Sequence[Exchange], held_out: Sequence[Exchange], tower_width: int
) -> None:
    root = folder / "data"
    rows = [monet_row(root, "digits", number, *each) for number, each in enumerate([*training, *held_out])]
    write_rows(root / "train.jsonl", rows[: len(training)])
    write_rows(root / "eval.jsonl", rows[len(training) :])
    write_qwen3_vl(folder / "model", monet_texts(rows), width=128, tower_width=tower_width)


def _distorted(image: Image.Image, rng: random.Random) -> Image.Image:
    shift = (rng.randint(-2, 2), rng.randint(-2, 2))
    return image.resize((32, 32)).rotate(
        rng.uniform(-10, 10), Image.Resampling.BILINEAR, translate=shift, fillcolor=255
    )


def _exchange(rng: random.Random, digit: Digit, pool: Sequence[Digit], is_tagged: bool = True) -> Exchange:
    asked = rng.randrange(len(_CORNERS))
    picture = Image.new("L", (64, 64))
    for corner in range(len(_CORNERS)):
        image, _ = digit if corner == asked else rng.choice(pool)
        picture.paste(image.resize((32, 32)), (32 * (corner % 2), 32 * (corner // 2)))
    image, label = digit
    seen = f"<observation>{label}</observation>" if is_tagged else label
    return (
        [picture, f"Which digit is at the {_CORNERS[asked]}?"],
        [
            f"I enlarge the {_CORNERS[asked]}. {PLACEHOLDER}",
            image.resize((64, 64)),
            f"It reads {seen}, so \\boxed{{{label}}}.",
        ],
    )
