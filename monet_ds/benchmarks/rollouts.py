"""Measures how fast reinforcement learning samples its replies: python -m monet_ds.benchmarks.rollouts

A random model replies to prompts of 256 tokens, one reply at a time and then in groups of 8. A group shares
its first pass, which is the only one over the prompt unless a diffusion model has full attention.
"""

import argparse
import statistics
import tempfile
import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from monet_ds.benchmarks.full_size import MODELS, WORD, picture, write_model_once
from monet_ds.benchmarks.launching import positive, report, run_main
from monet_ds.config.loader import build_config
from monet_ds.engine.building import unsharded_placement
from monet_ds.models.modes import inference
from monet_ds.presets.sample_rows import monet_row
from monet_ds.recipes.registry import build_recipe, find_schema
from monet_ds.recipes.rl.experience import sampling_rng

_GROUP, _PROMPT_TOKENS, _REPLY_TOKENS, _TARGET = 8, 256, 32, 4.0
_CASES = {"One reply at a time": (1, 1), "A group of 8": (1, _GROUP), "Four groups of 8": (4, _GROUP)}
"""Each case has its prompts in a call, and its replies to each."""
_GENERATE: dict[str, dict[str, Any]] = {
    "latent": {"max_tokens": _REPLY_TOKENS, "force_latents": True},
    "llada": {"length": _REPLY_TOKENS, "steps": _REPLY_TOKENS // 4, "cache": "dual"},
}


def measure(name: str, model_folder: Path, scratch: Path, rounds: int) -> dict[str, float]:
    """Returns each case's median tokens a second. The cases take turns."""
    family = MODELS[name]
    settings = {
        **{"recipe": family, "output_dir": "run", "model": {"path": str(model_folder)}},
        **{"data": {"train": "unused.jsonl"}, "rl": {"rewards": "format"}, "generate": _GENERATE[family]},
    }
    config = build_config(settings, {}, scratch / "config.yaml", [], find_schema)
    recipe: Any = build_recipe(config)
    model, policy, half = (
        recipe.build_model(unsharded_placement(config)),
        recipe.collector.policy,
        _PROMPT_TOKENS // 2,
    )
    row = {"prompt": WORD * _PROMPT_TOKENS}
    if family == "latent":
        row = monet_row(scratch, "rows", 0, [picture(half), WORD * half], [WORD])
    prompt = recipe.reader.load(row, 0)

    def speed(prompts: int, size: int) -> float:
        rngs, started = [sampling_rng(0, number) for number in range(prompts * size)], time.perf_counter()
        replies = policy.sample(model, [prompt] * prompts, rngs, explores=True)
        return sum(len(each.token_ids) + len(each.latents) for each in replies) / (
            time.perf_counter() - started
        )

    with inference(model):
        speed(1, 1)  # This warms up.
        turns = [{case: speed(*shape) for case, shape in _CASES.items()} for _ in range(rounds)]
    return {case: statistics.median(turn[case] for turn in turns) for case in _CASES}


def as_table(figures: Mapping[str, Mapping[str, float]]) -> str:
    lines = ["| Model | Sampling | Tokens a second | Gain | Target |", "|---" * 5 + "|"]
    for name, speeds in figures.items():
        for case, speed in speeds.items():
            gain, has_target = speed / next(iter(speeds.values())), _CASES[case] == (1, _GROUP)
            verdict = f"{_TARGET:g}: {'met' if gain >= _TARGET else 'missed'}" * has_target
            lines.append(f"| {name} | {case} | {speed:,.1f} | {gain:.1f}x | {verdict} |")
    return "\n".join(lines)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "models", nargs="*", default=["qwen3-vl-thin", "llada-thin"], help="names of model shapes"
    )
    parser.add_argument("--folder", type=Path, help="keep the models here, and reuse them")
    parser.add_argument("--rounds", type=positive, default=3, help="how often to run each case")
    parser.add_argument("--out", type=Path, help="write the figures to this JSON file")
    arguments = parser.parse_args()
    if unknown := [name for name in arguments.models if name not in MODELS]:
        parser.error(f"{unknown[0]} is not the name of a model's shape")
    figures = {}
    with tempfile.TemporaryDirectory() as temporary:
        for name in arguments.models:
            write_model_once(name, folder := (arguments.folder or Path(temporary)).absolute() / name)
            figures[name] = measure(name, folder, Path(temporary), arguments.rounds)
    report(as_table(figures), figures, arguments.out)


if __name__ == "__main__":
    run_main(main)
