"""Samples and scores a masked-diffusion model's replies, for reinforcement learning.

A reply's exact probability sums over all orders of unmasking, so it is estimated. ESPO (arXiv:2512.03759)
takes the reply as one action, with the bound that SFT trains. diffu-GRPO (arXiv:2504.12216) takes each token
as an action, predicted from a fully masked reply.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from monet_ds.data.reader import Span
from monet_ds.distributed.zero.parameters import full_shape
from monet_ds.engine.recipe import Backprop, Loss
from monet_ds.models.footprint import kv_cache_bytes
from monet_ds.models.token_spans import Blocks
from monet_ds.models.trainable import TrainableModel
from monet_ds.recipes.llada.batch import packed_length
from monet_ds.recipes.llada.noising import NoisedRow
from monet_ds.recipes.llada.recipe import LladaRecipe
from monet_ds.recipes.llada.sampler import read_replies, unmask
from monet_ds.recipes.rl.experience import Prompt, Reply, Scores, masking_rng
from monet_ds.recipes.rl.objective import clipped_surrogate, k3
from monet_ds.recipes.rl.policy import Inputs, Pair, Policy, RlBatch, RowCost
from monet_ds.utils import activity
from monet_ds.utils.errors import UserError
from monet_kernels.loss.matmul import Sampling

_LOG_PROBS = "log_probs"
_SAMPLER_BYTES_A_LOGIT = 16


@dataclass(frozen=True)
class MaskedReplies(Inputs):
    input_ids: Tensor
    lengths: np.ndarray
    blocks: Blocks | None
    advantages: Tensor
    """Each action has its reply's advantage here."""


def espo_weights(length: int, draws: int, rng: np.random.Generator) -> Iterator[np.ndarray]:
    """Yields each masked copy's weights, under which its log-probabilities add up to the estimate.

    A draw masks a uniform number of the positions, and then the others. A copy without masks is left out.
    """
    for _ in range(draws):
        count = rng.integers(length + 1)
        is_drawn = rng.permutation(length) < count
        for is_masked in filter(np.any, (is_drawn, ~is_drawn)):
            yield is_masked * (length + 1) / (2 * draws * is_masked.sum())


def espo_terms(current: Tensor, old: Tensor, reference: Tensor, length: int) -> tuple[Tensor, Tensor]:
    """Returns the log-ratios and the KL estimates of whole replies, from three models' estimates."""
    return (current - old) / length, (current - reference).square() / (2 * length)


