"""How much latents differ from one another, and a warning when they no longer do."""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from monet_ds.progress import say

_MOST_COSINE, _MOST_SLOT_COSINE = 0.9, 0.99
_STEPS_BEFORE_WARNING = 10


class Diversity(NamedTuple):
    latent_rank: float
    """The exponential of the entropy of the singular values (Roy and Vetterli, 2007), of unit latents."""
    latent_cosine: float
    """The mean over all pairs of latents."""
    latent_slot_cosine: float
    """The same over pairs in the same slot of two blocks. Near 1, the latents say nothing of their row."""

    @property
    def has_collapsed(self) -> bool:
        return self.latent_cosine > _MOST_COSINE or self.latent_slot_cosine > _MOST_SLOT_COSINE

    def describe(self) -> str:
        return (
            f"effective rank {self.latent_rank:.1f}, pairwise cosine {self.latent_cosine:.3f}, and "
            f"{self.latent_slot_cosine:.3f} between blocks"
        )


def measure_diversity(blocks: Tensor) -> Diversity | None:
    """Of [blocks, K, D]. It takes two blocks."""
    if len(blocks) < 2 or not blocks.isfinite().all():
        return None
    units = F.normalize(blocks.double(), dim=-1)
    flat = units.flatten(0, 1)
    gram = flat @ flat.T if len(flat) < flat.shape[1] else flat.T @ flat
    singular = torch.linalg.eigvalsh(gram).clamp(min=0).sqrt()
    rank = torch.special.entr(singular / singular.sum().clamp(min=1e-30)).sum().exp()
    return Diversity(float(rank), _mean_cosine(flat[:, None]), _mean_cosine(units))


def _mean_cosine(units: Tensor) -> float:
    """Over the pairs along the first dimension."""
    products = units.sum(0).square().sum(-1) - units.square().sum((0, 2))
    return float(products.mean()) / (len(units) * (len(units) - 1))


class CollapseWatch:
    """Warns once for each stretch of steps with collapsed latents."""

    def __init__(self) -> None:
        self._steps = 0

    def note(self, diversity: Diversity) -> None:
        self._steps = self._steps + 1 if diversity.has_collapsed else 0
        if self._steps == _STEPS_BEFORE_WARNING:
            say(
                f"Warning: the latents have been collapsed for {self._steps} steps: {diversity.describe()}. "
                "`monet-ds eval --answers` shows whether the answers depend on them."
            )
