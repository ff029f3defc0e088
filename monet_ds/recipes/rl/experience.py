"""Defines the prompts and replies of a rollout, and the form in which a checkpoint stores them."""

from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, field
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from monet_ds.data.rows import Fields

Scores = dict[str, Tensor]
"""These are a model's log-probabilities and the like, by name. Each reply has some rows of each."""


class Prompt(NamedTuple):
    """Holds a decoded row."""

    fields: Fields
    inputs: Any
    """This is what the recipe's generator has loaded."""
    seed: int
    """This follows from the run's seed and the row's place in the run, and decides all of its draws."""
    row: int = -1
    location: str = ""


@dataclass
class Reply:
    token_ids: list[int]
    """These are all that the policy needs to score the reply, and may go on after its end."""
    end: int
    """This many of them come before the end of the reply, or are its end token."""
    tokens: int
    """This counts the tokens that the model chose to write, without any markup of latents."""
    text: str
    is_finished: bool
    latents: Tensor = field(default_factory=lambda: torch.empty(0))
    sigmas: Tensor = field(default_factory=lambda: torch.empty(0))
    """Each latent was sampled with this standard deviation, if it was sampled."""
    advantage: float = 0.0
    scores: dict[str, Scores] = field(default_factory=dict)
    """These are the scores of the sampling weights and of the reference, under `score_key`."""


@dataclass
class Group:
    """Holds the replies to one prompt. Every rank has all groups, and decodes the prompts that it needs."""

    row: int
    seed: int
    tokens: int
    """A training pass runs this many tokens for the group."""
    replies: list[Reply]

    def as_plain(self) -> dict[str, Any]:
        return asdict(self)

    @classmethod
    def from_plain(cls, stored: Mapping[str, Any]) -> "Group":
        return cls(**{**stored, "replies": [Reply(**reply) for reply in stored["replies"]]})


def score_key(is_reference: bool, draw: int) -> str:
    return f"{'reference' if is_reference else 'old'}/{draw}"


def joined_scores(replies: Sequence[Reply], key: str) -> Scores | None:
    """Returns the replies' stored scores as one batch's, or None if they have none."""
    if not replies or key not in replies[0].scores:
        return None
    return {
        name: torch.cat([reply.scores[key][name] for reply in replies]) for name in replies[0].scores[key]
    }


def sampling_rng(seed: int, reply: int) -> np.random.Generator:
    return np.random.default_rng([seed, 0, reply])


def masking_rng(seed: int, reply: int, draw: int) -> np.random.Generator:
    return np.random.default_rng([seed, 1, reply, draw])
