"""Finds a recipe by name. The shipped configs are imported at once, and code that needs torch on demand."""

import inspect
from collections.abc import Mapping
from importlib.metadata import entry_points
from typing import TYPE_CHECKING, Any

from monet_ds.config.media import MediaRun
from monet_ds.config.schema import RunConfig
from monet_ds.recipes.flexmdm.config import FlexRun
from monet_ds.recipes.latent.config import LatentRun
from monet_ds.recipes.llada.config import LladaRun
from monet_ds.utils.environment import prepare_process
from monet_ds.utils.errors import UserError, suggestion
from monet_ds.utils.importing import import_named

if TYPE_CHECKING:
    from monet_ds.data.run_data import AnyReader
    from monet_ds.engine.recipe import Recipe

ENTRY_POINTS = "monet_ds.recipes"
DATA_ONLY_RECIPE = "media"
"""This name stands in for a recipe in a config that is only for the `data` commands."""

SCHEMAS: dict[str, type[RunConfig]] = {
    "latent": LatentRun,
    "llada": LladaRun,
    "flexmdm": FlexRun,
    DATA_ONLY_RECIPE: MediaRun,
}
SHIPPED_RECIPES = {
    "latent": "monet_ds.recipes.latent.recipe:LatentRecipe",
    "llada": "monet_ds.recipes.llada.recipe:LladaRecipe",
    "flexmdm": "monet_ds.recipes.flexmdm.recipe:FlexRecipe",
}
_POLICIES = {
    "latent": "monet_ds.recipes.latent.policy:LatentPolicy",
    "llada": "monet_ds.recipes.llada.policy:DiffusionPolicy",
}
"""With an `rl` section, these recipes train by reinforcement learning."""


def find_schema(settings: Mapping[str, Any]) -> type[RunConfig]:
    """Returns the config class of the recipe that the raw settings name."""
    name = settings.get("recipe")
    if not isinstance(name, str):
        problem = "'recipe' is missing" if name is None else f"unknown recipe {name!r}"
        raise UserError(f"{problem}. {suggestion(str(name), SHIPPED_RECIPES)}")
    if name in SCHEMAS:
        return SCHEMAS[name]
    target = _target(name)
    prepare_process(str(settings.get("kernels")))  # the user's module may import Triton or DeepSpeed
    return _import(target).config_class


def build_reader(config: RunConfig) -> "AnyReader":
    if config.recipe == DATA_ONLY_RECIPE:
        from monet_ds.data.media.reader import MediaReader

        return MediaReader(config)
    if _is_reinforced(config):
        from monet_ds.models.checkpoint import without_weights

        with without_weights():
            return build_recipe(config).reader
    return _import(_target(config.recipe)).build_reader(config)


def build_recipe(config: RunConfig) -> "Recipe":
    recipe = _import(_target(config.recipe))(config)
    for attribute in ("config", "reader", "term_weights"):
        if not getattr(recipe, attribute, None):
            remedy = "Call super().__init__(config)" if attribute == "config" else "Set it"
            raise UserError(f"Recipe {config.recipe} has no `{attribute}`. {remedy} in its constructor.")
    if _is_reinforced(config):
        from monet_ds.recipes.rl.recipe import RlRecipe

        return RlRecipe(import_named(_POLICIES[config.recipe], "policy")(recipe))
    return recipe


def _is_reinforced(config: RunConfig) -> bool:
    return config.recipe in _POLICIES and getattr(config, "rl", None) is not None


def _target(name: str) -> str:
    """Returns the `module:Class` of a shipped recipe, a user's class or an installed entry point."""
    if name == DATA_ONLY_RECIPE:
        raise UserError(
            "recipe: media has data but no model, and serves the `monet-ds data` commands. To train on these "
            "latents, name a recipe of your own as recipe=module:Class. docs/media-recipe.md has an example."
        )
    if name in SHIPPED_RECIPES or ":" in name:
        return SHIPPED_RECIPES.get(name, name)
    installed = {point.name: f"{point.module}:{point.attr}" for point in entry_points(group=ENTRY_POINTS)}
    if name not in installed:
        raise UserError(
            f"unknown recipe {name!r}. {suggestion(name, {*SHIPPED_RECIPES, *installed})} "
            "Name your own as package.module:Class."
        )
    return installed[name]


def _import(target: str) -> type["Recipe"]:
    from monet_ds.engine.recipe import Recipe

    recipe_class = import_named(target, "recipe")
    if not (isinstance(recipe_class, type) and issubclass(recipe_class, Recipe)):
        raise UserError(f"'{target}' is not a subclass of monet_ds.recipes.Recipe.")
    if inspect.isabstract(recipe_class):
        raise UserError(f"'{target}' must define {' and '.join(sorted(recipe_class.__abstractmethods__))}.")
    if not (isinstance(recipe_class.config_class, type) and issubclass(recipe_class.config_class, RunConfig)):
        raise UserError(f"the config_class of '{target}' is not a subclass of monet_ds.recipes.RunConfig.")
    return recipe_class
