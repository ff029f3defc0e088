"""Implements the sampler, which appends masks to the prompts and reveals them block by block."""

import inspect
import math
import warnings
from collections import deque
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from monet_ds.config.loader import check_arguments
from monet_ds.data.tensors import to_tensor
from monet_ds.generation.sampling import NOT_FINITE
from monet_ds.models.decoder import key_mask
from monet_ds.models.diffusion import Scheme, has_sliding_windows
from monet_ds.models.modes import inference
from monet_ds.recipes.llada.config import Algorithm, Cache, GenerateSection, Remasking
from monet_ds.recipes.llada.passes import Denoiser, Passes, Tokens
from monet_ds.recipes.llada.revealing import choose, plan_quotas, propose
from monet_ds.utils.errors import TrainingError, UserError

_LLADA_MASK, _LLADA_END_OF_TURN = 126336, 126348
_FAILED = -1
"""This fills the replies once the logits were not finite, so that no step has to wait for that check."""


def sample(
    model: Any,
    prompt_ids: Tensor | Sequence[Sequence[int] | Tensor],
    length: int = 128,
    steps: int | None = None,
    block_length: int | None = None,
    guidance: float = 0.0,
    *,
    threshold: float | None = None,
    cache: Cache = "none",
    temperature: float = 0.0,
    top_p: float = 1.0,
    top_k: int | None = None,
    remasking: Remasking = "low_confidence",
    alg: Algorithm | None = None,
    alg_temp: float = 0.0,
    ban_eos: bool = False,
    eos_last: bool = False,
    attention_mask: Tensor | None = None,
    seed: int | None = None,
) -> Tensor:
    """Continues each prompt by `length` tokens, and returns those as [B, length] ids.

    `model` comes from `load_llada`. `prompt_ids` is a [B, P] tensor, with an `attention_mask` if it is
    padded on either side, or a list of prompts of any lengths. Without a `seed`, torch's generator supplies
    one. The other options are the `generate` keys in docs/keys.md.
    """
    options = {name: value for name, value in locals().items() if name in GenerateSection.model_fields}
    denoiser = _denoiser_of(model)
    if block_length and block_length == denoiser.scheme.block_length:  # A block model takes any length.
        del options["block_length"]
    try:
        settings = check_arguments(GenerateSection, options)
        check_cache(settings, model.config)
    except UserError as error:
        raise ValueError(str(error)) from None
    if not (prompts := _as_prompts(prompt_ids, attention_mask)):
        return torch.empty(0, length, dtype=torch.long, device=denoiser.device)
    vocab_size = getattr(model.config, "vocab_size", math.inf)
    if denoiser.tokens.mask >= vocab_size:
        raise ValueError(f"The model's mask_token_id, {denoiser.tokens.mask}, is not one of its tokens.")
    if (ban_eos or eos_last) and not denoiser.tokens.ends:
        warnings.warn(
            "ban_eos and eos_last have no effect: the model's config has no eos_token_id.", stacklevel=2
        )
    if invalid := [token for prompt in prompts for token in prompt if not 0 <= token < vocab_size]:
        raise ValueError(f"prompt_ids holds {invalid[0]}, which is not one of the model's tokens.")
    if denoiser.scheme.shift_logits and not all(prompts):
        raise ValueError("A prompt is empty, but a shifted model predicts each token from the one before it.")
    if seed is None:
        seed = int(torch.randint(2**62, ())) if settings.is_random else 0
    rngs = [np.random.default_rng([seed, row]) for row in range(len(prompts))]
    with inference(model):
        (replies,) = deque(unmask(denoiser, prompts, settings, rngs), maxlen=1)
    read_replies(replies)
    return replies


def check_cache(settings: GenerateSection, model_config: Any) -> None:
    if settings.cache != "none" and has_sliding_windows(model_config):
        raise UserError(
            f"The model has sliding-window layers, which the {settings.cache} cache cannot serve."
        )


class _Layout:
    """Places the prompts and their replies in the columns of a batch, on the host.

    Left padding puts a block in the same columns of every row. It is harmless, since RoPE is relative.
    """

    def __init__(self, model: Denoiser, prompts: Sequence[Sequence[int]], settings: GenerateSection) -> None:
        self.block_length = size = settings.block_length or model.scheme.block_length or settings.length
        lengths = np.array(list(map(len, prompts)))
        # A block model counts blocks from the row's start, so the end of a prompt opens its first block.
        in_first_block = lengths % size if model.scheme.block_length else np.zeros_like(lengths)
        start = int((lengths - in_first_block).max())
        end = start + math.ceil((in_first_block.max() + settings.length) / size) * size
        self.blocks = [slice(first, first + size) for first in range(start, end, size)]

        columns, reply_starts = np.arange(end), (start + in_first_block)[:, None]
        self.reply_columns = reply_starts + np.arange(settings.length)
        self.is_present, self.is_reply = columns >= reply_starts - lengths[:, None], columns >= reply_starts
        self.ids = np.full(self.is_present.shape, model.tokens.mask)
        self.ids[self.is_present & ~self.is_reply] = [token for prompt in prompts for token in prompt]


