"""Test mode: scoring stored weights, with no optimiser and no training rows."""

from contextlib import suppress
from typing import Any

from monet_ds import distributed
from monet_ds.config.data import Split
from monet_ds.config.schema import RunConfig
from monet_ds.config.stored_runs import MANIFEST_FILE, UNTRAINED, Wanted
from monet_ds.engine import building
from monet_ds.engine.evaluation import Evaluator, save_rows
from monet_ds.engine.feeds import open_sets
from monet_ds.engine.pretrained import match_pretrained
from monet_ds.engine.recipe import Recipe
from monet_ds.engine.run_folder import RunFolder
from monet_ds.engine.sources import Source, open_own, open_pretrained
from monet_ds.engine.totals import prefixed
from monet_ds.engine.weights import load_weights, match_weights
from monet_ds.errors import TrainingError, UserError
from monet_ds.progress import say
from monet_ds.rank_log import rank_log

REPORT_VERSION = 1


def choose_split(config: RunConfig, split: Split | None) -> Split:
    split = split or ("test" if config.data.test else "eval")
    if not (getattr(config.data, split) or (split == "eval" and config.data.holdout)):
        keys = "data.test" if split == "test" else "data.test, data.eval or data.holdout"
        raise UserError(f"There are no rows to score. Set {keys}.")
    return split


def score_run(config: RunConfig, recipe: Recipe, wanted: Wanted, split: Split | None) -> dict[str, Any]:
    config = config.model_copy(update={"mode": "test"})
    split = choose_split(config, split)
    settings = building.checked_settings(config)
    source, is_own = _open_weights(config, recipe, wanted)
    evaluator = Evaluator(config, recipe, open_sets(config, recipe.reader, split))

    if (folder := RunFolder(config.run_dir)).exists:
        with suppress(TrainingError):  # someone else's run can be scored too
            rank_log.open(folder.logs / f"eval-rank-{distributed.rank()}.log")
    say(building.describe_layout(config, settings))
    model = building.build_model(config, recipe, settings)
    if source and is_own:
        load_weights(
            model, match_weights(model, recipe.adopt_weights(model, source.weights)).require_trained()
        )
    elif source:
        load_weights(model, match_pretrained(recipe, model, source).found)
    engine = building.scoring_engine(recipe, model, settings)
    distributed.wait_for_all()
    scores = evaluator.score(engine.module)
    engine.destroy()

    scored = {
        "weights": str(source.path) if source else None,
        "step": source.step if source else 0,
        "ema": source is not None and source.is_ema,
    }
    say(f"{split} of {scored['weights'] or 'the untrained model'}: {scores.summary()}")
    save_rows(folder, f"{split}-command", scored, scores, replace=False)
    return {"version": REPORT_VERSION, **scored, **prefixed(split, scores.metrics)}


def _open_weights(config: RunConfig, recipe: Recipe, wanted: Wanted) -> tuple[Source | None, bool]:
    """And whether they are a run's own."""
    if wanted.checkpoint == UNTRAINED:
        if wanted.ema and not config.pretrained:
            raise UserError("The untrained model has no EMA. Leave out --ema.")
        return open_pretrained(config, recipe, wanted._replace(checkpoint=None)), False
    path = wanted.path
    if distributed.on_first_rank(lambda: RunFolder(path).exists or (path / MANIFEST_FILE).is_file()):
        return open_own(config, recipe, wanted), True
    if config.pretrained:
        return open_pretrained(config, recipe, wanted), False
    raise UserError(
        f"There is no run in {path}. Train first, name weights in pretrained.path, or score the untrained "
        f"model with --checkpoint {UNTRAINED}."
    )
