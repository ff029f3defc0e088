"""`precompute`, `generate` and `eval --answers`, from a config to their result. Torch is imported late."""

import json
import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any, cast

from monet_ds.config.schema import RunConfig
from monet_ds.config.stored_runs import Wanted
from monet_ds.environment import is_first_rank
from monet_ds.errors import UserError
from monet_ds.files import nearest_folder, write_text, writing
from monet_ds.recipes.latent.config import LatentRun
from monet_ds.training import on_all_ranks

if TYPE_CHECKING:
    from monet_ds.recipes.latent.recipe import LatentRecipe

Report = dict[str, Any]


def run_precompute(config: RunConfig, source: Path | None, copy: Path | None) -> None:
    if not isinstance(config, LatentRun):
        raise UserError(f"precompute is for the latent recipe's teacher, but recipe is {config.recipe}.")
    if not config.latent.alignment_weight:
        raise UserError(
            "There is nothing to precompute: latent.alignment_weight is 0, so no teacher is needed."
        )
    if not config.latent.teacher_cache:
        raise UserError("Set latent.teacher_cache to the folder that is to hold the teacher's targets.")
    with _latent_recipe(config) as recipe:
        from monet_ds.recipes.latent.cache.precompute import precompute

        precompute(recipe, source, copy)


def run_generation(
    config: LatentRun,
    wanted: Wanted,
    prompt: str | None,
    images: Sequence[Path],
    file: Path | None,
    output: Path | None,
    latents: Path | None,
) -> Report:
    if (prompt is None) == (file is None) or (images and file):
        raise UserError("Give either --prompt, with any number of --image, or --input.")
    _check_outputs(file, output, latents)
    with _latent_recipe(config) as recipe:
        from monet_ds.recipes.latent.decoding.questions import Questions
        from monet_ds.recipes.latent.decoding.reports import generate

        questions = Questions(config, recipe.reader, file.absolute().parent if file else Path.cwd())
        if file:
            questions.add_file(file.absolute(), needs_answers=False)
        else:
            questions.add_prompt(prompt or "", images)
        return _written(generate(recipe, wanted, questions, latents), output)


def run_answer_scoring(config: LatentRun, wanted: Wanted, file: Path, output: Path | None) -> Report:
    _check_outputs(file, output)
    with _latent_recipe(config) as recipe:
        from monet_ds.recipes.latent.decoding.reports import score_answers

        return _written(score_answers(recipe, wanted, file.absolute()), output)


def as_json(report: Report) -> str:
    return json.dumps(report, indent=2, default=str)


@contextmanager
def _latent_recipe(config: LatentRun) -> Iterator["LatentRecipe"]:
    with on_all_ranks(config) as recipe:
        yield cast("LatentRecipe", recipe)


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


def _written(report: Report, output: Path | None) -> Report:
    if output and is_first_rank():
        with writing(output):
            write_text(output, as_json(report) + "\n")
    return report
