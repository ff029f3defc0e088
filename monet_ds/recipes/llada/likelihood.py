"""The copies of a row with which LLaDA estimates its likelihood: each masks an exact number of tokens."""

import numpy as np
import torch

from monet_ds.recipes.diffusion.texts import Example
from monet_ds.recipes.llada.noising import NoisedRow


def mask_counts(length: int, copies: int, first: int | np.ndarray) -> np.ndarray:
    """Spread evenly around 1 to `length`, from `first` on."""
    return (np.rint(first + np.arange(copies) * length / copies).astype(int) - 1) % length + 1


def masked_copies(example: Example, copies: int, rng: np.random.Generator) -> list[NoisedRow]:
    """Their weighted cross-entropies add up to an unbiased estimate of the bound."""
    start, token_ids = example.prompt_length, torch.tensor(example.token_ids)
    length = len(token_ids) - start
    copies = 1 if length == 1 else copies
    # Rounding ties to even makes some counts likelier than others, so each is weighted by how often it comes.
    occurrences = np.bincount(mask_counts(length, copies, np.arange(1, length + 1)[:, None]).ravel())
    rows = []
    for count in mask_counts(length, copies, int(rng.integers(length)) + 1):
        weights = torch.zeros(len(token_ids))
        weights[start + rng.permutation(length)[:count]] = length / (count * occurrences[count])
        rows.append(NoisedRow(token_ids, weights, 1, start))
    return rows
