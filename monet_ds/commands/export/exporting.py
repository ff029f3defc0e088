"""Exports a run's weights as a folder that other tools can load. It needs one process and no GPU."""

from pathlib import Path
from typing import NamedTuple

from monet_ds.config.schema import Precision, RunConfig
from monet_ds.config.stored_runs import UNTRAINED, CheckpointSelector
from monet_ds.recipes.registry import build_recipe
from monet_ds.utils.environment import is_first_rank, prepare_process
from monet_ds.utils.errors import UserError
from monet_ds.utils.files import is_vacant, partial_path, writing
from monet_ds.utils.progress import say


class ExportOptions(NamedTuple):
    merge: bool
    precision: Precision | None
    push: str | None
    """This names the repository on the Hugging Face Hub to upload to."""
    is_public: bool


def run_export(config: RunConfig, selector: CheckpointSelector, out: Path, options: ExportOptions) -> None:
    if not is_first_rank():  # One process does the export, even under a launcher.
        return
    _check(selector, out, options)
    prepare_process("torch")
    from monet_ds.commands.export import hub
    from monet_ds.commands.export.card import write_card
    from monet_ds.data.model_files import DTYPES
    from monet_ds.distributed.staging import staged_together
    from monet_ds.engine.sources import open_own
    from monet_ds.models.weights import ADAPTER_FILE
    from monet_ds.recipes.pretrained import PretrainedRecipe
    from monet_ds.utils.randomness import seed_all

    recipe = build_recipe(config.without_teacher())
    source = open_own(config, recipe, selector)
    repository = options.push and hub.create_repository(options.push, options.is_public)
    precision = options.precision or (source.saved.manifest.layout.precision if source.saved else None)
    dtype = DTYPES[precision] if precision else next(iter(source.weights.values())).read().dtype
    seed_all(config.seed)  # A recipe may initialise its frozen weights at random.
    with staged_together(out) as partial, writing(f"to {partial}"):
        recipe.export(source.weights, dtype, options.merge, partial)
        write_card(partial, repository or out.name, config, recipe, source)
    say(f"Exported {'the EMA' if source.is_ema else 'the weights'} of {source.path} to {out}.")
    if isinstance(recipe, PretrainedRecipe) and (warning := recipe.usage().warning):
        say(warning)
    if repository:
        if (out / ADAPTER_FILE).is_file() and not all(base.commit for base in recipe.bases.values()):
            say(
                "The adapter's base is a local folder, which others cannot load. For them, export with "
                "--merge, "
                "or name the same model on the Hub with model.path=OWNER/NAME."
            )
        say(f"Uploaded it to {hub.upload(out, repository)}")


def _check(selector: CheckpointSelector, out: Path, options: ExportOptions) -> None:
    if selector.checkpoint == UNTRAINED:
        raise UserError("--checkpoint: an export needs trained weights. Name best, last or a step.")
    if options.is_public and not options.push:
        raise UserError("--public needs --push.")
    for path in (out, partial_path(out)):
        if not is_vacant(path):
            raise UserError(f"{path} already exists. Choose another folder, or remove it.")
