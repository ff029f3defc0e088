"""Producing the latents: left to right with a KV cache, all rows of a micro-batch together."""

import dataclasses
from typing import Any

import torch
from transformers import DynamicCache

from monet_ds.models.modes import inference
from monet_ds.models.qwen_vl import DecoderInput, decode
from monet_ds.recipes.latent.batch import Sequences


def roll_out(
    pretrained: Any, inputs: DecoderInput, sequences: Sequences, blocks: int, latent_size: int
) -> DecoderInput:
    """The inputs with each slot filled by the output of the position before it.

    The decoder runs `blocks * latent_size` times, whatever the rows hold, so ranks that agree on
    `blocks` gather the same weights. A row with fewer blocks is fed fillers.
    """
    inputs = dataclasses.replace(inputs, embeddings=inputs.embeddings.detach().clone())
    roles, block_starts = sequences.roles, sequences.slots.block_starts
    device = inputs.embeddings.device
    cache = DynamicCache(config=pretrained.config.get_text_config())
    cached_columns = torch.empty(len(block_starts), 0, dtype=torch.int64, device=device)
    fed = torch.zeros(len(block_starts), dtype=torch.int64)

    with inference(pretrained):
        for block in range(blocks):
            rows = torch.tensor(
                [row for row, starts in enumerate(block_starts) if block < len(starts)]
            ).long()
            first_slots = torch.tensor(
                [starts[block] for starts in block_starts if block < len(starts)]
            ).long()
            for slot in range(latent_size):
                # Feed each row up to its next slot, whose latent is then the last output.
                ends = fed.index_put((rows,), first_slots + slot)
                lengths = ends - fed
                columns = fed[:, None] + torch.arange(max(1, int(lengths.max())))
                columns = columns.masked_fill(columns >= ends[:, None], -1).to(device, non_blocking=True)
                cached_columns = torch.cat([cached_columns, columns], 1)

                mask = roles.rollout_mask(columns, cached_columns)
                output = decode(pretrained, inputs.at(columns.clamp(min=0)), mask, cache=cache)
                inputs.embeddings[rows, ends[rows]] = output.last_hidden_state[rows, lengths[rows] - 1]
                fed = ends
    return inputs
