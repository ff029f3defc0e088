"""Lays out a row as the model sees it: its tokens, their M-RoPE positions and their roles."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from monet_ds.data.rows import BrokenRow
from monet_ds.recipes.latent.config import Alignment, Stage
from monet_ds.recipes.latent.tokens import TokenIds

Grid = tuple[int, int]
"""A grid gives an image's height and width in tokens."""


@dataclass(frozen=True)
class Layout:
    """Holds one row, in tensors that have one entry for each token.

    Auxiliary images and latent blocks are numbered from 1, and 0 means none.
    """

    token_ids: Tensor
    positions: Tensor
    is_question_image: Tensor
    is_question_text: Tensor
    auxiliary_image: Tensor
    """Each token of an auxiliary image has that image's number here."""
    block: Tensor
    """Each latent slot has its block's number here."""
    ends_block: Tensor
    in_lead_in: Tensor
    """A lead-in runs from an auxiliary image's first token through the token that opens its block."""
    in_observation: Tensor
    """An observation runs from its opening tag up to, but not including, its closing tag."""
    is_observed: Tensor
    """This is `in_observation` minus the tokens of images and latent blocks, so it marks the same tokens in
    every stage's layout."""
    is_supervised: Tensor
    """These tokens are targets of the cross-entropy, each predicted from the token before it."""

    def __len__(self) -> int:
        return len(self.token_ids)

    @property
    def is_image(self) -> Tensor:
        return self.is_question_image | (self.auxiliary_image > 0)

    def aligned(self, alignment: Alignment) -> Tensor:
        """Returns a mask of the tokens at which the student's hidden states are compared with targets."""
        return {"observations": self.is_observed, "latent_ends": self.ends_block}.get(
            alignment, self.block > 0
        )


def lay_out(
    compact_ids: list[int],
    grids: Sequence[Grid],
    ids: TokenIds,
    stage: Stage,
    latent_size: int,
    is_trained: Sequence[bool] = (True,),
) -> Layout:
    """Expands a tokenised dialogue, in which each image is one pad token and each block is empty.

    Stage 1 leaves out the blocks, and stage 3 leaves out the auxiliary images. `is_trained` says which of the
    last answers train. Any other turn is laid out like a question.
    """
    is_answer = [False] * len(compact_ids)
    for start, end in answer_spans(compact_ids, len(grids), ids, is_trained):
        is_answer[start:end] = [True] * (end - start)
    left_out = _left_out(ids, stage)
    token_ids: list[int] = []
    positions: list[tuple[int, int, int]] = []
    in_answer: list[bool] = []
    next_position, remaining_grids = 0, iter(grids)
    for token, is_in_answer in zip(compact_ids, is_answer, strict=True):
        rows, columns = next(remaining_grids) if token == ids.image_pad else (0, 0)
        if is_in_answer and token in left_out:
            continue
        if token == ids.image_pad:
            start = next_position
            token_ids += [token] * (rows * columns)
            positions += [
                (start, start + row, start + column) for row in range(rows) for column in range(columns)
            ]
            next_position += max(rows, columns)
        else:
            new_ids = [token] + [ids.slot] * (latent_size if token == ids.block_start else 0)
            token_ids += new_ids
            positions += [(next_position + offset,) * 3 for offset in range(len(new_ids))]
            next_position += len(new_ids)
        in_answer += [is_in_answer] * (len(token_ids) - len(in_answer))
    return _annotate(torch.tensor(token_ids), torch.tensor(positions), torch.tensor(in_answer), ids, stage)


def with_reply(prompt: Layout, reply: Sequence[int], ids: TokenIds, latent_size: int) -> Layout:
    """Continues a prompt with the tokens that were decoded after it, and gives each block its slots."""
    added = [
        each for token in reply for each in [token] + [ids.slot] * latent_size * (token == ids.block_start)
    ]
    positions = prompt.positions[-1] + torch.arange(1, len(added) + 1)[:, None]
    in_answer = ~(prompt.is_question_image | prompt.is_question_text)
    return _annotate(
        torch.cat([prompt.token_ids, torch.tensor(added, dtype=torch.long)]),
        torch.cat([prompt.positions, positions]),
        torch.cat([in_answer, torch.ones(len(added), dtype=torch.bool)]),
        ids,
        3,
    )


def layout_length(
    compact_length: int, grids: Sequence[Grid], blocks: int, ids: TokenIds, stage: Stage, latent_size: int
) -> int:
    """Returns the length that `lay_out` gives, far sooner. `grids` are those of the images that it shows."""
    slots = 0 if stage == 1 else latent_size
    image_tokens = sum(rows * columns - 1 for rows, columns in grids)
    return compact_length + image_tokens + blocks * (slots - len(_left_out(ids, stage)))


def answer_spans(
    compact_ids: list[int], images: int, ids: TokenIds, is_trained: Sequence[bool]
) -> list[tuple[int, int]]:
    """Checks what the chat template wrote, and returns the start and end of each answer that trains."""
    if compact_ids.count(ids.image_pad) != images:
        raise BrokenRow("the model's chat template dropped or added an image")
    header, turn_starts = list(ids.answer_header), [-1]
    for _ in range(compact_ids.count(header[0])):
        turn_starts.append(compact_ids.index(header[0], turn_starts[-1] + 1))
    turns = itertools.pairwise([*turn_starts[1:], len(compact_ids)])
    answers = [
        (start + len(header), end)
        for start, end in turns
        if compact_ids[start : start + len(header)] == header
    ]
    if len(answers) < len(is_trained):
        raise BrokenRow("the model's chat template wrote no header for the assistant")
    return list(itertools.compress(answers[-len(is_trained) :], is_trained))


def _left_out(ids: TokenIds, stage: Stage) -> tuple[int, ...]:
    """Returns the tokens of an auxiliary image and its block that a stage does not show."""
    return (ids.block_start, ids.block_end) if stage == 1 else ids.image_markup if stage == 3 else ()


def _annotate(token_ids: Tensor, positions: Tensor, in_answer: Tensor, ids: TokenIds, stage: Stage) -> Layout:
    def seen(token: int) -> Tensor:
        """Counts the occurrences of `token` in the answers, up to and including each position."""
        return ((token_ids == token) & in_answer).cumsum(0)

    def is_any(*tokens: int) -> Tensor:
        return torch.isin(token_ids, torch.tensor(tokens))

    is_image = token_ids == ids.image_pad
    in_observation = seen(ids.observation_start) > seen(ids.observation_end)
    return Layout(
        token_ids=token_ids,
        positions=positions,
        is_question_image=is_image & ~in_answer,
        is_question_text=~is_image & ~in_answer,
        auxiliary_image=seen(ids.vision_start) * (is_image & in_answer),
        block=seen(ids.block_start) * (token_ids == ids.slot),
        ends_block=token_ids == ids.block_end,
        in_lead_in=in_answer & is_any(ids.image_pad, ids.vision_end, ids.block_start) & (stage == 2),
        in_observation=in_observation,
        is_observed=in_observation & ~is_any(*ids.image_markup, ids.block_start, ids.slot, ids.block_end),
        is_supervised=in_answer & ~is_any(*ids.unsupervised),
    )
