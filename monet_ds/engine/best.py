"""Which evaluation is the best so far, and when to stop for lack of a better one."""

from monet_ds.config.schema import EvalSection
from monet_ds.engine.checkpoints.manifest import Best, Progress
from monet_ds.engine.recipe import Recipe
from monet_ds.engine.totals import Record
from monet_ds.errors import UserError, suggestion


def check_metric(settings: EvalSection, recipe: Recipe, known: list[str]) -> None:
    metric = settings.metric
    if metric not in known:
        nearest = suggestion(metric.removeprefix("eval/"), known)
        raise UserError(f"eval.metric: this run's evaluation has no '{metric}'. {nearest}")
    if settings.better is None and any(f"/{metric}".endswith(f"/{name}") for name in recipe.metric_names):
        raise UserError(f"eval.metric '{metric}' is not a loss, so set eval.better to higher or lower.")


def note_evaluation(settings: EvalSection, state: Progress, metrics: Record) -> None:
    value, sign = metrics[settings.metric], 1 if settings.better == "higher" else -1
    if value is not None and (state.best is None or sign * (value - state.best.value) > settings.min_delta):
        state.best, state.evaluations_without_gain = Best(step=state.step, value=value), 0
    else:
        state.evaluations_without_gain += 1


def is_out_of_patience(settings: EvalSection, state: Progress) -> bool:
    return settings.patience is not None and state.evaluations_without_gain >= settings.patience
