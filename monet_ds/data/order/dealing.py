"""Which rows of a global batch each rank takes."""

from collections.abc import Sequence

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


def deal_batches(
    lengths: Sequence[int], kinds: Sequence[int], room: int, rank: int, world_size: int
) -> list[list[int]]:
    """For a pass over rows in any order: one rank's batches of up to `room` tokens, padding included.

    A batch holds rows of one kind and of similar lengths. The largest come first, so that too little
    memory shows at once. All ranks get equally many batches; the last may be empty.
    """
    room = min(room, -(-sum(lengths) // world_size))
    batches: list[list[int]] = []
    for row in sorted(range(len(lengths)), key=lambda row: (-kinds[row], -lengths[row])):
        first = batches[-1][0] if batches else None
        if first is None or kinds[first] != kinds[row] or (len(batches[-1]) + 1) * lengths[first] > room:
            batches.append([])
        batches[-1].append(row)
    costs = np.array([len(batch) * lengths[batch[0]] for batch in batches])
    return [batches[own[0]] if len(own) else [] for own in deal(costs, 1, rank, world_size)]
