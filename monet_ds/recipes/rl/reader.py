"""Reads rows as prompts, in every form that `generate` reads."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np

from monet_ds.data.columns import absent_column
from monet_ds.data.conversations.keys import PROMPT_SUFFIX
from monet_ds.data.notes import IMAGE_ADVICE, Advice, key_in
from monet_ds.data.reader import Span
from monet_ds.data.rows import Fields, Measure
from monet_ds.data.text import too_long
from monet_ds.generation.prompts import with_system
from monet_ds.recipes.rl.experience import Prompt
from monet_ds.recipes.rl.policy import Policy
from monet_ds.recipes.rl.rewards import Rewards
from monet_ds.utils.hashing import code_digest, digest


def _absent(column: str) -> str:
    return f"{absent_column(column)}, for which a reward gets None"


class PromptReader:
    """Implements `RowReader`. Its micro-batches are lists of prompts, which have yet to be replied to."""

    def __init__(self, policy: Policy, rewards: Rewards, reads_images: bool) -> None:
        self._policy, self._generator, self.reads_images = policy, policy.generator, reads_images
        self._config = config = policy.config
        self._rewards, self._longest_group = rewards, [policy.longest_reply()] * config.rl.group_size
        self.advice = IMAGE_ADVICE | {
            _absent(column): Advice(
                f"A reward takes the argument '{column}', but no row has that column.", True
            )
            for column in rewards.columns
        }
        self.fingerprint = digest(
            code_digest(Path(__file__).parent),
            self._generator.fingerprint,
            [config.generate.system, config.rl.prompt_suffix, config.data.max_length],
            [config.rl.needs_answers, bool(config.rl.own_rewards), rewards.columns],
            [policy.count_tokens(length, self._longest_group) for length in (1, 1000)],
        )

    def measure(self, fields: Fields) -> Measure:
        """Measures a row by the most tokens that its group can train on."""
        fields, settings = self._prepared(fields), self._config.rl
        length, files, notes = self._generator.measure(fields)
        if length > self._config.data.max_length:
            raise too_long(self._config.data.max_length)
        if settings.needs_answers:
            self._generator.reference_answers(fields)  # This raises BrokenRow if the row has no answer.
        if settings.own_rewards:  # They get every column.
            notes = [note for note in notes if not key_in(note)]
            columns = self._rewards.columns_of(fields)
            notes += [_absent(column) for column in self._rewards.columns if column not in columns]
        return Measure(self._policy.count_tokens(length, self._longest_group), files, notes)

    def decode(self, fields: Fields, rng: np.random.Generator) -> Prompt:
        return self.load(fields, int(rng.integers(2**63)))

    def load(self, fields: Fields, seed: int) -> Prompt:
        fields = self._prepared(fields)
        return Prompt(fields, self._generator.load(fields), seed)

    def collate(self, samples: Sequence[Prompt]) -> list[Prompt]:
        return list(samples)

    def preview(self, sample: Prompt) -> Sequence[Span]:
        return self._policy.preview(sample)

    def _prepared(self, fields: Fields) -> Fields:
        suffix = {PROMPT_SUFFIX: text} if (text := self._config.rl.prompt_suffix) else {}
        return self._generator.prepare_row(with_system(fields | suffix, self._config.generate.system), True)
