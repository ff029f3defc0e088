"""Choosing the next token."""

from collections.abc import Sequence
from typing import Any

import torch
import transformers
from torch import Tensor

from monet_ds.recipes.decoding.sampling import COLDEST, draw_tokens, require_finite
from monet_ds.recipes.latent.config import GenerateSection
from monet_ds.recipes.latent.tokens import END_TOKENS, TokenIds


class Sampler:
    def __init__(self, settings: GenerateSection, tokenizer: Any, ids: TokenIds) -> None:
        self._is_greedy, self._tokens = settings.temperature < COLDEST, len(tokenizer)
        added = tokenizer.get_added_vocab()
        self.ends = {tokenizer.eos_token_id, *(added[token] for token in END_TOKENS if token in added)}
        # No training has these as targets.
        self._never = list(ids.unsupervised)
        self._filters = transformers.LogitsProcessorList()
        if settings.repetition_penalty != 1:
            self._filters.append(transformers.RepetitionPenaltyLogitsProcessor(settings.repetition_penalty))
        if not self._is_greedy:
            self._filters.append(transformers.TemperatureLogitsWarper(settings.temperature))
            if settings.top_k:
                self._filters.append(transformers.TopKLogitsWarper(settings.top_k))
            if settings.top_p < 1:
                self._filters.append(transformers.TopPLogitsWarper(settings.top_p))

    def choose(self, logits: Tensor, history: Tensor, draws: Sequence[float]) -> list[int]:
        """Each row brings its own uniform draw, so that its reply does not depend on the batch."""
        require_finite(logits)
        logits = logits[:, : self._tokens]
        logits[:, self._never] = -torch.inf
        # The filters have applied the temperature.
        return draw_tokens(self._filters(history, logits), 0 if self._is_greedy else 1, draws).tolist()
