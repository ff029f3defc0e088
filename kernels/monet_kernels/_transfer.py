"""Positions on their way between the host and a device, in one copy each way."""

from collections.abc import Sequence

import torch
from torch import Tensor


def upload(parts: Sequence[Tensor], device: torch.device) -> Sequence[Tensor]:
    """Copies of the host's integer vectors in one int64 allocation, so only the first is aligned.

    A GPU reads them from pinned memory in its own time, so the host does not wait for it.
    """
    sizes = [part.shape[0] for part in parts]
    packed = torch.empty(sum(sizes), dtype=torch.int64, device="cpu", pin_memory=device.type == "cuda")
    torch.cat(list(parts), out=packed)
    return packed.to(device, non_blocking=True).split_with_sizes(sizes)


def download(*parts: Tensor) -> Sequence[Tensor]:
    """Copies on the host, in int64, because backward reads them after the caller may have reused them."""
    if len(parts) > 1 and not parts[0].is_cpu and all(part.device == parts[0].device for part in parts):
        return download(torch.cat(parts))[0].split_with_sizes([part.shape[0] for part in parts])
    return [part.to("cpu", torch.int64, copy=True) for part in parts]
