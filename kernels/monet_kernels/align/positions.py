"""The aligned positions, checked on the host."""

from dataclasses import dataclass

import torch
from torch import Tensor

from monet_kernels._layers import check_within
from monet_kernels._transfer import download


@dataclass(frozen=True)
class Positions:
    index: Tensor
    slots: Tensor
    """For each token, its place in `index`, or -1."""


def checked_positions(index: Tensor, tokens: int) -> Positions:
    (index,) = download(index)
    check_within(index, tokens)
    places = torch.arange(index.shape[0], device="cpu")
    slots = places.new_full((tokens,), -1).index_copy_(0, index, places)
    if not torch.equal(found := slots.index_select(0, index), places):
        raise ValueError(f"index must be distinct, but holds {int(index[found != places][0])} more than once")
    return Positions(index, slots)
