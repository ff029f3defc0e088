"""Builds a Trainer from a validated config, and runs every possible check before the weights load."""

from collections.abc import Mapping, Sequence
from typing import Any

from monet_ds import distributed
from monet_ds.config.data import Split
from monet_ds.config.schema import RunConfig, TrainSection
from monet_ds.data.corpus import Corpus
from monet_ds.distributed.zero.config import accumulation_steps, offloads_optimizer
from monet_ds.distributed.zero.cpu_adam import compile_cpu_optimizer
from monet_ds.engine import building
from monet_ds.engine.checkpoints import store
from monet_ds.engine.checkpoints.changes import check_resumable, identify
from monet_ds.engine.checkpoints.manifest import Progress, SavedCheckpoint
from monet_ds.engine.checkpoints.restoring import restore
from monet_ds.engine.checkpoints.saving import CheckpointSaver
from monet_ds.engine.compile_cache import CompileCache
from monet_ds.engine.dataloader import RankDataLoader, corpora_of, open_dataloaders
from monet_ds.engine.evaluation import Evaluator, check_metric
from monet_ds.engine.loop import Trainer, is_over
from monet_ds.engine.optimizer import check_group_names
from monet_ds.engine.performance import ThroughputMeter
from monet_ds.engine.pretrained import start_from
from monet_ds.engine.recipe import Reader, Recipe
from monet_ds.engine.run_folder import RunFolder
from monet_ds.engine.sources import open_pretrained
from monet_ds.engine.totals import LossTotals
from monet_ds.engine.tracking import Trackers, check_tracking
from monet_ds.engine.train_module import TrainModule
from monet_ds.models.compiling import check_compiler
from monet_ds.utils.progress import say
from monet_ds.utils.randomness import seed_rank
from monet_ds.utils.rank_log import rank_log


def check_batch(config: RunConfig, ranks: int) -> None:
    """Checks that a new run's batch size suits its ranks.

    A resumed run must keep its batch size, so it may use any number of ranks.
    """
    checkpoints = RunFolder(config.run_dir).checkpoints
    is_resumed = distributed.run_on_rank0(lambda: bool(store.stored_steps(checkpoints)))
    accumulation_steps(config.train, ranks, any_ranks=is_resumed)  # This raises if the size does not fit.


def check_options(config: RunConfig, recipe: Recipe) -> None:
    check_group_names(config.optimizer, recipe.group_names)
    check_tracking(config)
    LossTotals(recipe)  # The constructor checks the names of the terms and metrics.
    if config.train.micro_batch_tokens and getattr(type(recipe.reader), "measure", None) is Reader.measure:
        say(
            "The recipe's reader defines no `measure`, so train.micro_batch_tokens counts each row as 1 "
            "token."
        )


def open_data(
    config: RunConfig, recipe: Recipe, longest_only: bool = False
) -> tuple[RankDataLoader, dict[Split, Evaluator]]:
    dataloader, held_out = open_dataloaders(config, recipe.reader, longest_only)
    dataloader, evaluator = (
        recipe.adapt_dataloader(dataloader, longest_only),
        recipe.evaluator_class or Evaluator,
    )
    evaluators = {split: evaluator(config, recipe, sets) for split, sets in held_out.items() if sets}
    if config.eval.answers and config.mode == "train":
        evaluators["eval"] = evaluator(config, recipe, held_out["eval"], recipe.open_answers(longest_only))
    if "eval" in evaluators:
        check_metric(config.eval, recipe, evaluators["eval"])
    recipe.check_data(corpora_of(dataloader, *held_out.values()))
    return dataloader, evaluators


def build_trainer(config: RunConfig, recipe: Recipe, longest_only: bool = False) -> Trainer | None:
    """Returns the Trainer, or None if the run has already finished.

    `longest_only` keeps only the longest rows, for a smoke test: a short trial run.
    """
    folder = RunFolder(config.run_dir)
    try:
        return _build_trainer(config, recipe, folder, longest_only)
    except BaseException:
        folder.release()  # A notebook keeps an error's frames, and with them the lock.
        raise


