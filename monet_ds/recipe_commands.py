"""The commands that only the shipped recipes have, from a config to their result. Torch is imported late."""

import json
import os
import pkgutil
from collections.abc import Sequence
from contextlib import AbstractContextManager, suppress
from pathlib import Path
from typing import Any, NamedTuple

from monet_ds.config.data import Split
from monet_ds.config.schema import RunConfig
from monet_ds.config.stored_runs import Wanted
from monet_ds.environment import is_first_rank
from monet_ds.errors import TrainingError, UserError
from monet_ds.files import nearest_folder, write_text, writing
from monet_ds.recipes.decoding.model_config import UNUSED_ROWS
from monet_ds.recipes.diffusion.config import DiffusionRun
from monet_ds.recipes.latent.config import LatentRun
from monet_ds.run_folder import RunFolder
from monet_ds.training import on_all_ranks

Report = dict[str, Any]

_REPLIES_KEPT = 32


class Request(NamedTuple):
    """What `generate` is to reply to."""

    prompt: str | None
    suffix: str | None
    images: Sequence[Path]
    file: Path | None


def run_precompute(config: RunConfig, source: Path | None, copy: Path | None) -> None:
    if not isinstance(config, LatentRun):
        raise UserError(f"precompute is for the latent recipe's teacher, but recipe is {config.recipe}.")
    if not config.latent.alignment_weight:
        raise UserError(
            "There is nothing to precompute: latent.alignment_weight is 0, so no teacher is needed."
        )
    if not config.latent.teacher_cache:
        raise UserError("Set latent.teacher_cache to the folder that is to hold the teacher's targets.")
    with _recipe_of(config) as recipe:
        from monet_ds.recipes.latent.cache.precompute import precompute

        precompute(recipe, source, copy)


def run_generation(
    config: RunConfig, wanted: Wanted, request: Request, output: Path | None, latents: Path | None
) -> Report:
    prompt, suffix, images, file = request
    if (prompt is None) == (file is None) or (file and (images or suffix is not None)):
        raise UserError("Give either --prompt, with any --image or --suffix, or --input.")
    is_latent = isinstance(config, LatentRun)
    given = {"--suffix": suffix is not None} if is_latent else {"--image": images, "--latents": latents}
    if foreign := [flag for flag, value in given.items() if value]:
        raise UserError(f"{foreign[0]} does not go with a model of the {config.recipe} recipe.")
    _check_outputs(file, output, latents)
    with _recipe_of(config) as recipe:
        if is_latent:
            report = _generate_with_latents(recipe, wanted, request, latents)
        else:
            from monet_ds.recipes.diffusion.replying import reply_to_file, reply_to_prompt

            report = (
                reply_to_file(recipe, wanted, file.absolute())
                if file
                else reply_to_prompt(recipe, wanted, prompt or "", suffix)
            )
        return _written(_noted_in_run(report, wanted, output), output)


def _generate_with_latents(recipe: Any, wanted: Wanted, request: Request, latents: Path | None) -> Report:
    from monet_ds.recipes.latent.decoding.questions import Questions
    from monet_ds.recipes.latent.decoding.reports import generate

    file = request.file
    questions = Questions(recipe.config, recipe.reader, file.absolute().parent if file else Path.cwd())
    if file:
        questions.add_file(file.absolute(), needs_answers=False)
    else:
        questions.add_prompt(request.prompt or "", request.images)
    return generate(recipe, wanted, questions, latents)


def run_answer_scoring(config: RunConfig, wanted: Wanted, file: Path, output: Path | None) -> Report:
    _check_outputs(file, output)
    with _recipe_of(config) as recipe:
        module = "latent.decoding.reports" if isinstance(config, LatentRun) else "diffusion.replying"
        score_answers = pkgutil.resolve_name(f"monet_ds.recipes.{module}:score_answers")
        return _written(_noted_in_run(score_answers(recipe, wanted, file.absolute()), wanted, output), output)


def run_likelihood(config: RunConfig, wanted: Wanted, split: Split | None, output: Path | None) -> Report:
    if not isinstance(config, DiffusionRun):
        raise UserError(f"--likelihood is for the llada and flexmdm recipes, but this is {config.recipe}.")
    if any(Path(path).name == UNUSED_ROWS for source in config.data.test.values() for path in source.path):
        raise UserError("A model brings no rows to score. Name them with data.test=FILE.")
    _check_outputs(None, output)
    with _recipe_of(config) as recipe:
        from monet_ds.recipes.diffusion.likelihood import score_likelihood

        return _written(score_likelihood(recipe, wanted, split), output)


def as_json(report: Report) -> str:
    return json.dumps(report, indent=2, default=str)


def _recipe_of(config: RunConfig) -> AbstractContextManager[Any]:
    """Each command has checked which recipe it is."""
    return on_all_ranks(config)


def _check_outputs(source: Path | None, *outputs: Path | None) -> None:
    """Before the work whose result they are to hold."""
    taken = [source.resolve()] if source else []
    for path in (output.resolve() for output in outputs if output):
        nearest = nearest_folder(path.parent)
        if path in taken:
            raise UserError(f"{path} is named twice. Give each output a file of its own.")
        if path.is_dir() or not (nearest.is_dir() and os.access(nearest, os.W_OK | os.X_OK)):
            raise UserError(f"Cannot write {path}. Name a file in a folder that you may write.")
        with writing(path):
            path.parent.mkdir(parents=True, exist_ok=True)
        taken.append(path)


def _noted_in_run(report: Report, wanted: Wanted, output: Path | None) -> Report:
    """Its first replies go to the run's results, where `monet-ds report` finds them."""
    folder = RunFolder(wanted.path)
    if (
        is_first_rank()
        and folder.exists
        and not (output and output.resolve().parent == folder.results.resolve())
    ):
        with suppress(TrainingError):  # someone else's run can be used too
            kept = json.loads(as_json(report | {"rows": report["rows"][:_REPLIES_KEPT]}))
            folder.write_report(folder.next_result("replies"), kept)
    return report


def _written(report: Report, output: Path | None) -> Report:
    if output and is_first_rank():
        with writing(output):
            write_text(output, as_json(report) + "\n")
    return report
