"""Dividing rows among ranks that each hold a whole model, so that no rank's steps wait for another's."""

from collections.abc import Callable, Sequence
from typing import TypeVar

import numpy as np
import torch

from monet_ds import activity, distributed
from monet_ds.data.order.dealing import deal
from monet_ds.progress import progress
from monet_ds.recipes.decoding.rows import Question

T = TypeVar("T")


def for_all_rows(
    label: str, rows: Sequence[Question], batch_size: int, work: Callable[[list[int]], Sequence[T]]
) -> list[T]:
    """`work` takes the numbers of some rows. Every rank gets all results, in the rows' order."""
    lengths = np.array([row.length for row in rows])
    shares = deal(lengths, batch_size, distributed.rank(), distributed.world_size())
    own: dict[int, T] = {}
    with (
        activity.stage(label, "step"),
        distributed.failing_together(),
        torch.no_grad(),
        progress(label, len(shares)) as show,
    ):
        for done, share in enumerate(shares, 1):
            if numbers := share.tolist():
                own |= zip(numbers, work(numbers), strict=True)
            show(done)
    found = {number: each for some in distributed.from_every_rank(own) for number, each in some.items()}
    return [found[number] for number in range(len(rows))]
