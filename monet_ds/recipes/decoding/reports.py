"""What the reports of `generate` and `eval` share."""

from collections.abc import Mapping, Sequence
from typing import Any

from monet_ds import distributed
from monet_ds.config.stored_runs import Wanted
from monet_ds.engine import building
from monet_ds.engine.chosen_weights import ChosenWeights
from monet_ds.engine.recipe import Recipe

REPORT_VERSION = 1

Report = dict[str, Any]


def load_whole(recipe: Recipe, wanted: Wanted) -> tuple[Any, Report]:
    """The model, unsharded on every rank, and the head of a report on it."""
    config = recipe.config
    weights = ChosenWeights(config, recipe, wanted)
    with distributed.slow_stage("loading the weights", "load"):
        model = recipe.build_model(building.whole_placement(config))
        weights.load_into(model)
    return model.eval(), {"version": REPORT_VERSION, "model": config.model.path, **weights.describe()}


def share(flags: Sequence[bool]) -> float | None:
    return sum(flags) / len(flags) if flags else None


def summarise(metrics: Mapping[str, float | None]) -> str:
    return ", ".join(f"{name} {value:.4f}" for name, value in metrics.items() if value is not None)
