"""Runs the training loop: steps, evaluations, checkpoints and the final test."""

import time
from collections import defaultdict
from contextlib import AbstractContextManager, closing, nullcontext, suppress
from dataclasses import dataclass
from pathlib import Path

from monet_ds import distributed
from monet_ds.config.data import Split
from monet_ds.config.fields import by_dotted_key
from monet_ds.config.schema import RunConfig
from monet_ds.distributed.staging import staged_together
from monet_ds.distributed.stopping import Stopped, StopRequests
from monet_ds.engine.checkpoints import store
from monet_ds.engine.checkpoints.manifest import Progress
from monet_ds.engine.checkpoints.reading import checkpoint_weights
from monet_ds.engine.checkpoints.saving import CheckpointSaver
from monet_ds.engine.compile_cache import CompileCache
from monet_ds.engine.dataloader import LoadingFailed, RankDataLoader
from monet_ds.engine.evaluation import (
    Evaluator,
    NotFinite,
    Scores,
    is_out_of_patience,
    note_evaluation,
    save_rows,
)
from monet_ds.engine.performance import ThroughputMeter, peak_bytes, traced
from monet_ds.engine.run_folder import RunFolder
from monet_ds.engine.totals import Record, prefixed
from monet_ds.engine.tracking import StepLog, Trackers
from monet_ds.engine.train_module import StepResult, TrainModule
from monet_ds.engine.weights import load_weights, open_on_rank0
from monet_ds.models.weights import check_gathered
from monet_ds.utils import activity
from monet_ds.utils.errors import TrainingError, UserError
from monet_ds.utils.files import writing
from monet_ds.utils.progress import progress, say

_MAX_HIGH_LOSS_STEPS = 10


def is_over(config: RunConfig, state: Progress, total_steps: int) -> bool:
    return state.step >= total_steps or is_out_of_patience(config.eval, state)


def _progress_note(record: Record) -> str:
    loss, reward = record["train/loss"], record.get("train/reward")
    note = "no update" if loss is None else f"loss {loss:.4f}"
    return note if reward is None else f"{note}  reward {reward:.4f}"


