"""Training steps of a random model of a published shape: python -m monet_ds.benchmarks.step MODEL

It also runs under `deepspeed --module`. Further arguments are KEY=VALUE overrides of the run's config.
"""

import argparse
import json
import statistics
import tempfile
from contextlib import closing, nullcontext
from pathlib import Path
from typing import Any

import torch

from monet_ds import distributed
from monet_ds.benchmarks.full_size import MODELS, write_data, write_model
from monet_ds.config.loader import load_config
from monet_ds.config.schema import RunConfig
from monet_ds.engine.building import choose_precision
from monet_ds.engine.setup import build_trainer
from monet_ds.files import partial_path, write_json
from monet_ds.models.footprint import Tally
from monet_ds.planning.census import take_census
from monet_ds.planning.memory import estimate_memory
from monet_ds.planning.plan import layout_of
from monet_ds.progress import say
from monet_ds.recipes.registry import find_schema
from monet_ds.training import on_all_ranks

# ZeRO-3 records its trace, and the optimiser allocates its state.
WARM_UP_STEPS = 2


def write_project(model: str, folder: Path, tokens: int) -> Path:
    """Returns the config's path. A model that is already there is kept."""
    folder.mkdir(parents=True, exist_ok=True)
    if not (folder / model).exists():
        write_model(model, partial_path(folder / model))
        partial_path(folder / model).rename(folder / model)
    project = Path(tempfile.mkdtemp(prefix="project-", dir=folder))
    write_data(MODELS[model], project / "rows.jsonl", 64, tokens)
    settings = {
        "recipe": MODELS[model],
        "output_dir": "run",
        "model": {"path": str(folder / model)},
        "data": {"train": "rows.jsonl", "max_length": 2 * tokens},
        "train": {"max_steps": WARM_UP_STEPS + 5, "global_batch_size": 8},
    }
    write_json(project / "config.yaml", settings)
    return project / "config.yaml"


def measure(config: RunConfig, count_tensors: bool) -> dict[str, Any]:
    """The trainer's own steps, without the checkpoint that would end them."""
    with on_all_ranks(config) as recipe:
        census = take_census(config, choose_precision(config), distributed.device())
        planned = estimate_memory(census, layout_of(config, census, distributed.world_size())).peak
        with Tally("cpu") if count_tensors else nullcontext() as tally:
            trainer = build_trainer(config, recipe)
            assert trainer is not None
            trainer.learner.engine.train()
            with closing(trainer.feed):
                steps: list[Any] = [trainer.step() for _ in range(trainer.feed.total_steps)]
        peak = max(step["train/peak_memory_gib"] for step in steps[1:])
        if tally:
            peak = distributed.max_over_ranks(tally.peak) / 2**30
    medians = {
        name: statistics.median(step[f"train/{name}"] for step in steps[WARM_UP_STEPS:])
        for name in ("seconds", "tokens_per_second", "mfu")
        if f"train/{name}" in steps[0]
    }
    return medians | {"peak_memory_gib": peak, "planned_gib": planned / 2**30}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", choices=MODELS)
    parser.add_argument("overrides", nargs="*", metavar="KEY=VALUE")
    parser.add_argument("--tokens", type=int, default=1024, help="the length of a row")
    parser.add_argument("--folder", type=Path, help="keep the model and the run here, and reuse the model")
    parser.add_argument(
        "--tensor-memory", action="store_true", help="on a CPU, count tensors only; it is slow"
    )
    parser.add_argument("--local_rank", help=argparse.SUPPRESS)
    arguments = parser.parse_intermixed_args()

    distributed.start()
    with tempfile.TemporaryDirectory() as temporary:
        folder = (arguments.folder or Path(temporary)).absolute()
        path = distributed.on_first_rank(lambda: write_project(arguments.model, folder, arguments.tokens))
        config = load_config(path, arguments.overrides, find_schema)
        figures = measure(config, arguments.tensor_memory and not torch.cuda.is_available())
    say(json.dumps({"model": arguments.model, "tokens": arguments.tokens, **figures}))


if __name__ == "__main__":
    main()
