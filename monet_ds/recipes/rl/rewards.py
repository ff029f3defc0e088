"""Computes the rewards of groups of replies. A reply is only ever compared as text, and never executed."""

import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from types import SimpleNamespace
from typing import Any

import numpy as np

from monet_ds.data.conversations.keys import DEFAULT_SYSTEM, PROMPT_SUFFIX
from monet_ds.data.rows import Fields
from monet_ds.generation.generator import Question
from monet_ds.generation.prompts import described
from monet_ds.generation.scoring.matching import judge
from monet_ds.recipes.rl.calling import RewardFunction
from monet_ds.recipes.rl.experience import Prompt, Reply
from monet_ds.recipes.rl.policy import Policy
from monet_ds.utils import activity

_NOT_PASSED = {DEFAULT_SYSTEM, PROMPT_SUFFIX, "prompt", "completion"}
_KEYWORDS = {
    *("prompts", "completions", "completion_ids", "trainer_state"),
    *("log_metric", "log_extra", "step", "run_name"),
}


@dataclass
class Rewarded:
    """Holds what the rewards made of one group."""

    values: dict[str, np.ndarray] = field(default_factory=dict)
    """Each reward has a value for each reply here, or NaN where it does not apply."""
    total: np.ndarray = field(default_factory=lambda: np.empty(0))
    accuracy: float | None = None
    metrics: list[tuple[str, float]] = field(default_factory=list)
    """The user's functions gave these to `log_metric`."""
    columns: dict[str, list[Any]] = field(default_factory=dict)
    """They gave these to `log_extra`."""


class Rewards:
    """Calls each reward on one group at a time, so that no value can depend on the layout."""

    def __init__(self, policy: Policy) -> None:
        self._config, self._settings, self._generator = policy.config, policy.settings, policy.generator
        seconds, pattern = self._settings.reward_seconds, re.compile(self._settings.format, re.DOTALL)
        self._own = [RewardFunction(name, seconds) for name in self._settings.own_rewards]
        # A user's pattern can take any time, so it gets the same limit as their functions.
        self._format = RewardFunction(
            "format", seconds, lambda completions: [bool(pattern.search(text)) for text in completions]
        )
        data = self._config.data_in_use
        sections = [data, *data.train.values(), *data.eval.values(), *data.test.values()]
        self._stored_names = {
            column: name for each in sections for name, column in each.columns.items() if column
        }
        self.columns = sorted({name for each in self._own for name in each.required} - _KEYWORDS)
        """The user's functions ask for these columns."""

    def columns_of(self, fields: Fields) -> Fields:
        """Returns a row's columns. One that `data.columns` has renamed is there under both names."""
        as_stored = {column: fields[name] for column, name in self._stored_names.items() if name in fields}
        return as_stored | {key: value for key, value in fields.items() if key not in _NOT_PASSED}

    def of(
        self, prompts: Sequence[Prompt], groups: Sequence[Sequence[Reply]], step: int, total_steps: int
    ) -> list[Rewarded]:
        """Returns each group's rewards. `step` counts the optimiser steps so far."""
        results, waiting = [], list[tuple[Rewarded, str, Callable[[], np.ndarray]]]()
        for prompt, replies in zip(prompts, groups, strict=True):
            results.append(result := self._shipped(prompt, replies))
            for function in self._own:
                arguments = self._arguments(prompt, replies, result, step, total_steps)
                waiting.append((result, function.name, function.start(arguments, prompt.location)))
        for result, name, values in waiting:
            result.values[name] = values()
        for result in results:
            weighted = np.stack(
                [weight * result.values[name] for name, weight in self._settings.rewards.items()]
            )
            result.total = np.where(np.isnan(weighted).all(0), np.nan, np.nansum(weighted, 0))
        return results

    def _shipped(self, prompt: Prompt, replies: Sequence[Reply]) -> Rewarded:
        result, names = Rewarded(), self._settings.rewards
        if "format" in names:
            texts = [reply.text for reply in replies]
            result.values["format"] = self._format.start({"completions": texts}, prompt.location)()
        if self._settings.needs_answers:
            answers = self._generator.reference_answers(prompt.fields)
            options, is_right = described(Question(prompt.location, prompt.fields)).options, []
            for reply in replies:
                is_right.append(judge(reply.text, answers, options, reply.is_finished).is_correct)
                activity.tick()
            tokens = np.array([reply.tokens for reply in replies], float)
            shortest = tokens[is_right].min(initial=np.inf)
            both = {"accuracy": np.array(is_right, float), "length": (shortest - tokens).clip(max=0)}
            result.values |= {name: values for name, values in both.items() if name in names}
            result.accuracy = float(np.mean(is_right))
        return result

    def _arguments(
        self, prompt: Prompt, replies: Sequence[Reply], result: Rewarded, step: int, total_steps: int
    ) -> Mapping[str, Any]:
        """Returns the keywords that TRL passes, and the two that d1's functions also take."""
        asked, count = self._generator.prompt_as_given(prompt.fields), len(replies)
        is_chat = isinstance(asked, list)
        return {key: [value] * count for key, value in self.columns_of(prompt.fields).items()} | {
            "prompts": [asked] * count,
            "completions": [
                [{"role": "assistant", "content": reply.text}] if is_chat else reply.text for reply in replies
            ],
            "completion_ids": [reply.token_ids[: reply.end] for reply in replies],
            "trainer_state": SimpleNamespace(global_step=step, max_steps=total_steps),
            "log_metric": lambda name, value: result.metrics.append((str(name), float(value))),
            "log_extra": lambda column, values: result.columns.update({str(column): list(values)}),
            "step": step,
            "run_name": self._config.run_dir.name,
        }
