"""Measures a step's host overhead, during which a GPU is idle: python -m monet_ds.benchmarks.host

The models are as deep as the 8B ones but very narrow, so their time all goes to Python and dispatch. They
train with LoRA and activation checkpointing, in micro-batches of one row. Further arguments are KEY=VALUE
overrides for every run.
"""

import argparse
import json
import statistics
import tempfile
import timeit
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch

from monet_ds import distributed
from monet_ds.benchmarks.full_size import WORD, picture, write_model
from monet_ds.benchmarks.launching import add_comparison_options, figures_from, positive, report, run_main
from monet_ds.config.loader import load_config
from monet_ds.data.tensors import to_device
from monet_ds.engine.building import unsharded_placement
from monet_ds.models.token_spans import TokenSpans
from monet_ds.presets.sample_rows import Turn, monet_row, write_rows
from monet_ds.recipes.latent.objective import embed
from monet_ds.recipes.latent.rollout import Rollout
from monet_ds.recipes.latent.tokens import PLACEHOLDER
from monet_ds.recipes.registry import build_recipe, find_schema
from monet_ds.utils.files import write_json

PARTS = ("stages", "remedies", "layers", "round")
_LATENT_CASES = {
    "stages": {"stage 2": ["stage=2"], "stage 3": ["stage=3"]},
    "remedies": {
        "stage 3 with a bottleneck": ["stage=3", "masks.bottleneck=slots"],
        "stage 3 with a strict one": ["stage=3", "masks.bottleneck=strict"],
        "stage 2 with that and blanking": ["stage=2", "masks.bottleneck=strict", "blanking.share=1"],
        "stage 3 with pause tokens": ["stage=3", "pause_tokens=true"],
    },
}
"""Each of these parts compares its cases, which are keys of `latent`, with plain SFT."""
_STAGE_TARGETS = {16: 1.8, 4: 2.5}
"""This maps the rows per rank to the longest that a latent step should take, relative to plain SFT."""
_LAYERS_TARGET, _ROUND_TARGET = 1.7, 2.0
"""Compiling should speed up a LLaDA step and a rollout round by at least these factors."""
_ROWS, _TIMED_STEPS, _TIMED_ROUNDS = 64, 5, 100


