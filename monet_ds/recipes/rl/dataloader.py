"""Turns the stream's prompts into steps: it makes a rollout, and hands out its batches pass after pass."""

import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, Literal

import numpy as np
import torch
from peft.tuners.lora import LoraLayer
from pydantic import BaseModel
from torch import Tensor, nn

from monet_ds import distributed
from monet_ds.data.index.fetch import RowFetcher
from monet_ds.data.order.planner import Planner
from monet_ds.data.rows import BrokenRow
from monet_ds.data.stream import Stream
from monet_ds.data.tensors import to_device
from monet_ds.distributed.zero.unsharded import has_quantised_shards, snapshot, unsharded_copy
from monet_ds.engine.building import choose_precision
from monet_ds.engine.dataloader import LoadingFailed, RankDataLoader
from monet_ds.engine.totals import prefixed
from monet_ds.models.modes import inference
from monet_ds.recipes.rl.collecting import Abandoned, Collected, Collector, Place, Tally, own_prompts
from monet_ds.recipes.rl.experience import Group, Prompt, joined_scores, score_key
from monet_ds.recipes.rl.objective import advantages
from monet_ds.recipes.rl.policy import Pair, RlBatch
from monet_ds.recipes.rl.reader import PromptReader
from monet_ds.utils import activity
from monet_ds.utils.errors import TrainingError, UserError
from monet_ds.utils.hashing import digest
from monet_ds.utils.progress import say

EXPERIENCE_FILE, FORMAT_VERSION = "experience.pt", 1
_LOGGED_PROMPTS, _LOGGED_REPLIES = 3, 2


class State(BaseModel):
    """Holds what a checkpoint's manifest stores of the rollouts. This is a stored format."""

    version: Literal[1] = 1
    steps: int = 0
    rollouts: int = 0
    skipped: int = 0
    skipped_in_a_row: int = 0
    queue: list[tuple[int, int]] = []
    """Each step that is left of the rollout has the number of its batch here, and of its pass."""
    settings: str = ""
    """This is a hash of the settings under which the rollout was made."""
    unlogged: dict[str, tuple[float, float]] = {}
    """These are the sums and counts of the rollouts that gave no step."""
    metrics: dict[str, float | None] = {}


