"""Writes the model and data of `pointers-pipeline`, whose task is to follow a chain of pointers.

Each cell of a grid has a colour of its own in its upper half, and the next cell's colour in its lower half.
The question asks where the chain from the first cell ends. The auxiliary image shows the colours on the way,
which the answer's text names only in `spelled.jsonl`, for a control.
"""

import random
from collections.abc import Sequence
from pathlib import Path

from PIL import Image

from monet_ds.presets.sample_rows import Turn, monet_row, monet_texts, write_rows
from monet_ds.presets.tiny_models import Tower, write_qwen3_vl
from monet_ds.recipes.latent.tokens import PLACEHOLDER

_COLOURS = ("black", "red", "lime", "blue", "yellow", "cyan", "magenta", "white", "grey")
_COLUMNS, _CELL = 3, 32
_TRAINING_ROWS, _HELD_OUT_ROWS = 4096, 500
_TOWER = Tower(width=64, pixel_mean=0.5, pixel_spread=0.5, patch_spread=0.02, position_spread=0.02)
"""The untrained tower is also the teacher's. Small position embeddings let colours dominate its features."""


def write(folder: Path, hops: int = 4) -> None:
    """Writes rows whose pointers form one cycle through all cells. No two rows have the same cycle."""
    rng, cycles = random.Random(0), dict[tuple[int, ...], None]()
    while len(cycles) < _TRAINING_ROWS + _HELD_OUT_ROWS:
        cycles[0, *rng.sample(range(1, len(_COLOURS)), len(_COLOURS) - 1)] = None
    root = folder / "data"
    rows = [monet_row(root, "pointers", number, *_exchange(each, hops)) for number, each in enumerate(cycles)]
    write_rows(root / "train.jsonl", rows[:_TRAINING_ROWS])
    write_rows(root / "eval.jsonl", rows[_TRAINING_ROWS:])
    write_qwen3_vl(folder / "model", monet_texts(rows), tower=_TOWER)

    for row, cycle in zip(rows, cycles, strict=True):
        ending = row["data"][-1]["content"][-1]
        ending["text"] = "".join(f"{_COLOURS[cell]} " for cell in cycle[1:hops]) + ending["text"]
    write_rows(root / "spelled.jsonl", rows[:_TRAINING_ROWS])


def _exchange(cycle: Sequence[int], hops: int) -> tuple[Turn, Turn]:
    grid = Image.new("RGB", (_COLUMNS * _CELL, len(cycle) // _COLUMNS * _CELL))
    for cell, following in zip(cycle, [*cycle[1:], cycle[0]], strict=True):
        left, top = cell % _COLUMNS * _CELL, cell // _COLUMNS * _CELL
        grid.paste(_COLOURS[cell], (left, top, left + _CELL, top + _CELL))
        grid.paste(_COLOURS[following], (left, top + _CELL // 2, left + _CELL, top + _CELL))
    path = Image.new("RGB", (hops * _CELL, _CELL))
    for hop, cell in enumerate(cycle[1 : hops + 1]):
        path.paste(_COLOURS[cell], (hop * _CELL, 0, (hop + 1) * _CELL, _CELL))
    return [grid, f"Follow {hops} pointers."], [PLACEHOLDER, path, f"\\boxed{{{_COLOURS[cycle[hops]]}}}"]