def unmask(
    model: Denoiser,
    prompts: Sequence[Sequence[int]],
    settings: GenerateSection,
    rngs: Sequence[np.random.Generator],
    only_to_end: bool = False,
) -> Iterator[Tensor]:
    """Yields the [B, length] replies after each step, for `read_replies`.

    Each prompt gets equally many consecutive replies, one for each of `rngs`.

    Only a threshold makes a step wait for the device, to see whether the block is full. With `only_to_end`,
    masks after a reply's end may stay, so that a finished row does not hold up the others.
    """
    copies, mask_id, device = len(rngs) // len(prompts), model.tokens.mask, model.device
    layout = _Layout(model, [prompt for prompt in prompts for _ in range(copies)], settings)
    size, has_blocks = layout.block_length, bool(model.scheme.block_length)
    ids, is_present, is_reply, reply_columns = (
        to_tensor(each, device)
        for each in (layout.ids, layout.is_present, layout.is_reply, layout.reply_columns)
    )
    prompted, unprompted = (
        Passes(model, is_present, not layout.is_present.all(), settings.cache, copies) for _ in range(2)
    )
    is_finite = torch.ones((), dtype=torch.bool, device=device)
    # Where rows need different numbers of steps, each block draws from a generator of its own. A row's reply
    # then does not depend on how long it waited for the others.
    steps_vary = has_blocks or settings.threshold is not None
    # Under an approximate cache, only a shifted model's first pass predicts the block's first token. That
    # pass reveals just this token, and so has no quota.
    opening_steps = (
        [None] if model.scheme.shift_logits and settings.cache != "none" and not has_blocks else []
    )

    for block in layout.blocks:
        block_rngs = [np.random.default_rng(rng.integers(2**63)) for rng in rngs] if steps_vary else rngs
        masks = layout.is_reply[:, block].sum(1) - len(opening_steps)
        steps = max(1, settings.steps_for(size) - len(opening_steps))
        quotas = to_tensor(plan_quotas(masks.tolist(), steps, settings), device)
        is_masked = is_reply[:, block].clone()
        for step, quota in enumerate([*opening_steps, *quotas]):
            logits = prompted.logits(ids, block, is_first=step == 0)
            if settings.guidance:
                without_prompt = unprompted.logits(ids.where(is_reply, mask_id), block, is_first=step == 0)
                logits = guided(logits, without_prompt, settings.guidance)
            is_finite &= logits.amax().isfinite()
            draws = None
            if settings.is_random:
                draws = to_tensor(np.stack([rng.random((2, size)) for rng in block_rngs], 1), device)
            proposals, confidence = propose(logits, settings, model.tokens, draws)
            if quota is None:
                is_chosen = torch.arange(size, device=device) == 0
            else:
                is_chosen = choose(confidence, is_masked, quota, settings)
            ids[:, block] = proposals.where(is_chosen, ids[:, block])
            is_masked &= ~is_chosen
            yield (replies := ids.gather(1, reply_columns).where(is_finite, _FAILED))
            if settings.threshold is not None:
                is_waiting = is_masked & ~_has_ended(replies, model.tokens) if only_to_end else is_masked
                if not is_waiting.any():
                    break


def _has_ended(replies: Tensor, tokens: Tokens) -> Tensor:
    """Returns whether each reply has an end token with no mask before it, as [B, 1]."""
    is_final = (replies != tokens.mask).cumprod(1)
    return (is_final * sum(replies == end for end in tokens.ends)).any(1, keepdim=True)


def read_replies(replies: Tensor) -> list[list[int]]:
    """Copies what `unmask` has yielded to the host, and raises an error if the logits were not finite."""
    rows = replies.tolist()
    if rows[0][0] == _FAILED:
        raise TrainingError(NOT_FINITE)
    return rows


def guided(prompted: Tensor, unprompted: Tensor, guidance: float) -> Tensor:
    """Applies classifier-free guidance to logits or hidden states, in fp32."""
    return unprompted.float() + (1 + guidance) * (prompted.float() - unprompted.float())


def _as_prompts(prompt_ids: Any, attention_mask: Tensor | None) -> list[list[int]]:
    rows = [torch.as_tensor(row) for row in prompt_ids]
    if any(row.ndim != 1 or (len(row) and row.is_floating_point()) for row in rows):
        raise ValueError("prompt_ids must be a [B, P] tensor of token ids, or a list of B lists of them.")
    if attention_mask is None:
        return [row.tolist() for row in rows]
    attention_mask = torch.as_tensor(attention_mask)
    if [len(row) for row in rows] != [attention_mask.shape[-1]] * len(
        attention_mask
    ) or attention_mask.ndim != 2:
        raise ValueError("attention_mask must have the shape of prompt_ids.")
    return [row[kept.to(row.device) != 0].tolist() for row, kept in zip(rows, attention_mask, strict=True)]


def _denoiser_of(model: Any) -> Denoiser:
    config, weight = model.config, next(model.parameters())
    if (mask := getattr(config, "mask_token_id", None)) is None:
        raise ValueError("The model is not a diffusion model: its config has no mask_token_id.")
    eos = getattr(config, "eos_token_id", None)
    ends = [] if eos is None else [eos] if isinstance(eos, int) else list(eos)
    ends += getattr(model, "end_token_ids", [])  # `load_llada` takes these from the tokenizer.
    inner = model.get_base_model() if hasattr(model, "get_base_model") else model
    can_select = "logits_to_keep" in inspect.signature(inner.forward).parameters

    def predict(ids: Tensor, attention_mask: Tensor | None, columns: Tensor, **cached: Any) -> Tensor:
        if can_select:
            if getattr(config, "_attn_implementation", None) == "sdpa":
                attention_mask = key_mask(model, attention_mask)
            return model(
                input_ids=ids, attention_mask=attention_mask, logits_to_keep=columns, **cached
            ).logits
        return model(input_ids=ids, attention_mask=attention_mask, **cached).logits[:, columns]

    tokens = Tokens(mask, ends + [_LLADA_END_OF_TURN] * (mask == _LLADA_MASK))
    return Denoiser(predict, tokens, weight.device, weight.dtype, Scheme.of(config))
