"""Which positions each output bin averages."""

from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import torch
from torch import Tensor

from monet_kernels._layers import check_within


class SparseRows(NamedTuple):
    """A CSR matrix: row r holds the entries `starts[r]:starts[r + 1]`."""

    starts: Tensor
    columns: Tensor
    values: Tensor

    def row_of_entries(self) -> Tensor:
        return torch.repeat_interleave(self.starts.diff(), output_size=len(self.columns))

    def to(self, device: torch.device) -> "SparseRows":
        return SparseRows(*(part.to(device, non_blocking=True) for part in self))


@dataclass
class Bins:
    """Checked blocks, on the host. Pooling is a product with the sparse matrix `by_bin`."""

    index: Tensor
    offsets: Tensor
    latent_size: int
    tokens: int

    def __post_init__(self) -> None:
        index, offsets = self.index, self.offsets
        if len(offsets) == 0 or offsets[0] != 0 or offsets[-1] != len(index):
            ends = f"{int(offsets[0])} to {int(offsets[-1])}" if len(offsets) else "no offsets"
            raise ValueError(f"offsets must run from 0 to len(index) = {len(index)}, got {ends}")
        if len(empty := (offsets.diff() <= 0).nonzero()):
            block = int(empty[0])
            raise ValueError(
                f"offsets must increase, since a block needs a position: block {block} is "
                f"{int(offsets[block])}:{int(offsets[block + 1])}"
            )
        check_within(index, self.tokens)

    def __len__(self) -> int:
        return (len(self.offsets) - 1) * self.latent_size

    @cached_property
    def by_bin(self) -> SparseRows:
        """[bins, tokens]. Bin j of n positions covers floor(j n / K) up to ceil((j + 1) n / K)."""
        size = self.latent_size
        lengths, slots = self.offsets.diff()[:, None], torch.arange(size, device="cpu")
        first = slots * lengths // size
        counts = (((slots + 1) * lengths + size - 1) // size - first).flatten()
        first = (first + self.offsets[:-1, None]).flatten()

        starts = _starts(counts)
        bins = torch.repeat_interleave(counts)
        entries = torch.arange(len(bins), device="cpu") + (first - starts[:-1])[bins]
        return SparseRows(starts, self.index[entries], counts.float().reciprocal()[bins])

    @cached_property
    def by_token(self) -> SparseRows:
        """The transpose, so that backward needs no atomics where bins share a position."""
        matrix = self.by_bin
        order = matrix.columns.argsort(stable=True)
        starts = _starts(torch.bincount(matrix.columns, minlength=self.tokens))
        return SparseRows(starts, matrix.row_of_entries()[order], matrix.values[order])


def _starts(counts: Tensor) -> Tensor:
    return torch.cat([counts.new_zeros(1), counts.cumsum(0)])
