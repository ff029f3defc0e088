"""Decodes a batch with a KV cache, and generates a block of latents after each `<abs_vis_token>`.

As in training, the model is fed that token, then K latents, and then the closing token. Each latent is the
final hidden state of the position before it. Under a strict bottleneck, the reply runs twice, side by side:
under the scoring mask to choose the tokens, and under the rollout's mask to produce the latents.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, cast

import numpy as np
import torch
import torch.nn.functional as F
import transformers
from torch import Tensor
from transformers import DynamicCache

from monet_ds.data.tensors import to_device, to_tensor
from monet_ds.generation.sampling import MIN_TEMPERATURE, draw_tokens, probability_filters, require_finite
from monet_ds.models.backbones.qwen_vl import QwenVLBackbone
from monet_ds.models.modes import inference
from monet_ds.models.multimodal import DecoderInput, Images, decode_padded, merge_images
from monet_ds.models.trainable import TrainableModel
from monet_ds.recipes.latent.batch import stack_roles, stack_sequences
from monet_ds.recipes.latent.config import GenerateSection, LatentRun, MaskSection
from monet_ds.recipes.latent.layout import Layout
from monet_ds.recipes.latent.tokenizing import RowTokenizer
from monet_ds.recipes.latent.tokens import TokenIds
from monet_ds.utils import activity


class Sampler:
    """Chooses the next tokens, with Transformers' logits processors."""

    def __init__(self, settings: GenerateSection, tokenizer: Any, ids: TokenIds) -> None:
        self._is_greedy, self._vocab_size = settings.temperature < MIN_TEMPERATURE, len(tokenizer)
        # These tokens are never targets in training, so they are never sampled.
        self._banned_ids = list(ids.unsupervised)
        self._filters = transformers.LogitsProcessorList()
        if settings.repetition_penalty != 1:
            self._filters.append(transformers.RepetitionPenaltyLogitsProcessor(settings.repetition_penalty))
        if not self._is_greedy:
            self._filters.append(transformers.TemperatureLogitsWarper(settings.temperature))
            self._filters += probability_filters(settings.top_k, settings.top_p)

    def choose(self, logits: Tensor, history: Tensor, draws: Sequence[float]) -> list[int]:
        """Returns each row's next token. Each row has its own uniform draw, so batching has no effect."""
        require_finite(logits)
        logits = logits[:, : self._vocab_size]
        logits[:, self._banned_ids] = -torch.inf
        # The filters have applied the temperature.
        return draw_tokens(self._filters(history, logits), 0 if self._is_greedy else 1, draws).tolist()


@dataclass
class Reply:
    """Holds the state of one row's reply during decoding."""

    rng: np.random.Generator
    substitutes: Tensor | None = None
    """If set, these [blocks, K, D] latents are fed in place of the model's own, and repeat if necessary."""
    token_ids: list[int] = field(default_factory=list)
    """These leave out the slots and the token that ends the turn."""
    latents: list[Tensor] = field(default_factory=list)
    """These are the latents that were fed, which may be substitutes or the pause token's embedding."""
    noise: float = 0.0
    """Each latent gets Gaussian noise, whose standard deviation is this share of its root mean square."""
    sigmas: list[Tensor] = field(default_factory=list)
    """These are those standard deviations."""
    end_id: int | None = None
    """This token ended the turn. It stays None if `generate.max_tokens` cut the reply short."""
    sampled: int = 0
    forced: list[int] = field(default_factory=list)
    """These tokens come next, whatever the logits say."""
    goes_on: Callable[[], bool] = lambda: True
    """This is asked before each token is sampled. If it returns false, the reply ends there."""
    on_end: Callable[[], None] = lambda: None

    @property
    def is_finished(self) -> bool:
        return self.end_id is not None

    def with_noise(self, latent: Tensor) -> Tensor:
        if not self.noise:
            return latent
        self.sigmas.append(self.noise * latent.float().square().mean().sqrt())
        return latent + self.sigmas[-1] * to_tensor(
            self.rng.standard_normal(len(latent), np.float32), latent.device
        )


