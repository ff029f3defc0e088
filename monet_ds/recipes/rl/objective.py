"""Implements the parts of the objective that all methods share."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from monet_ds.recipes.rl.config import Advantage

POLICY, KL, CLIPPED = "policy", "kl", "clipped"

_MAX_LOG_RATIO = 10.0
_STD_EPSILON = 1e-6


def advantages(rewards: np.ndarray, kind: Advantage) -> np.ndarray:
    """Returns the advantages of one group. A reply that no reward applies to has NaN, and gets 0."""
    known = rewards[~np.isnan(rewards)]
    if len(known) < 2:
        return np.zeros_like(rewards)
    scales = {
        "centred": 1.0,
        "leave_one_out": len(known) / (len(known) - 1),
        "normalised": 1 / (known.std(ddof=1) + _STD_EPSILON),
    }
    return np.nan_to_num((rewards - known.mean()) * scales[kind])


class Surrogate(NamedTuple):
    """Holds each action's loss, and whether a clip has taken away its gradient."""

    losses: Tensor
    is_clipped: Tensor


def clipped_surrogate(
    log_ratios: Tensor, advantages: Tensor, clip: tuple[float, float], dual_clip: float | None
) -> Surrogate:
    """Returns PPO's loss (Schulman et al., 2017), with the dual clip of Ye et al. (2020) if that is set."""
    ratios = log_ratios.clamp(-_MAX_LOG_RATIO, _MAX_LOG_RATIO).exp()
    low, high = 1 - clip[0], 1 + clip[1]
    bounded = torch.where(advantages > 0, ratios.clamp(max=high), ratios.clamp(low, dual_clip))
    # A ratio at the bound keeps its gradient, which `clamp` drops. With a clip of 0, all start there.
    is_clipped = bounded != ratios
    return Surrogate(-advantages * torch.where(is_clipped, bounded, ratios), is_clipped & (advantages != 0))


def k3(log_probs: Tensor, reference: Tensor) -> Tensor:
    """Returns Schulman's unbiased, non-negative estimate of the KL divergence from the reference."""
    difference = (reference - log_probs).clamp(-_MAX_LOG_RATIO, _MAX_LOG_RATIO)
    return difference.expm1() - difference


def gaussian_log_probs(values: Tensor, means: Tensor, sigmas: Tensor | float) -> Tensor:
    """Returns the log-densities of [n, D] values in fp32, without the constant that every ratio cancels."""
    return -(values.float() - means.float()).square().sum(-1) / (2 * sigmas**2)
