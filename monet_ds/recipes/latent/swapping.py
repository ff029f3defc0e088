"""Gives each row the latents of a row whose answer differs, for the swap test."""

from collections import defaultdict
from collections.abc import Hashable, Sequence
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from monet_ds import distributed
from monet_ds.generation.scoring.spelling import normalised
from monet_ds.recipes.latent.batch import HeldOutRow
from monet_ds.recipes.latent.objective import RolledOutBatch, Swap


def choose_donors(
    answers: Sequence[Sequence[str]], questions: Sequence[Hashable], rng: np.random.Generator
) -> dict[int, int]:
    """Maps each row to a random row that asks another question, and shares none of its right answers.

    A row is left out if there is no such row.
    """
    keys = [set(map(normalised, each)) for each in answers]
    rows_with: dict[Hashable, list[int]] = defaultdict(list)
    for row, question in enumerate(questions):
        for key in (*keys[row], ("question", question)):
            rows_with[key].append(row)
    alike = {key: np.array(rows) for key, rows in rows_with.items()}
    donors = {}
    for row, question in enumerate(questions):
        differs = np.ones(len(questions), bool)
        for key in (*keys[row], ("question", question)):
            differs[alike[key]] = False
        if differs.any():
            donors[row] = int(rng.choice(np.flatnonzero(differs)))
    return donors


def repeated(donated: Tensor, slots: int) -> Tensor:
    """Fits a donor's latents to a row. Its blocks repeat if the row has more of them."""
    return donated[torch.arange(slots) % len(donated)]


class SwapTest:
    """Pairs the rows of one held-out set, a global batch at a time, so the layout does not matter.

    Two rows with different answers stay on as donors for the next batch, whose own rows may all be alike.
    """

    def __init__(self, seed: int) -> None:
        self._rng = np.random.default_rng(seed)
        self._earlier: list[tuple[HeldOutRow, Tensor]] = []

    def pair(self, batches: Sequence[RolledOutBatch]) -> list[RolledOutBatch]:
        """Returns the micro-batches with their donors' latents. Every rank must call this."""
        own = [
            (row, latents.cpu().clone())  # A view would be sent with the whole tensor that it is part of.
            for each in batches
            for row, latents in zip(
                each.batch.held_out,
                each.latents.split(each.batch.student.slots.counts.tolist()),
                strict=False,
            )
            if len(latents)
        ]
        gathered = (pair for rank_pairs in distributed.all_gather_object(own) for pair in rank_pairs)
        pool = self._earlier + sorted(gathered, key=lambda pair: pair[0].number)
        donors = choose_donors([[row.answer] for row, _ in pool], range(len(pool)), self._rng)
        last = len(pool) - 1
        self._earlier = [pool[donors[last]], pool[last]] if last in donors else pool[-1:]
        given = {pool[row][0].number: pool[donor][1] for row, donor in donors.items()}
        return [replace(each, swap=_swap_for(each, given)) for each in batches]


def _swap_for(rolled_out: RolledOutBatch, given: dict[int, Tensor]) -> Swap:
    """Collects a micro-batch's substitutes."""
    slots, latents = rolled_out.batch.student.slots.counts, [rolled_out.latents[:0].cpu()]
    has_donor = np.zeros(len(slots), bool)
    for index, row in enumerate(rolled_out.batch.held_out):
        if (donated := given.get(row.number)) is not None:
            has_donor[index] = True
            latents.append(repeated(donated, slots[index]))
    return Swap(has_donor, torch.cat(latents))
