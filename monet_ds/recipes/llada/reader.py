"""The LLaDA recipe's rows. This needs the tokenizer and no weights."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from monet_ds.data.reader import Role, Span, code_digest, digest
from monet_ds.data.rows import Fields, Measure
from monet_ds.errors import UserError
from monet_ds.models.checkpoint import Checkpoint
from monet_ds.models.llada import load_tokenizer
from monet_ds.models.new_tokens import NewTokens
from monet_ds.recipes.llada.config import LladaRun
from monet_ds.recipes.llada.examples import ExampleBuilder
from monet_ds.recipes.llada.noising import (
    DiffusionBatch,
    NoisedRow,
    collate_noised,
    noise_answer,
    noise_document,
)


class LladaReader:
    def __init__(self, config: LladaRun, checkpoint: Checkpoint) -> None:
        self._max_length, self._is_sft = config.data.max_length, config.llada.objective == "sft"
        self.tokenizer = load_tokenizer(checkpoint)
        if self._is_sft and config.llada.chat_template and not self.tokenizer.chat_template:
            raise UserError(
                f"The tokenizer in {checkpoint.folder} has no chat template. Set llada.chat_template=false "
                "to join prompt and answer as they are."
            )
        self.mask_id, self.new_tokens = _choose_mask(config, checkpoint, self.tokenizer)
        self.eos_id = _find_eos(checkpoint, self.tokenizer)
        if self.mask_id == self.eos_id:
            raise UserError("llada.mask_token is the model's EOS token, which pads answers. Choose another.")
        self.examples = ExampleBuilder(config, self.tokenizer, self.eos_id, self.mask_id)
        self.text, self.packed = self.examples.text, self.examples.packed
        self.document_text, self.document_tokens = self.examples.document_text, self.examples.document_tokens
        self.fingerprint = digest(
            code_digest(Path(__file__).parent),
            self.text.fingerprint(),
            [self.mask_id, self.eos_id],
            config.llada.model_dump(),
            config.data.model_dump(include={"max_length", "prompt_column", "answer_column", "text_column"}),
        )

    def measure(self, fields: Fields) -> Measure:
        return Measure(min(self._max_length, len(self.examples.build(fields).token_ids)))

    def decode(self, fields: Fields, rng: np.random.Generator) -> NoisedRow:
        example = self.examples.build(fields)
        return noise_answer(example, rng) if self._is_sft else noise_document(example, rng, self._max_length)

    def collate(self, samples: Sequence[NoisedRow]) -> DiffusionBatch:
        return collate_noised(samples, self.mask_id, self.eos_id)

    def preview(self, sample: NoisedRow) -> list[Span]:
        weights = sample.weights.tolist()
        roles: list[Role] = [
            "masked" if weight else "context" if position < sample.prompt_length else "supervised"
            for position, weight in enumerate(weights)
        ]
        return self.text.spans(sample.token_ids.tolist(), roles, weights)


def _choose_mask(config: LladaRun, checkpoint: Checkpoint, tokenizer: Any) -> tuple[int, NewTokens | None]:
    """A diffusion model brings its mask token. For any other the user chooses one, whose rows train."""
    chosen, stored_id = config.llada.mask_token, checkpoint.settings.get("mask_token_id")
    if stored_id is not None:
        own = tokenizer.convert_ids_to_tokens(stored_id)
        if chosen not in (None, own):
            raise UserError(
                f"llada.mask_token is {chosen!r}, but the model was trained with {own!r}. Remove the key."
            )
        return stored_id, None
    if chosen is None:
        raise UserError(
            f"{checkpoint.source} is not a diffusion model, so it has no mask token. Choose one, such as "
            "llada.mask_token='<|mask|>'; it is added if the tokenizer lacks it."
        )
    if chosen not in tokenizer.get_added_vocab() and (len(chosen) == 1 or chosen in tokenizer.get_vocab()):
        raise UserError(
            f"llada.mask_token {chosen!r} is ordinary text, so clean rows could hold it. Choose a special "
            "token, or a new one such as '<|mask|>'."
        )
    new_tokens = NewTokens.add(tokenizer, [chosen], config.seed)
    tokenizer.mask_token = chosen
    return new_tokens.ids[0], new_tokens


def _find_eos(checkpoint: Checkpoint, tokenizer: Any) -> int:
    eos_id = checkpoint.settings.get("eos_token_id")
    if checkpoint.settings["model_type"] != "llada" and tokenizer.eos_token_id is not None:
        eos_id = tokenizer.eos_token_id
    if not isinstance(eos_id, int):
        raise UserError(
            f"{checkpoint.folder} names no EOS token. Set eos_token in its tokenizer_config.json."
        )
    return eos_id
