"""Which rows of a global batch each rank takes."""

import numpy as np


def deal(lengths: np.ndarray, micro_batch_size: int, rank: int, world_size: int) -> list[np.ndarray]:
    """One rank's micro-batches, as positions in the batch. All ranks get equally many; the last may be empty.

    Rows go out longest first, back and forth over the ranks. So ranks get similar totals, micro-batches
    that run side by side are alike, which matters because ZeRO-3 keeps them in step, and little is padding.
    """
    longest_first = (-lengths.astype(np.int64)).argsort(kind="stable")
    laps = np.arange(-(-len(lengths) // world_size))
    turns = laps * world_size + np.where(laps % 2, world_size - 1 - rank, rank)
    own = longest_first[turns[turns < len(lengths)]]
    return [np.sort(own[start : start + micro_batch_size]) for start in range(0, len(laps), micro_batch_size)]