def write_project(folder: Path, recipe: str) -> Path:
    """Writes a narrow model, its rows and a config, and returns the config's path.

    Rows have 50 to 150 tokens, and latent rows have one or two blocks of 8 latents.
    """
    folder.mkdir(parents=True)
    write_model("qwen3-vl-thin" if recipe == "latent" else "llada-thin", folder / "model")
    word_counts = np.random.default_rng(0).integers(10, 50, (_ROWS, 2)).tolist()

    def row(number: int, prompt_words: int, answer_words: int) -> dict[str, Any]:
        if recipe != "latent":
            return {"prompt": WORD * prompt_words, "answer": WORD * (2 * answer_words)}
        zoom: Turn = [
            WORD * (answer_words // 2) + PLACEHOLDER,
            picture(8),
            f"<observation>{WORD * 4}</observation>",
        ]
        question: Turn = [picture(16), WORD * prompt_words]
        return monet_row(folder, "rows", number, question, [*zoom] * (1 + number % 2)) | {
            "bbox": [0, 0, 9, 9]
        }

    write_rows(folder / "rows.jsonl", [row(number, *counts) for number, counts in enumerate(word_counts)])
    settings = {
        "recipe": recipe,
        "output_dir": "run",
        "model": {"path": "model"},
        "lora": {},
        "data": {"train": "rows.jsonl"},
        "train": {"activation_checkpointing": True},
        "deepspeed_overrides": {"zero_optimization": {"stage3_param_persistence_threshold": 0}},
    }
    write_json(
        folder / "config.yaml", settings | ({"latent": {"alignment_weight": 0}} if recipe == "latent" else {})
    )
    return folder / "config.yaml"


def build_round(config: Path, overrides: Sequence[str]) -> Callable[[], object]:
    """Returns a function that runs one rollout round and waits for the device.

    A round is one forward pass that feeds a latent to every row, of which there are 16 here.
    """
    run_config = load_config(config, overrides, find_schema)
    recipe: Any = build_recipe(run_config)
    model = recipe.build_model(unsharded_placement(run_config)).eval()
    rows = map(json.loads, (config.parent / "rows.jsonl").read_text().splitlines()[:16])
    batch = to_device(
        recipe.reader.collate([recipe.reader.decode(row, None) for row in rows]), distributed.device()
    )
    starts = batch.student.slots.starts(batch.student.lengths)
    inputs = embed(model.student, batch.student, model.encode(batch.images))
    slot_round = Rollout(model.decoder, inputs, batch.student, recipe.config, lockstep=False).slot_round(
        False
    )
    return lambda: slot_round.run(TokenSpans(starts, starts + 1)).sum().item()


@torch.no_grad()
def time_rounds(config: Path, cases: Mapping[str, Sequence[str]]) -> dict[str, Any]:
    """Returns each case's median seconds per rollout round. The cases take turns in this process."""
    rounds = {name: build_round(config, overrides) for name, overrides in cases.items()}
    times = [[timeit.timeit(run, number=1) for run in rounds.values()] for _ in range(_TIMED_ROUNDS)]
    return {
        name: {"seconds": statistics.median(case_times)}
        for name, case_times in zip(rounds, zip(*times, strict=True), strict=True)
    }


def as_table(figures: dict[str, Any]) -> str:
    lines = ["| Case | Seconds | Operators | Ratio | Target |", "|---" * 5 + "|"]
    for name, case in figures.items():
        operators = f"{case['operators']:,}" if "operators" in case and "compiled" not in name else ""
        ratio = f"{case['ratio']:.2f}" if "ratio" in case else ""
        lines.append(
            f"| {name} | {case['seconds']:.3g} | {operators} | {ratio} | {case.get('verdict', '')} |"
        )
    return "\n".join(lines)


def _judge(
    figures: dict[str, Any], ratio: float, target: float | None, is_met: Callable[[float, float], bool]
) -> None:
    """Adds the ratio to a case's figures and, if there is a target, whether the ratio meets it."""
    figures["ratio"] = ratio
    if target:
        figures["verdict"] = f"{target}: {'met' if is_met(ratio, target) else 'missed'}"


def measure(arguments: argparse.Namespace, folder: Path) -> dict[str, Any]:
    latent, llada = (write_project(folder / recipe, recipe) for recipe in ("latent", "llada"))
    overrides, figures = arguments.overrides, dict[str, Any]()

    def time_steps(config: Path, rows: int, cases: Mapping[str, Sequence[str]]) -> dict[str, Any]:
        shared = [f"train.global_batch_size={rows * arguments.ranks}", *overrides]
        variants = json.dumps({name: [*shared, *extra] for name, extra in cases.items()})
        argv = [config, variants, "--steps", _TIMED_STEPS * arguments.rounds]
        return figures_from(arguments.ranks, "monet_ds.benchmarks.alternating", argv)

    compared = {name: keys for part in arguments.only for name, keys in _LATENT_CASES.get(part, {}).items()}
    for rows in arguments.rows if compared else ():
        variants = {
            f"{name}, {rows} rows a rank": [f"latent.{key}" for key in keys]
            for name, keys in ({"plain": ["stage=plain"]} | compared).items()
        }
        results = time_steps(latent, rows, variants)
        plain, *stages = results.values()
        for result in stages:
            _judge(result, result["seconds"] / plain["seconds"], _STAGE_TARGETS.get(rows), float.__le__)
        figures |= results
    if "layers" in arguments.only:
        results = time_steps(llada, 4, {"LLaDA": [], "LLaDA, compiled": ["train.compile=true"]})
        plain, compiled = results.values()
        _judge(compiled, plain["seconds"] / compiled["seconds"], _LAYERS_TARGET, float.__ge__)
        figures |= results
    if "round" in arguments.only:
        cases = {"a round": [], "a round, compiled": ["train.compile=true"]}
        if torch.cuda.is_available():
            cases["a round, compiled and replayed"] = ["train.compile=true", "latent.cuda_graph=true"]
        results = time_rounds(latent, {name: [*overrides, *extra] for name, extra in cases.items()})
        plain, *faster = results.values()
        for result in faster:
            _judge(result, plain["seconds"] / result["seconds"], _ROUND_TARGET, float.__ge__)
        figures |= results
    return figures


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("overrides", nargs="*", metavar="KEY=VALUE")
    parser.add_argument("--only", choices=PARTS, action="append", help="run only this comparison")
    parser.add_argument(
        "--rows", type=positive, action="append", help="rows per rank of the latent steps; default: 16 and 4"
    )
    add_comparison_options(parser)
    arguments = parser.parse_intermixed_args()
    arguments.only, arguments.rows = arguments.only or PARTS, arguments.rows or list(_STAGE_TARGETS)
    with tempfile.TemporaryDirectory() as temporary:
        figures = measure(arguments, Path(temporary))
    report(as_table(figures), figures, arguments.out)


if __name__ == "__main__":
    run_main(main)
