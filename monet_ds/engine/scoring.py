"""Implements test mode, which scores stored weights without an optimiser or training rows."""

from contextlib import suppress
from typing import Any

from monet_ds import distributed
from monet_ds.config.data import Split
from monet_ds.config.schema import RunConfig
from monet_ds.config.stored_runs import CheckpointSelector
from monet_ds.engine import building
from monet_ds.engine.chosen_weights import ChosenWeights
from monet_ds.engine.dataloader import corpora_of, open_sets
from monet_ds.engine.evaluation import Evaluator, save_rows
from monet_ds.engine.recipe import Recipe
from monet_ds.engine.run_folder import RunFolder
from monet_ds.engine.totals import prefixed
from monet_ds.utils.errors import TrainingError, UserError
from monet_ds.utils.progress import say
from monet_ds.utils.rank_log import rank_log

REPORT_VERSION = 1


def choose_split(config: RunConfig, split: Split | None) -> Split:
    split = split or ("test" if config.data.test else "eval")
    if not (getattr(config.data, split) or (split == "eval" and config.data.scores_from_train)):
        keys = "data.test" if split == "test" else "data.test, data.eval or data.holdout"
        raise UserError(f"There are no rows to score. Set {keys}, or score generated answers with --answers.")
    return split


def score_run(
    config: RunConfig, recipe: Recipe, selector: CheckpointSelector, split: Split | None
) -> dict[str, Any]:
    config = config.model_copy(update={"mode": "test"})
    split = choose_split(config, split)
    settings = building.checked_settings(config)
    weights = ChosenWeights(config, recipe, selector)
    evaluator = open_evaluator(config, recipe, split)

    if (folder := RunFolder(config.run_dir)).exists:
        with suppress(TrainingError):  # The folder may be read-only, such as that of someone else's run.
            rank_log.open(folder.logs / f"eval-rank-{distributed.rank()}.log")
    say(building.describe_layout(config, settings))
    model = building.build_model(config, recipe, settings)
    weights.load_into(model)
    engine = building.scoring_engine(recipe, model, settings)
    distributed.barrier_with_polling()
    scores = evaluator.score(engine.module)
    engine.destroy()

    scored = weights.describe()
    say(f"{split} of {scored['weights'] or 'the untrained model'}: {scores.summary()}")
    save_rows(folder, f"{split}-command", scored, scores, replace=False)
    return {"version": REPORT_VERSION, **scored, **prefixed(split, scores.metrics)}


def open_evaluator(config: RunConfig, recipe: Recipe, split: Split) -> Evaluator:
    sets = open_sets(config, recipe.reader, split)
    recipe.check_data(corpora_of(None, sets))
    return (recipe.evaluator_class or Evaluator)(config, recipe, sets)