@dataclass
class Trainer:
    """Holds the parts of a run and drives them. `setup.build_trainer` creates it."""

    config: RunConfig
    train_module: TrainModule
    dataloader: RankDataLoader
    evaluators: dict[Split, Evaluator]
    folder: RunFolder
    saver: CheckpointSaver
    trackers: Trackers
    meter: ThroughputMeter
    state: Progress
    compiled: CompileCache

    def __post_init__(self) -> None:
        self.stops = StopRequests(self.folder.stop_file)
        self.log = StepLog(self.folder, self.trackers)
        self._steps_above_max_loss, self._has_warned = 0, False
        self._history: dict[str, list[float]] = defaultdict(list)
        """This holds each metric's values in the evaluations so far, also those before a restart."""
        for record in self.folder.held_out_records() if distributed.rank() == 0 else ():
            self._remember(record)

    def save(self) -> Path:
        self.log.flush()
        return self.saver.save(self.state)

    def run(self) -> str | None:
        """Trains until the run ends or is asked to stop, and returns the reason for any such stop.

        It then closes the trackers and the run folder.
        """
        has_failed = True
        with self.stops.listening():
            try:
                reason, has_failed = self._run_until_stopped(), False
                return reason
            finally:
                # Only a failed run has a record left to flush, and an error here must not hide its failure.
                with suppress(Exception):
                    self.log.flush()
                self.trackers.close(has_failed)
                self.folder.release()

    def run_to_end(self) -> None:
        """Trains to the end and saves the final weights. Raises Stopped on a request to stop."""
        with activity.stage("between steps", "step"):
            self._train()
        with distributed.slow_stage("saving the final weights", "save"):
            self._finish()

    def _run_until_stopped(self) -> str | None:
        first_step, stop_reason = self.state.step, None
        try:
            self.run_to_end()
        except Stopped as reason:
            say(f"Stopping after step {self.state.step}, for {reason}.")
            path = self.save()
            say(f"The run is saved in {path}. The same command continues it.")
            self.stops.ask_to_be_requeued(reason, has_advanced=self.state.step > first_step)
            stop_reason = str(reason)
        except LoadingFailed as error:
            if self.state.step > first_step and self._is_healthy():
                error.args = (
                    f"{error}\nThe run is saved in {self.save()}. The same command then continues it.",
                )
            raise
        self.stops.remove_stop_file()
        return stop_reason

    def _train(self) -> None:
        state, total = self.state, self.dataloader.total_steps
        self.train_module.engine.train()
        self._evaluate_and_save()
        with closing(self.dataloader), progress("step", total, lines=10, start=state.step) as show:
            # The total falls if a batch comes to nothing, and the rows have an end.
            while not is_over(self.config, state, self.dataloader.total_steps):
                self.stops.check()
                with activity.stage(f"step {state.step + 1}", "step"):
                    if self.dataloader.prepare(self.stops.is_seen):
                        show(state.step + 1, _progress_note(self.step()))
                self._evaluate_and_save()
        if state.step < self.dataloader.total_steps:
            settings = self.config.eval
            say(f"Stopping early: {settings.metric} has not improved in {settings.patience} evaluations.")

    def step(self) -> Record:
        step = self.state.step + 1
        self._set_step(step)
        is_traced = step in self.config.tracking.profile_steps
        with traced(self.folder.path / "traces" / f"step-{step}.json") if is_traced else nullcontext():
            started = time.perf_counter()
            if batches := self.dataloader.next():
                result = self.train_module.step(batches, step, self.dataloader.total_steps)
            # No row could be decoded. Skip the step, or momentum and weight decay would move the weights.
            else:
                peak = distributed.all_reduce_max(peak_bytes())
                result = StepResult({"train/loss": None, "train/grad_norm": None}, peak)
            speed = self.meter.measure(
                self.dataloader.lengths, time.perf_counter() - started, result.peak_bytes, result.flops
            )
        record = {"step": step, **result.record, **prefixed("train", speed), **self.dataloader.metrics()}
        self.log.write(record, result.deferred)
        self.log.write_replies(step, self.dataloader.take_replies())
        self.state.step = step
        self.compiled.save_if_grown()
        if result.problem:
            self._note_skip(result)
        elif batches:
            self.state.updates, self.state.skipped_in_a_row = self.state.updates + 1, 0
            self._watch_loss(record["train/loss"])
        return record

    def _watch_loss(self, loss: float | None) -> None:
        """Ends the run if the loss stays above `train.max_loss` for too many steps."""
        limit = self.config.train.max_loss
        is_above = limit is not None and loss is not None and loss > limit
        self._steps_above_max_loss = self._steps_above_max_loss + 1 if is_above else 0
        if self._steps_above_max_loss == _MAX_HIGH_LOSS_STEPS:
            raise TrainingError(
                f"The loss has been above train.max_loss = {limit:g} for {_MAX_HIGH_LOSS_STEPS} steps, and "
                f"is {loss:.4g} at step {self.state.step}. Raise that limit, or lower optimizer.lr, "
                "which needs checkpoint.allow_changes=true."
            )

    def _note_skip(self, result: StepResult) -> None:
        self.state.skipped_in_a_row += 1
        rows = self.dataloader.name_rows([self.dataloader.own_rows[number] for number in result.suspects])
        limit = self.config.train.max_skipped_steps
        if self.state.skipped_in_a_row > limit:
            raise TrainingError(
                f"{result.problem}, so more than train.max_skipped_steps = {limit} steps in a row failed. "
                f"Lower optimizer.lr, with checkpoint.allow_changes=true, or look at its rows: {rows}."
            )
        say(f"{result.problem}, so its update is skipped. Rows: {rows}.")

    def _evaluate_and_save(self) -> None:
        state = self.state
        if "eval" in self.evaluators and self._is_evaluation_due():
            self._evaluate()
        is_best = state.best is not None and state.best.step == state.step
        if is_best or (self._is_healthy() and self.saver.is_due(state.step)):
            self.save()

    def _is_healthy(self) -> bool:
        """Returns false if the loss is too high or not finite. Saving would then prune good checkpoints."""
        return not (self.state.skipped_in_a_row or self._steps_above_max_loss)

    def _is_evaluation_due(self) -> bool:
        state, every, epochs = self.state, self.config.train.eval_every, self.config.train.eval_every_epochs
        return state.evaluated_step != state.step and bool(
            state.step in (0, self.dataloader.total_steps)
            or (every and state.step % every == 0)
            or (epochs and self.dataloader.epochs_done // epochs > state.evaluated_epoch // epochs)
        )

    def _evaluate(self) -> None:
        state = self.state
        self.log.flush()
        with self._evaluation_weights():
            scores = self._score("eval", state.step)
        record = prefixed("eval", scores.metrics)
        if state.step >= self.config.first_comparable_step(self.dataloader.total_steps):
            note_evaluation(self.config.eval, state, scores.metrics)
        if state.best:
            record |= {"best/step": state.best.step, "best/value": state.best.value}
        self.log.write({"step": state.step, **record})
        state.evaluated_step, state.evaluated_epoch = state.step, self.dataloader.epochs_done
        say(f"held-out at step {state.step}: {scores.summary()}")
        self._remember(record)
        # A warning is shown when it first holds, and again at the end.
        warnings = self.config.warnings_from(by_dotted_key(self.config.model_dump()), self._history)
        if not self._has_warned or is_over(self.config, state, self.dataloader.total_steps):
            for warning in warnings:
                say(f"Warning: {warning}")
        self._has_warned = bool(warnings)

    def _remember(self, record: Record) -> None:
        for key, value in record.items():
            if value is not None:
                self._history[key].append(value)

    def _set_step(self, step: int) -> None:
        self.train_module.recipe.set_step(step, self.dataloader.total_steps)

    def _finish(self) -> None:
        """Saves the final weights and runs the test.

        `final/` gets its name last, so its presence marks the run as finished.
        """
        self.save()
        self._set_step(self.state.step)
        with staged_together(self.folder.final) as partial:
            with self._evaluation_weights(), writing(f"to {partial}"):
                self.train_module.recipe.save(self.train_module.model, partial)
            distributed.barrier_with_polling()
            distributed.run_on_rank0(lambda: check_gathered(partial, self.train_module.model))
            if "test" in self.evaluators:
                self._test()
        say(f"Trained weights: {self.folder.final}\nMetrics: {self.folder.metrics}")
        if (best := self.state.best) and best.step != self.state.step:
            say(f"The best {self.config.eval.metric} was {best.value:.4f}, at step {best.step}.")
            say(f"For those weights: monet-ds export {self.folder.path} OUT")

    def _test(self) -> None:
        with distributed.slow_stage("loading the best weights", "load"):
            step = self._load_best()
        with self._evaluation_weights() if step == self.state.step else nullcontext():
            scores = self._score("test", step)
        self.log.write({"step": self.state.step, "test/step": step, **prefixed("test", scores.metrics)})
        say(f"test of step {step}: {scores.summary()}")

    def _load_best(self) -> int:
        """Loads the best weights if possible, and returns the step of the weights that the model then has."""
        best, last = self.state.best, self.state.step
        if best is None or best.step == last:
            return last
        try:
            saved = store.choose(self.folder.checkpoints, str(best.step))
            weights = open_on_rank0(lambda: checkpoint_weights(saved, self.config.evaluates_ema))
        except UserError as error:
            say(f"The best weights cannot be read, so the last ones are tested. {error}")
            return last
        load_weights(self.train_module.model, weights, self.train_module.masters)
        return best.step

    def _score(self, split: Split, step: int) -> Scores:
        self._set_step(step)
        try:
            scores = self.evaluators[split].score(self.train_module.module, self.stops.check)
        except NotFinite as error:
            remedy = "Lower optimizer.lr, or look at those rows." if step else "Check those rows and weights."
            raise TrainingError(f"Step {step}: {error} {remedy}") from error
        scored = {"step": step, "ema": self.config.evaluates_ema}
        save_rows(self.folder, f"{split}-step-{step}", scored, scores, replace=True)
        return scores

    def _evaluation_weights(self) -> AbstractContextManager[None]:
        """Returns a context in which the model has the weights to evaluate: the EMA, if so configured."""
        ema = self.train_module.ema
        return (
            ema.applied(restore_on=(Stopped, LoadingFailed))
            if ema and ema.settings.evaluate
            else nullcontext()
        )
