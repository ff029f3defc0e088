"""A run's weights as a folder that other tools load. It takes one process and no GPU."""

from pathlib import Path

from monet_ds.config.schema import Precision, RunConfig
from monet_ds.engine.building import DTYPES
from monet_ds.engine.checkpoints.changes import check_same_model
from monet_ds.engine.pretrained import open_source
from monet_ds.engine.randomness import seed_all
from monet_ds.engine.recipe import Recipe
from monet_ds.engine.staging import staged_together
from monet_ds.errors import UserError
from monet_ds.files import writing
from monet_ds.progress import say


def check_destination(out: Path) -> None:
    if out.exists() and not (out.is_dir() and not any(out.iterdir())):
        raise UserError(f"{out} already exists. Choose another folder, or remove it.")


def export_run(
    config: RunConfig,
    recipe: Recipe,
    out: Path,
    choice: str = "best",
    ema: bool | None = None,
    merge: bool = False,
    precision: Precision | None = None,
) -> None:
    check_destination(out)
    ema = config.evaluates_ema if ema is None else ema
    source = open_source(config.run_dir, choice, ema)
    if source.saved:
        check_same_model(config, recipe, source.saved)
        dtype = DTYPES[precision or source.saved.manifest.layout.precision]
    else:
        dtype = DTYPES[precision] if precision else next(iter(source.weights.values())).read().dtype
    seed_all(config.seed)  # for frozen weights that a recipe draws
    with staged_together(out) as partial, writing(f"to {partial}"):
        recipe.export(source.weights, dtype, merge, partial)
    say(f"Exported {'the EMA' if ema else 'the weights'} of {source.path} to {out}.")