class ExperienceLoader(RankDataLoader):
    """Gives each step its micro-batches of groups. The usable groups are shared out anew, by their tokens."""

    def __init__(
        self, prompts: RankDataLoader, collector: Collector, reader: PromptReader, keeps_all: bool
    ) -> None:
        """With `keeps_all`, no group is filtered out, as a trial of the longest rows needs."""
        self._collector, self._policy, self._reader = collector, collector.policy, reader
        self._config, self._settings, self._keeps_all = self._policy.config, self._policy.settings, keeps_all
        planner = prompts.stream.planner
        if self._config.train.max_steps:  # Any number of batches may be skipped, so the stream gets no limit.
            schedule = replace(planner.schedule, epochs=None, steps=None)
            planner = Planner(planner.corpus, planner.settings, schedule)
        super().__init__(Stream(planner, prompts.stream.loader))
        self._model: Any = None
        self._reference: dict[Any, Tensor] = {}
        self._start_anew()

    def _start_anew(self) -> None:
        self._state, self._experience, self._prompts = State(), list[list[Group]](), dict[int, Prompt]()
        self._step_groups, self._replies = list[Group](), list[dict[str, Any]]()
        self._unlogged_seconds = self._step_seconds = self.generation_seconds_a_step = 0.0

    @property
    def total_steps(self) -> int:
        """Returns the run's length if no further batch is skipped."""
        limit, left = self._config.train.max_steps, self._batches_left()
        if left is None:
            return limit
        steps = self._state.steps + len(self._state.queue) + left * self._settings.passes
        return min(steps, limit or steps)

    @property
    def lengths(self) -> list[int]:
        return [group.tokens for group in self._step_groups]

    def attach(self, model: nn.Module) -> None:
        """Keeps the trained weights' starting values on the host. Adapters start at 0, and need none."""
        if has_quantised_shards(model):
            raise UserError("rl samples on gathered weights, so ZeRO-3 must not quantise its shards.")
        self._model, layers = model, [each for each in model.modules() if isinstance(each, LoraLayer)]
        down = {weight for layer in layers for weight in layer.lora_A.parameters()}
        up = {weight for layer in layers for weight in layer.lora_B.parameters()}
        trained = (weight for weight in model.parameters() if weight.requires_grad and weight not in down)
        self._reference = {each: snapshot(each, each in up) for each in trained if self._settings.kl_weight}

    def prepare(self, is_stopping: Callable[[], bool] = lambda: False) -> bool:
        if self._state.queue:
            return True
        started, position = time.perf_counter(), self.stream.position
        try:
            self._roll_out(is_stopping)
        except UserError as error:
            # The run can still be saved, and then makes this rollout again.
            self.close()
            self.stream.position = position
            if isinstance(error, Abandoned):
                return False
            raise LoadingFailed.caused_by(error) from error
        self._unlogged_seconds += time.perf_counter() - started
        self.generation_seconds_a_step = self._unlogged_seconds / max(1, len(self._state.queue))
        return bool(self._state.queue)

    def next(self) -> list[Any]:
        while not self.prepare():
            if self._batches_left() == 0:
                return []
        number, pass_number = self._state.queue[0]
        self._step_groups, draw = self._experience[number], pass_number * self._policy.redraws
        shares = self._own_shares(self._step_groups)
        batches = [self._batch(pairs, draw) for pairs in shares]
        self._rows = np.array([group.row for group in self._step_groups])
        self.own_rows = [np.array([group.row for _, group in pairs], np.int64) for pairs in shares]
        self._step_seconds, self._unlogged_seconds = self._unlogged_seconds, 0.0
        self._state.steps, self._state.queue = self._state.steps + 1, self._state.queue[1:]
        return batches

    def metrics(self) -> dict[str, Any]:
        own = {"skipped_batches": self._state.skipped, "rollout_seconds": self._step_seconds}
        return prefixed("train", self._state.metrics | own) | super().metrics()

    def take_replies(self) -> list[dict[str, Any]]:
        replies, self._replies = self._replies, []
        return replies

    def state_dict(self) -> dict[str, Any]:
        return super().state_dict() | {"rl": self._state.model_dump(mode="json")}

    def load_state_dict(self, state: Mapping[str, Any]) -> list[str]:
        has_other_rows = bool(self.changes_since(state))
        notes = super().load_state_dict(state)
        if "rl" not in state:  # The caller refuses such a change.
            return notes
        if state["rl"].get("version") != FORMAT_VERSION:
            raise UserError(
                "The checkpoint's rollout has a version unknown to this release. Upgrade monet-ds."
            )
        self._state = State.model_validate(state["rl"] | {"skipped_in_a_row": 0})
        if self._state.queue and (has_other_rows or self._state.settings != self._settings_digest()):
            notes.append(
                f"The rollout's remaining {len(self._state.queue)} steps are dropped for a new rollout."
            )
            self._state.queue = []
        return notes

    def files_to_save(self) -> dict[str, Any]:
        if not self._state.queue:
            return {}
        batches = [[group.as_plain() for group in groups] for groups in self._experience]
        return {EXPERIENCE_FILE: {"version": FORMAT_VERSION, "batches": batches}}

    def load_files(self, folder: Path) -> None:
        if self._state.queue:
            stored = torch.load(folder / EXPERIENCE_FILE, weights_only=True)["batches"]
            self._experience = [list(map(Group.from_plain, groups)) for groups in stored]

    def rewind(self) -> None:
        super().rewind()
        self._start_anew()

    def _batches_left(self) -> int | None:
        total = self.stream.planner.total_steps(self.stream.position)
        return None if total is None else total - self.stream.position.steps

    def _settings_digest(self) -> str:
        """Hashes the settings that decide what a stored rollout means."""
        settings = self._config.model_dump(mode="json", include={"rl", "generate", "latent", "llada", "lora"})
        for section, _, name in (key.partition(".") for key in self._config.recipe_free_keys()):
            settings.get(section, {}).pop(name, None)
        return digest(settings, choose_precision(self._config))

    def _roll_out(self, is_stopping: Callable[[], bool]) -> None:
        """Samples and scores the next batches. The state changes only once that has succeeded."""
        settings, state, total_steps = self._settings, self._state, self.total_steps
        count = min(settings.batches, self._batches_left() or settings.batches)
        prompts = {
            place: each for number in range(count) for place, each in own_prompts(self, number).items()
        }
        self._prompts = {prompt.seed: prompt for prompt in prompts.values()}
        with unsharded_copy(self._model) as model, inference(model):
            collected = self._collector.collect(model, prompts, True, (state.steps, total_steps), is_stopping)
            batches = self._usable_batches(prompts, collected, count)
            tally = Tally(state.unlogged, collected.tally.over_all_ranks())
            in_a_row = 0 if batches else state.skipped_in_a_row + count
            if in_a_row > settings.max_skipped_batches:
                raise _stall(
                    f"{in_a_row} batches in a row", ", which is more than rl.max_skipped_batches", tally
                )
            if not (batches or state.steps) and self._batches_left() == 0:
                raise _stall("All of the run's batches", "", tally)
            self._score(model, batches, is_reference=False)
        if batches and settings.kl_weight:
            with unsharded_copy(self._model, snapshots=self._reference) as model, inference(model):
                self._score(model, batches, is_reference=True)

        if len(batches) < count and not state.skipped:
            say("A batch has no usable group, and is skipped. train/skipped_batches counts all such batches.")
        if not batches and self._batches_left() == 0:  # No step is left to log the count.
            say(f"The rows have ended. In all, {state.skipped + count} batches were skipped.")
        if batches and state.rollouts % settings.log_replies_every == 0:
            self._replies = self._first_replies(prompts, collected)
        self._experience = batches
        self._state = State(
            steps=state.steps,
            rollouts=state.rollouts + bool(batches),
            skipped=state.skipped + count - len(batches),
            skipped_in_a_row=in_a_row,
            queue=[(number, each) for each in range(settings.passes) for number in range(len(batches))],
            settings=self._settings_digest(),
            unlogged={} if batches else dict(tally),
            metrics=tally.means(),
        )

    def _usable_batches(
        self, prompts: Mapping[Place, Prompt], collected: Collected, count: int
    ) -> list[list[Group]]:
        """Returns all ranks' usable groups, by batch. Batches without any are left out."""
        settings, policy, own = self._settings, self._policy, {}
        for place, replies in collected.replies.items():
            prompt, (rewards, accuracy) = (
                prompts[place],
                (collected.rewards[place].total, collected.rewards[place].accuracy),
            )
            is_usable = not settings.filter or len(np.unique(rewards[~np.isnan(rewards)])) > 1
            is_usable &= not settings.max_accuracy or 0 < (accuracy or 0) <= settings.max_accuracy
            collected.tally.add("usable_groups", is_usable)
            if is_usable or self._keeps_all:
                for reply, advantage in zip(replies, advantages(rewards, settings.advantage), strict=True):
                    reply.advantage = float(advantage)
                tokens = policy.count_tokens(policy.prompt_length(prompt), replies)
                own[place] = Group(prompt.row, prompt.seed, tokens, replies)
        groups = {
            place: group for part in distributed.all_gather_object(own) for place, group in part.items()
        }
        batches = (
            [groups[place] for place in sorted(groups) if place[0] == number] for number in range(count)
        )
        return list(filter(None, batches))

    def _score(self, model: Any, batches: Sequence[Sequence[Group]], is_reference: bool) -> None:
        """Stores a model's scores in the replies, on all ranks, for every pass that needs them."""
        policy, passes, own = self._policy, self._settings.passes, dict[int, list[Any]]()
        for number, groups in enumerate(batches):
            # The rollout's first step has the sampling weights, so its own scores are the old ones.
            skips_first = not (is_reference or number) and (policy.redraws or passes == 1)
            draws = range(skips_first, passes if policy.redraws else 1)
            for pairs in filter(None, self._own_shares(groups) if draws else ()):
                for draw in draws:
                    inputs = policy.collate(pairs, draw)
                    scores = policy.score(model, to_device(inputs, distributed.device()), is_reference)
                    parts = {
                        name: each.cpu().split(list(inputs.sizes[name])) for name, each in scores.items()
                    }
                    for index, reply in enumerate(inputs.replies):
                        reply.scores[score_key(is_reference, draw)] = {
                            name: each[index].clone() for name, each in parts.items()
                        }
                    activity.tick()
                own |= {group.seed: [reply.scores for reply in group.replies] for _, group in pairs}
        distributed.barrier_with_polling()
        scored = {seed: each for part in distributed.all_gather_object(own) for seed, each in part.items()}
        for group in (group for groups in batches for group in groups if group.seed in scored):
            for reply, reply_scores in zip(group.replies, scored[group.seed], strict=True):
                reply.scores = reply_scores

    def _own_shares(self, groups: Sequence[Group]) -> list[list[Pair]]:
        """Returns the groups of each of this rank's micro-batches, with their prompts."""
        loader, lengths = self.stream.loader, np.array([group.tokens for group in groups])
        shares = loader.micro_batching.assign_to_ranks(lengths, loader.rank, loader.world_size)
        return [[(self._prompt_of(groups[number]), groups[number]) for number in share] for share in shares]

    def _prompt_of(self, group: Group) -> Prompt:
        """Returns a group's prompt. It is decoded here if another rank, or an earlier start, sampled it."""
        if group.seed not in self._prompts:
            rows = np.array([group.row])
            try:
                self._prompts[group.seed] = self._reader.load(
                    RowFetcher(self.corpus.index).parsed(rows)[0], group.seed
                )
            except BrokenRow as error:  # Only this rank knows, so the others cannot help to save the run.
                raise OSError(f"{self.locations(rows)[0]} can no longer be read: {error}.") from error
        return self._prompts[group.seed]

    def _batch(self, pairs: Sequence[Pair], draw: int) -> RlBatch:
        inputs = self._policy.collate(pairs, draw)
        old, reference = (joined_scores(inputs.replies, score_key(each, draw)) for each in (False, True))
        return RlBatch(inputs, old, reference, dict.fromkeys(self._policy.term_weights, inputs.actions))

    def _first_replies(self, prompts: Mapping[Place, Prompt], collected: Collected) -> list[dict[str, Any]]:
        """Returns a few replies to the rollout's first prompts, whichever ranks sampled them."""
        own = {
            place: self._collector.rows(prompts[place], collected.replies[place], collected.rewards[place])
            for place in sorted(prompts)[:_LOGGED_PROMPTS]
        }
        rows = {place: each for part in distributed.all_gather_object(own) for place, each in part.items()}
        return [row for place in sorted(rows)[:_LOGGED_PROMPTS] for row in rows[place][:_LOGGED_REPLIES]]


def _stall(batches: str, limit: str, tally: Tally) -> TrainingError:
    means = tally.means()
    shown = ", ".join(
        f"{name} {means[name]:.3g}"
        for name in means
        if name.startswith("reward/") and means[name] is not None
    )
    return TrainingError(
        f"{batches} had no usable group{limit}. Their means were: {shown or 'none'}, and "
        f"{means['unfinished'] or 0:.0%} of the replies were cut off. A group is usable if its rewards "
        "differ, and it is within any rl.max_accuracy. The questions may be too hard or too easy, or "
        "rl.temperature or rl.group_size too low."
    )
