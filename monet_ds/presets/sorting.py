"""Writes the model and data of `sorting-rl`, whose task is to sort six letters."""

import random
from pathlib import Path

from monet_ds.presets.sample_rows import write_rows
from monet_ds.presets.tiny_models import write_llada

_LETTERS, _LENGTH = "abcdefgh", 6
_TRAINING_ROWS, _HELD_OUT_ROWS = 8000, 500


def write(folder: Path) -> None:
    """Writes rows whose prompts all differ."""
    rng, prompts = random.Random(0), dict[str, None]()
    while len(prompts) < _TRAINING_ROWS + _HELD_OUT_ROWS:
        prompts["".join(rng.choices(_LETTERS, k=_LENGTH))] = None
    rows = [{"prompt": " " + " ".join(each), "answer": " " + " ".join(sorted(each))} for each in prompts]
    write_rows(folder / "data" / "train.jsonl", rows[:_TRAINING_ROWS])
    write_rows(folder / "data" / "eval.jsonl", rows[_TRAINING_ROWS:])
    write_llada(folder / "model", (row["prompt"] for row in rows), rope_theta=100.0)
