"""Test mode: scoring stored weights, with no optimiser and no training rows."""

from typing import Any

from monet_ds import distributed
from monet_ds.config.data import Split
from monet_ds.config.schema import RunConfig
from monet_ds.engine import building
from monet_ds.engine.checkpoints.changes import check_same_model
from monet_ds.engine.evaluation import Evaluator, save_rows
from monet_ds.engine.feeds import open_sets
from monet_ds.engine.pretrained import Source, match_pretrained, open_pretrained, open_source
from monet_ds.engine.recipe import Recipe
from monet_ds.engine.run_folder import RunFolder
from monet_ds.engine.totals import prefixed
from monet_ds.engine.weights import load_weights, match_weights
from monet_ds.errors import UserError
from monet_ds.progress import say

REPORT_VERSION = 1
UNTRAINED = "none"


def score_run(
    config: RunConfig,
    recipe: Recipe,
    choice: str = "best",
    ema: bool | None = None,
    split: Split | None = None,
) -> dict[str, Any]:
    """`choice` is as for `open_source`, or UNTRAINED for the weights that a new run would start from."""
    config = _for_these_ranks(config)
    split = split or ("test" if config.data.test else "eval")
    if not (getattr(config.data, split) or (split == "eval" and config.data.holdout)):
        keys = "data.test" if split == "test" else "data.test, data.eval or data.holdout"
        raise UserError(f"There are no rows to score. Set {keys}.")
    settings, folder = building.checked_settings(config), RunFolder(config.run_dir)
    own = _open_own(config, recipe, folder, choice, config.evaluates_ema if ema is None else ema)
    source = own or open_pretrained(config.pretrained)
    evaluator = Evaluator(config, recipe, open_sets(config, recipe.reader, split))

    say(building.describe_layout(config, settings))
    model = building.build_model(config, recipe, settings)
    if own:
        load_weights(model, match_weights(model, recipe.adopt_weights(model, own.weights)).require_trained())
    elif source:
        load_weights(model, match_pretrained(recipe, model, source).found)
    engine = building.scoring_engine(recipe, model, settings)
    scores = evaluator.score(engine.module)
    engine.destroy()

    step = own.saved.manifest.progress.step if own and own.saved else None if own else 0
    say(f"{split} of {source.path if source else 'the untrained model'}: {scores.summary()}")
    save_rows(folder, split, step, scores)
    weights = str(source.path) if source else None
    return {"version": REPORT_VERSION, "weights": weights, "step": step, **prefixed(split, scores.metrics)}


def _open_own(config: RunConfig, recipe: Recipe, folder: RunFolder, choice: str, ema: bool) -> Source | None:
    if choice == UNTRAINED:
        return None
    if not distributed.on_first_rank(lambda: folder.exists):
        if config.pretrained:
            return None
        raise UserError(
            f"There is no run in {folder.path}. Train first, name weights in pretrained.path, or score the "
            f"untrained model with --checkpoint {UNTRAINED}."
        )
    source = open_source(folder.path, choice, ema)
    if source.saved:
        check_same_model(config, recipe, source.saved)
    return source


def _for_these_ranks(config: RunConfig) -> RunConfig:
    """Scores do not depend on the batch size, so any number of ranks will do."""
    rows_a_pass = config.train.micro_batch_size * distributed.world_size()
    rounded = -(-config.train.global_batch_size // rows_a_pass) * rows_a_pass
    train = config.train.model_copy(update={"global_batch_size": rounded})
    return config.model_copy(update={"mode": "test", "train": train})