def _build_trainer(
    config: RunConfig, recipe: Recipe, folder: RunFolder, longest_only: bool
) -> Trainer | None:
    precision = building.choose_precision(config)
    check_batch(config, distributed.world_size())
    settings = building.checked_settings(config)
    check_options(config, recipe)
    if config.train.compile:
        with distributed.failing_together():
            check_compiler(distributed.device())
    distributed.run_on_rank0(folder.check_usable)
    if offloads_optimizer(settings):
        say("Preparing DeepSpeed's CPU optimiser. The first time, compiling it takes a minute or two.")
        compile_cpu_optimizer()

    with distributed.slow_stage("opening the data", "load"):
        dataloader, evaluators = open_data(config, recipe, longest_only)
    identity = identify(config, recipe, precision, evaluators)

    commits = _hub_commits(recipe, corpora_of(dataloader, *(each.sets for each in evaluators.values())))
    for name, commit in commits.items():
        say(f"{name} is at commit {commit}.")

    distributed.run_on_rank0(folder.claim)
    if config.debug:
        distributed.run_on_rank0(folder.clear)
    saved, source = store.newest_valid(folder.checkpoints), None
    if saved:
        state, run_id = (
            check_resumable(config, saved, identity, dataloader, evaluators),
            saved.manifest.run_id,
        )
        if is_over(config, state, dataloader.total_steps) and distributed.run_on_rank0(folder.final.exists):
            say(folder.describe_finished(state.step))
            folder.release()
            return None
        say(f"Continuing from step {state.step} of {dataloader.total_steps}.")
    else:
        source = open_pretrained(config, recipe)
        state, run_id = (
            Progress(),
            distributed.run_on_rank0(lambda: folder.start(config, distributed.world_size(), commits)),
        )

    rank_log.open(folder.logs / f"rank-{distributed.rank()}.log")
    trackers = Trackers(config, run_id, state.step if saved else None)
    say(f"{building.describe_layout(config, settings)}, {_describe_batch(config.train, settings)}")
    try:
        with distributed.slow_stage("loading the weights", "load"):
            model = building.build_model(config, recipe, settings)
            train_module = TrainModule(
                config, recipe, building.training_engine(config, recipe, model, settings)
            )
            dataloader.attach(model)
            if saved:
                restore(train_module, saved)
                dataloader.load_files(saved.folder)
                distributed.run_on_rank0(lambda: _rewind(folder, config, saved, commits))
            else:
                start_from(train_module, source, folder)
                seed_rank(config.seed, distributed.rank())
    except BaseException:
        trackers.close(has_failed=True)
        raise
    saver = CheckpointSaver(train_module, dataloader, folder, run_id, identity, saved)
    meter = ThroughputMeter(recipe, model, config.tracking.peak_tflops, bf16=precision == "bf16")
    compiled = CompileCache(config)
    compiled.load()
    return Trainer(
        config, train_module, dataloader, evaluators, folder, saver, trackers, meter, state, compiled
    )


def _hub_commits(recipe: Recipe, corpora: Sequence[Corpus]) -> dict[str, str]:
    """Returns the commit of each model, by its config key, and of each dataset, by its name on the Hub."""
    commits = {key: base.commit for key, base in recipe.bases.items() if base.commit}
    for source in (source for corpus in corpora for source in corpus.sources):
        for name, commit in source.commits.items():
            commits[name if commits.get(name, commit) == commit else f"{name} in source {source.name}"] = (
                commit
            )
    return commits


def _describe_batch(train: TrainSection, settings: Mapping[str, Any]) -> str:
    if train.micro_batch_tokens:
        limits = f"{train.micro_batch_tokens} tokens" + f" and {train.micro_batch_size} rows" * bool(
            train.micro_batch_size
        )
        return f"{train.global_batch_size} rows a step, in micro-batches of up to {limits}"
    # A resumed run's batch may not divide evenly, which leaves some micro-batches short.
    room = "room for " * (settings["train_batch_size"] > train.global_batch_size)
    factors = (
        f"{distributed.world_size()} x {train.micro_batch_size} x {settings['gradient_accumulation_steps']}"
    )
    return f"{train.global_batch_size} rows a step ({room}{factors} accumulated)"


def _rewind(folder: RunFolder, config: RunConfig, saved: SavedCheckpoint, commits: Mapping[str, str]) -> None:
    """Resets the run folder to the checkpoint's step.

    Call this only after the checkpoint has loaded, so that a refused command changes nothing.
    """
    manifest = saved.manifest
    store.set_aside_after(folder.checkpoints, manifest.progress.step)
    folder.resume(
        config, manifest.run_id, manifest.progress.step, manifest.log_lines, distributed.world_size(), commits
    )
