"""Samples and rewards the replies to the stream's prompts, for training and for evaluation."""

import math
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from monet_ds import distributed
from monet_ds.engine.dataloader import RankDataLoader
from monet_ds.engine.totals import Record
from monet_ds.recipes.rl.experience import Prompt, Reply, sampling_rng
from monet_ds.recipes.rl.policy import Policy
from monet_ds.recipes.rl.rewards import Rewarded, Rewards
from monet_ds.utils.errors import UserError

Place = tuple[int, int]
"""A prompt's place is the number of its global batch in the rollout, and its position in that batch."""


class Abandoned(UserError):
    """Ends a rollout on all ranks, because one has seen a request to stop."""


class Tally(defaultdict[str, tuple[float, float]]):
    """Holds a sum and a count for each metric."""

    def __init__(self, *parts: Mapping[str, Sequence[float]]) -> None:
        super().__init__(lambda: (0.0, 0.0))
        for name, (total, count) in (pair for part in parts for pair in part.items()):
            self.add(name, total, count)

    def add(self, name: str, total: float, count: float = 1) -> None:
        self[name] = (self[name][0] + float(total), self[name][1] + float(count))

    def over_all_ranks(self) -> "Tally":
        return Tally(*distributed.all_gather_object(dict(self)))

    def means(self) -> Record:
        means = {name: total / count if count else math.nan for name, (total, count) in sorted(self.items())}
        return {name: mean if math.isfinite(mean) else None for name, mean in means.items()}


class Collected(NamedTuple):
    """Holds this rank's groups by their places, and the metrics of its replies."""

    replies: dict[Place, list[Reply]]
    rewards: dict[Place, Rewarded]
    tally: Tally


def own_prompts(dataloader: RankDataLoader, number: int = 0) -> dict[Place, Prompt]:
    """Returns this rank's prompts of the next global batch. Every rank must call this."""
    if (batch := dataloader.next_global_batch()) is None:
        return {}
    decoded = (prompt for micro_batch in batch._micro_batches for prompt in micro_batch)
    positions = np.concatenate(batch._shares).tolist()
    return {
        (number, position): next(decoded)._replace(row=int(batch._plan.rows[position]), location=location)
        for position, location in zip(positions, batch.locations, strict=True)
        if location not in batch.failures
    }


class Collector:
    def __init__(self, policy: Policy) -> None:
        self.policy, self.rewards = policy, Rewards(policy)

    @property
    def metric_names(self) -> list[str]:
        rewards = (f"reward/{name}" for name in self.policy.settings.rewards)
        return ["reward", *rewards, "reply_tokens", "unfinished", *self.policy.metric_names]

    def collect(
        self,
        model: Any,
        prompts: Mapping[Place, Prompt],
        explores: bool,
        progress: tuple[int, int],
        is_stopping: Callable[[], bool] = lambda: False,
    ) -> Collected:
        """Replies on unsharded weights, with a group if `explores` and else once. Every rank must call this.

        `progress` is the step and the run's length. If a reward fails on any rank, all raise its error.
        """
        with distributed.failing_together():
            replies = self._sample(model, prompts, explores, is_stopping)
            rewarded = self.rewards.of([prompts[place] for place in replies], [*replies.values()], *progress)
        tally = Tally(dict.fromkeys(self.metric_names, (0, 0)), self.policy.measure(model, prompts, replies))
        for group, result in zip(replies.values(), rewarded, strict=True):
            named = {"reward": result.total} | {
                f"reward/{name}": each for name, each in result.values.items()
            }
            for name, values in named.items():
                tally.add(name, np.nansum(values), np.isfinite(values).sum())
            for name, value in result.metrics:
                tally.add(f"reward/logged/{name}", value)
            tally.add("reply_tokens", sum(reply.tokens for reply in group), len(group))
            tally.add("unfinished", sum(not reply.is_finished for reply in group), len(group))
        return Collected(replies, dict(zip(replies, rewarded, strict=True)), tally)

    def _sample(
        self, model: Any, prompts: Mapping[Place, Prompt], explores: bool, is_stopping: Callable[[], bool]
    ) -> dict[Place, list[Reply]]:
        policy, replies = self.policy, dict[Place, list[Reply]]()
        size = policy.settings.group_size if explores else 1
        at_once = max(1, policy.config.generate.batch_size // size)
        places = sorted(prompts, key=lambda place: -policy.prompt_length(prompts[place]))
        for start in range(0, len(places), at_once):
            if is_stopping():
                raise Abandoned
            chosen = places[start : start + at_once]
            rngs = [sampling_rng(prompts[place].seed, reply) for place in chosen for reply in range(size)]
            sampled = policy.sample(model, [prompts[place] for place in chosen], rngs, explores)
            replies |= {place: sampled[n * size : (n + 1) * size] for n, place in enumerate(chosen)}
        return replies

    def rows(self, prompt: Prompt, replies: Sequence[Reply], rewarded: Rewarded) -> list[dict[str, Any]]:
        """Returns a group's replies as the rows of a report."""
        numbers = {"reward": rewarded.total} | {
            f"reward/{name}": each for name, each in rewarded.values.items()
        }
        return [
            {name: values[number] for name, values in rewarded.columns.items() if number < len(values)}
            | {"location": prompt.location, "prompt": self.policy.generator.prompt_text(prompt.fields)}
            | {"text": reply.text, "finished": reply.is_finished}
            | {
                name: None if np.isnan(each[number]) else float(each[number])
                for name, each in numbers.items()
            }
            for number, reply in enumerate(replies)
        ]
