"""What is left to do of a pipeline. Finding out makes every check that can be made before it runs."""

from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from monet_ds.cluster.launcher import Job
from monet_ds.cluster.preflight import check_run
from monet_ds.config.changes import changed_settings
from monet_ds.config.loader import load_config
from monet_ds.config.pipeline import Pipeline
from monet_ds.config.schema import RunConfig
from monet_ds.engine.checkpoints import store
from monet_ds.engine.feeds import open_corpora
from monet_ds.engine.recipe import Recipe
from monet_ds.errors import UserError
from monet_ds.files import read_json_object
from monet_ds.progress import say
from monet_ds.recipes.diffusion.recipe import DiffusionRecipe
from monet_ds.recipes.diffusion.replying import read_prompts
from monet_ds.recipes.latent.cache.precompute import Precomputation
from monet_ds.recipes.latent.cache.rows import RowSource
from monet_ds.recipes.latent.cache.store import MANIFEST_FILE
from monet_ds.recipes.latent.config import LatentRun
from monet_ds.recipes.latent.decoding.questions import Questions
from monet_ds.recipes.latent.recipe import LatentRecipe
from monet_ds.recipes.registry import build_recipe, find_schema
from monet_ds.run_folder import RunFolder


class Step(NamedTuple):
    stage: str
    job: Job

    @property
    def command(self) -> str:
        return self.job.arguments[0]


def answers_report(config: RunConfig) -> Path:
    return RunFolder(config.run_dir).results / "answers.json"


def remaining_steps(pipeline: Pipeline, ranks: int, queued: bool) -> list[Step]:
    # A mistake in the last stage's keys should not wait for the others' data.
    configs = [pipeline.config(name) for name in pipeline.links]
    caches = [
        each.latent.teacher_cache for each in configs if isinstance(each, LatentRun) and each.latent.is_cached
    ]
    if len(set(caches)) < len(caches):
        raise UserError(
            "Two stages have one latent.teacher_cache. Set stages.NAME.latent.teacher_cache for each."
        )
    steps: list[Step] = []
    for name in pipeline.links:
        say(f"== Checking stage {name} ==")
        pending = [step.stage for step in steps if step.command != "eval"]
        steps += _Stage(pipeline, name, pending).steps(ranks, queued)
    return steps


class _Stage:
    def __init__(self, pipeline: Pipeline, name: str, pending: list[str]) -> None:
        """The models of the `pending` stages do not exist yet, so their starting points are checked."""
        self._pipeline, self._name, self._links = pipeline, name, pipeline.links[name]
        self._config, self._folder = pipeline.config(name), RunFolder(pipeline.config(name).run_dir)
        self._awaited = [other for other in self._links.needs if other in pending]
        if self._config.mode == "test":
            raise UserError(
                f"Stage {name} has mode test, but a stage trains. Give it `answers` to be scored."
            )
        is_begun = self._folder.final.exists() or store.stored_steps(self._folder.checkpoints)
        if self._awaited and is_begun and not self._config.debug:
            raise UserError(
                f"Stage {name} was trained on stage {self._awaited[0]}, which would now change. "
                f"Undo that, remove {self._folder.path}, or choose another output_dir."
            )
        self._recipe: Recipe = build_recipe(pipeline.config(name, pending, online=True))

    def steps(self, ranks: int, queued: bool) -> Iterator[Step]:
        pipeline, name, folder = self._pipeline, self._name, self._folder
        trains = not self._is_finished_and_cleared() and check_run(
            self._recipe.config, self._recipe, ranks, queued=queued, smoke=False
        )
        if trains and self._needs_precomputing():
            yield self._step("precompute", None)
        if trains:
            yield self._step("train", folder.final)
        is_needed = any(name in links.needs for links in pipeline.links.values())
        model = pipeline.model_of(name)
        if is_needed and self._config.lora and (trains or not model.is_dir()):
            yield self._step("export", model, str(model), "--merge", "--checkpoint", "last")
        if (answers := self._links.answers) and (self._check_answers(answers) or trains):
            report = answers_report(self._config)
            yield self._step(
                "eval", report, "--answers", str(answers), "--output", str(report), "--checkpoint", "last"
            )

    def _step(self, command: str, result: Path | None, *options: str) -> Step:
        path, models = self._pipeline.path.absolute(), [base.folder for base in self._recipe.bases.values()]
        arguments = [command, str(path), *options, *self._pipeline.overrides, f"stage={self._name}"]
        return Step(self._name, Job(arguments, path, self._config, models, result=result))

    def _is_finished_and_cleared(self) -> bool:
        """Its checkpoints may have been removed, to make room. Only its settings can then be compared."""
        folder, config = self._folder, self._config
        if (
            config.debug
            or not (folder.exists and folder.final.exists())
            or store.stored_steps(folder.checkpoints)
        ):
            return False
        then = load_config(folder.config, [], find_schema).model_dump(mode="json")
        changes = changed_settings(then, config.model_dump(mode="json"), config)
        if changes and not config.checkpoint.allow_changes:
            remedy = "Undo that, or keep its result regardless with checkpoint.allow_changes=true."
            raise UserError(
                "\n  ".join([f"Stage {self._name} has finished with other settings:", *changes.values()])
                + f"\n{remedy}"
            )
        say(f"This stage has finished. Its weights are in {folder.final}.")
        return True

    def _needs_precomputing(self) -> bool:
        config, recipe = self._config, self._recipe
        if not (
            isinstance(config, LatentRun) and isinstance(recipe, LatentRecipe) and config.latent.is_cached
        ):
            return False
        cache = config.latent.teacher_cache
        if (
            cache
            and (self._links.teacher or self._links.start) in self._awaited
            and (cache / MANIFEST_FILE).exists()
        ):
            raise UserError(f"{cache} is of a teacher that is about to change. Remove it, or name another.")
        if self._awaited:
            RowSource(open_corpora(recipe.config, recipe.reader), recipe.reader).with_targets()  # their keys
            return True
        work = Precomputation(LatentRecipe(config))
        return bool(work.missing()) or not work.cache.exists

    def _check_answers(self, answers: Path) -> bool:
        """Whether they are still to be scored."""
        recipe, report = self._recipe, answers_report(self._config)
        if isinstance(recipe, LatentRecipe):
            Questions(recipe.config, recipe.reader, answers.parent).add_file(answers, needs_answers=True)
        elif isinstance(recipe, DiffusionRecipe):
            read_prompts(recipe, answers, needs_answers=True)
        else:
            raise UserError(f"Stage {self._name} has `answers`, but only the shipped recipes can generate.")
        if not report.is_file() or report.stat().st_mtime < answers.stat().st_mtime:
            return True
        scored = read_json_object(report)
        last = max(store.stored_steps(self._folder.checkpoints), default=None)
        now = [last, str(answers), recipe.config.generate.model_dump()]
        return [scored.get(key) for key in ("step", "file", "generate")] != now