class Decoder:
    def __init__(
        self, model: TrainableModel, row_tokenizer: RowTokenizer, config: LatentRun, masks: MaskSection
    ) -> None:
        self._model, self._ids, self._settings = model, row_tokenizer.ids, config.generate
        self._mask_settings, self._end_ids = masks, set(row_tokenizer.end_ids)
        self._feeds_back = not config.latent.pause_tokens
        self._sampler = Sampler(config.generate, row_tokenizer.text.tokenizer, row_tokenizer.ids)
        self.latent_size = config.generate.latent_size or config.latent.size

    def continue_prompts(self, prompts: Sequence[Layout], images: Images, replies: Sequence[Reply]) -> None:
        """Decodes until all replies have ended, and fills in `replies` in place.

        If each prompt has several replies in a row, they share one pass over it.
        """
        with inference(self._model):
            context = _Context(self._model, prompts, images, self._mask_settings)
            if (samples := len(replies) // len(prompts)) > 1:
                context.keep([row // samples for row in range(len(replies))])
            active = list(replies)
            for reply in active:
                reply.forced = [self._ids.block_start] * self._settings.force_latents
            while True:
                tokens = self._next_tokens(active, context)
                unfinished = [row for row, token in enumerate(tokens) if token is not None]
                for reply in (reply for reply, token in zip(active, tokens, strict=True) if token is None):
                    reply.on_end()
                if not unfinished:
                    return
                if len(unfinished) < len(active):
                    context.keep(unfinished)
                    active = [active[row] for row in unfinished]
                self._feed([token for token in tokens if token is not None], active, context)
                activity.tick()

    def _next_tokens(self, replies: Sequence[Reply], context: "_Context") -> list[int | None]:
        """Returns each reply's next token, forced or sampled, or None if the reply has ended."""
        tokens = [reply.forced.pop(0) if reply.forced else None for reply in replies]
        limit = self._settings.max_tokens
        rows = [
            row
            for row, reply in enumerate(replies)
            if tokens[row] is None and reply.sampled < limit and reply.goes_on()
        ]
        if rows:
            draws = [replies[row].rng.random() for row in rows]
            chosen = self._sampler.choose(
                self._model.logits(context.last[rows]), context.history[rows], draws
            )
            for row, token in zip(rows, chosen, strict=True):
                replies[row].sampled += 1
                replies[row].end_id = token if token in self._end_ids else None
                tokens[row] = None if replies[row].is_finished else token
        return tokens

    def _feed(self, tokens: Sequence[int], replies: Sequence[Reply], context: "_Context") -> None:
        token_ids = torch.tensor(tokens, device=context.last.device)
        embeddings, ids = self._model.embed(token_ids), self._ids
        for row, (token, reply) in enumerate(zip(tokens, replies, strict=True)):
            if token == ids.slot:
                if reply.substitutes is not None:
                    latents = reply.substitutes.flatten(0, 1)
                    embeddings[row] = latents[len(reply.latents) % len(latents)]
                elif self._feeds_back:
                    embeddings[row] = reply.with_noise(context.next_latent[row])
                reply.latents.append(embeddings[row].clone())
            else:
                reply.token_ids.append(token)
            if token == ids.block_start:
                reply.forced = [*[ids.slot] * self.latent_size, ids.block_end]
        context.append(token_ids, embeddings, token_ids == ids.slot)


class _Context:
    """Holds the KV cache, positions and roles of all tokens that have been fed.

    Prompts are padded on the right, and the replies follow the padding. A reply that runs under both masks
    has two entries in the cache for each token, and each of its two streams takes the other's for padding.
    """

    def __init__(
        self, model: TrainableModel, prompts: Sequence[Layout], images: Images, mask_settings: MaskSection
    ) -> None:
        self._decoder, device = model.decoder, model.head.weight.device
        sequences = to_device(stack_sequences(prompts, mask_settings), device)
        features = cast(QwenVLBackbone, model.plan.backbone).encode_images(
            model.tower, to_device(images, device)
        )
        embeddings = model.embed(sequences.token_ids)
        inputs = merge_images(embeddings, sequences.positions, sequences.is_image, features)
        self._roles, (rows, length) = (
            to_device(stack_roles(prompts, mask_settings), device),
            sequences.token_ids.shape,
        )
        ends, columns = to_tensor(sequences.lengths, device), torch.arange(length, device=device)
        row_columns = columns.expand(rows, -1)
        mask = None if self._roles.is_causal else self._roles.decoding_mask(row_columns, row_columns)
        self._cache = DynamicCache(config=self._decoder.config)
        output = decode_padded(self._decoder, inputs, mask, self._cache)

        is_padding, last = columns >= ends[:, None], (torch.arange(rows, device=device), ends - 1)
        self._in_rollout = (False, True) if mask_settings.bottleneck == "strict" else (True,)
        self._columns = torch.where(is_padding, -1, columns)[:, None].expand(-1, len(self._in_rollout), -1)
        """For each row and stream, this holds the column of each entry in the cache, or -1 for padding."""
        self._position = sequences.positions[last]
        self.history = torch.where(is_padding, sequences.token_ids[:, :1], sequences.token_ids)
        """The repetition penalty reads these ids. Padding repeats the first token, so it adds no new one."""
        self._outputs = output[last][:, None]

    @property
    def last(self) -> Tensor:
        """Returns the [rows, D] final hidden states from which the next tokens are chosen."""
        return self._outputs[:, 0]

    @property
    def next_latent(self) -> Tensor:
        """Returns the same states under the rollout's mask."""
        return self._outputs[:, -1]

    def append(self, token_ids: Tensor, embeddings: Tensor, is_slot: Tensor) -> None:
        """Feeds one more token to each row."""
        (rows, streams, _), column = self._columns.shape, self.history.shape[1]
        added = torch.where(torch.eye(streams, dtype=torch.bool, device=token_ids.device), column, -1)
        self._columns = torch.cat([self._columns, added.expand(rows, -1, -1)], 2)
        self._roles = self._roles.changed(lambda values: F.pad(values, (0, 1)))
        self._roles.block[:, -1] = is_slot
        self._position, self.history = self._position + 1, torch.cat([self.history, token_ids[:, None]], 1)
        fed, positions = (each[:, None].expand(-1, streams, -1) for each in (embeddings, self._position))
        inputs = DecoderInput(fed, positions, np.zeros((rows, streams), bool), [])
        query = token_ids.new_full((rows, 1), column)
        masks = [
            self._roles.decoding_mask(query, keys, in_rollout)
            for keys, in_rollout in zip(self._columns.unbind(1), self._in_rollout, strict=True)
        ]
        self._outputs = decode_padded(self._decoder, inputs, torch.cat(masks, 1), self._cache)

    def keep(self, rows: list[int]) -> None:
        """Makes the batch consist of these rows, which may repeat."""
        index = torch.tensor(rows, device=self.last.device)
        self._cache.batch_select_indices(index)
        self._roles = self._roles.changed(lambda values: values[index])
        self._columns, self._position = self._columns[index], self._position[index]
        self.history, self._outputs = self.history[index], self._outputs[index]