class DiffusionPolicy(Policy):
    recipe: LladaRecipe
    redraws = True

    def __init__(self, recipe: LladaRecipe) -> None:
        super().__init__(recipe)
        self._reader, self.generator = recipe.reader, recipe.build_generator(Path())
        self._generate, self._is_espo = self.config.generate.for_max_tokens(), self.settings.method == "espo"
        self._block_length = self._reader.scheme.block_length
        if self._block_length and self._generate.block_length not in (None, self._block_length):
            raise UserError(
                f"The model attends in blocks of {self._block_length}, and rl scores its replies so. Remove "
                "generate.block_length."
            )
        spare_rows = range(len(self._reader.tokenizer), recipe.plan.skeleton.model.config.vocab_size)
        never_sampled = (self._reader.mask_id, *spare_rows, *self._reader.end_ids[: self._generate.ban_eos])
        self._sampling = Sampling(suppressed=never_sampled)

    def sample(
        self, model: Any, prompts: Sequence[Prompt], rngs: Sequence[np.random.Generator], explores: bool
    ) -> list[Reply]:
        settings = self._generate.model_copy(
            update={"temperature": self.settings.temperature} if explores else {}
        )
        prefixes = [prompt.inputs.prefix for prompt in prompts]
        # ESPO scores all positions, also those after a reply's end.
        steps = unmask(
            self.recipe.denoiser(model), prefixes, settings, rngs, not (explores and self._is_espo)
        )
        for replies in steps:  # noqa: B007 (the last step's are wanted)
            activity.tick()
        return list(map(self._as_reply, read_replies(replies)))

    def _as_reply(self, token_ids: list[int]) -> Reply:
        ends = (number for number, token in enumerate(token_ids) if token in self._reader.end_ids)
        tokens = next(ends, len(token_ids))
        is_finished = tokens < len(token_ids)
        text = self._reader.tokenizer.decode(token_ids[:tokens], clean_up_tokenization_spaces=False)
        return Reply(token_ids, tokens + is_finished, tokens, text, is_finished)

    def longest_reply(self) -> Reply:
        length = self._generate.length
        return Reply([self._reader.eos_id] * length, length, length, "", False)

    def prompt_length(self, prompt: Prompt) -> int:
        return len(prompt.inputs.prefix)

    def count_tokens(self, prompt_length: int, replies: Sequence[Reply]) -> int:
        length = prompt_length + self._generate.length
        length += -length % (self._block_length or 1)
        copies = 2 * self.settings.draws if self._is_espo else 1
        return len(replies) * packed_length(length, prompt_length, self._block_length, copies)

    def collate(self, pairs: Sequence[Pair], draw: int) -> MaskedReplies:
        replies = tuple(reply for _, group in pairs for reply in group.replies)
        rows = [
            row
            for prompt, group in pairs
            for number, reply in enumerate(group.replies)
            for row in self._masked_copies(prompt, reply, masking_rng(group.seed, number, draw))
        ]
        batch, sizes = self._reader.collate(rows), [1 if self._is_espo else reply.end for reply in replies]
        advantages = np.repeat([reply.advantage for reply in replies], sizes).astype(np.float32)
        return MaskedReplies(
            *(replies, {_LOG_PROBS: sizes}, sum(sizes), batch.targets),
            *(batch.input_ids, batch.lengths, batch.blocks, torch.from_numpy(advantages)),
        )

    def _masked_copies(self, prompt: Prompt, reply: Reply, rng: np.random.Generator) -> Iterator[NoisedRow]:
        mask_id, length = self._reader.mask_id, self._generate.length
        prefix, tokens = np.array(prompt.inputs.prefix, np.int64), np.array(reply.token_ids)
        if self._is_espo:
            copies = list(espo_weights(length, self.settings.draws, rng))
        else:
            prefix[rng.random(len(prefix)) < self.settings.prompt_mask_rate] = mask_id
            tokens[reply.end :], copies = mask_id, [np.arange(length) < reply.end]
        # Masks fill a block model's last block, as they do in sampling.
        filler = -(len(prefix) + length) % (self._block_length or 1)
        token_ids = torch.from_numpy(np.concatenate([prefix, tokens, np.full(filler, mask_id)]))
        for number, weights in enumerate(copies):
            padded = np.pad(weights, (len(prefix), filler)).astype(np.float32)
            yield NoisedRow(token_ids, torch.from_numpy(padded), 0, len(prefix), is_complement=number > 0)

    def score(self, model: TrainableModel, inputs: MaskedReplies, is_reference: bool) -> Scores:
        states = model.hidden_states(inputs.input_ids, inputs.lengths, inputs.blocks)
        log_probs = model.head(states, targets=inputs.targets, sampling=self._sampling)
        if self._is_espo:  # Each draw masks every position once.
            targets_a_reply = self.settings.draws * self._generate.length
            log_probs = (log_probs * inputs.targets.weights).view(-1, targets_a_reply).sum(1)
        return {_LOG_PROBS: log_probs}

    def loss(self, model: TrainableModel, batch: RlBatch, backprop: Backprop) -> Loss:
        settings, length = self.settings, self._generate.length
        current = self.score(model, batch.inputs, is_reference=False)[_LOG_PROBS]
        old, reference = (
            each[_LOG_PROBS] if each else current.detach() for each in (batch.old, batch.reference)
        )
        if self._is_espo:
            log_ratios, divergences = espo_terms(current, old, reference, length)
        else:
            log_ratios, divergences = current - old, k3(current, reference)
        surrogate = clipped_surrogate(log_ratios, batch.inputs.advantages, settings.clip, settings.dual_clip)
        return self.summed([surrogate], [divergences])

    def flop_counter(self, model: TrainableModel) -> Callable[[Any], float]:
        return self.recipe.flop_counter(model)

    def row_cost(self, model: TrainableModel, prompt: Prompt) -> RowCost:
        row = next(self._masked_copies(prompt, self.longest_reply(), np.random.default_rng(0)))
        batch, settings = self._reader.collate([row]), self._generate
        block = settings.block_length or self._block_length or settings.length
        sampling_bytes = block * full_shape(model.head.weight)[0] * _SAMPLER_BYTES_A_LOGIT
        if self._block_length or settings.cache != "none":
            sampling_bytes += kv_cache_bytes(model.decoder, len(row.token_ids))
        footprint = self.recipe.footprint(model, batch)
        return RowCost(footprint, batch.input_ids.shape[1], sampling_bytes * (1 + bool(settings.guidance)))

    def preview(self, prompt: Prompt) -> Sequence[Span]:
        prefix = prompt.inputs.prefix
        return self._reader.text.spans(prefix, ["context"] * len(prefix), [0.0] * len(prefix))
