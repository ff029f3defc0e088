"""The recipes by name. Their configs import at once, and the recipes, which need torch, on demand."""

import pkgutil
from typing import TYPE_CHECKING

from monet_ds.config.schema import RunConfig
from monet_ds.recipes.latent.config import LatentRun
from monet_ds.recipes.llada.config import LladaRun

if TYPE_CHECKING:
    from monet_ds.data.reader import RowReader
    from monet_ds.engine.recipe import Recipe

SCHEMAS: dict[str, type[RunConfig]] = {"latent": LatentRun, "llada": LladaRun}
_CLASSES = {
    "latent": "monet_ds.recipes.latent.recipe:LatentRecipe",
    "llada": "monet_ds.recipes.llada.recipe:LladaRecipe",
}
_READERS = {
    "latent": "monet_ds.recipes.latent.reader:LatentReader",
    "llada": "monet_ds.recipes.llada.reader:LladaReader",
}


def build_reader(config: RunConfig) -> "RowReader":
    """The recipe's `reader` alone, for which no weight is fetched or opened."""
    from monet_ds.models.checkpoint import Checkpoint

    checkpoint = Checkpoint(config.model.path, fetch_weights=False)
    return pkgutil.resolve_name(_READERS[config.recipe])(config, checkpoint)


def build_recipe(config: RunConfig) -> "Recipe":
    return pkgutil.resolve_name(_CLASSES[config.recipe])(config)
