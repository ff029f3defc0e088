"""The alignment loss of a micro-batch."""

from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from monet_ds.recipes.latent.batch import LatentBatch
from monet_ds.recipes.latent.config import LatentRun
from monet_kernels import latent_alignment_loss


def alignment_sum(output: Any, batch: LatentBatch, targets: Tensor | None, config: LatentRun) -> Tensor:
    """`targets` is None for rows without any. The sum then still has a graph, as ZeRO-3 needs."""
    states = [layer.flatten(0, 1) for layer in output.hidden_states or [output.last_hidden_state]]
    weights = batch.aligned_weights
    index = batch.aligned.flat(output.last_hidden_state.shape[1])
    if targets is None:
        targets = states[0].new_empty(len(states), 0, states[0].shape[1])
    if config.latent.cosine == "features":
        return latent_alignment_loss(states, index, targets, weights, config.kernels)

    # Monet's code takes the cosine across a row's positions, for each layer and feature.
    index = index.to(weights.device, non_blocking=True)
    chosen = torch.stack([layer[index] for layer in states]).float()
    counts = np.bincount(batch.aligned.rows, minlength=1).tolist()
    rows = zip(chosen.split(counts, 1), targets.float().split(counts, 1), weights.split(counts), strict=True)
    distances = [
        (1 - F.cosine_similarity(own, wanted, dim=1)).mean() * each.sum() for own, wanted, each in rows
    ]
    return torch.stack(distances).sum()
