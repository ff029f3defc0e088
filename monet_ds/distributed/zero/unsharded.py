"""Copies modules with full, frozen weights, for forward passes that train nothing."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from types import MappingProxyType, MethodType
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from monet_ds import distributed
from monet_ds.distributed.zero.parameters import full_shape

_ELEMENTS_PER_GATHER = 2**25
_HOOK_ATTRIBUTES = [name for name in vars(nn.Module()) if "hooks" in name]


def needs_gathering(module: nn.Module) -> bool:
    """Returns whether the module's weights must be gathered.

    With a single rank the shards are the full weights, so only offloaded weights must be gathered.
    """
    shards = [weight.ds_tensor for weight in _parameters(module, ()) if hasattr(weight, "ds_tensor")]
    return any(distributed.world_size() > 1 or shard.device != distributed.device() for shard in shards)


def has_quantised_shards(module: nn.Module) -> bool:
    return any(getattr(weight, "ds_tensor", weight).dtype != weight.dtype for weight in module.parameters())


def unsharded_bytes(module: nn.Module, without: Collection[nn.Module] = ()) -> int:
    return sum(full_shape(weight).numel() * weight.itemsize for weight in _parameters(module, without))


def snapshot(parameter: Any, is_zero: bool = False) -> Tensor:
    """Copies this rank's part of a parameter to the host. One that is known to be zero takes no memory."""
    part = getattr(parameter, "ds_tensor", parameter).detach()
    return torch.zeros((), dtype=part.dtype).expand(part.shape) if is_zero else part.to("cpu", copy=True)


@contextmanager
def unsharded_copy(
    module: nn.Module,
    without: Collection[nn.Module] = (),
    snapshots: Mapping[Any, Tensor] = MappingProxyType({}),
) -> Iterator[Any]:
    """Yields a copy of the module that has full weights and no ZeRO-3 hooks. Every rank must enter.

    Each rank can run the copy as often as its rows require. ZeRO-3 does not see those calls, so its prefetch
    trace stays the same for every micro-batch. Weights that are not sharded are shared rather than copied.
    The submodules in `without` are left out. A parameter in `snapshots` gets the value that it had then.
    """
    clone = _copy(module, _full_weights(_parameters(module, without), snapshots), without)
    try:
        yield clone
    finally:  # Free the weights at once: bound methods form cycles, and a full GPU triggers no collection.
        for submodule in clone.modules():
            submodule._parameters.clear()


def _copy(original: nn.Module, weights: Mapping[Any, Tensor], without: Collection[nn.Module]) -> nn.Module:
    clone = object.__new__(type(original))
    for name, value in vars(original).items():
        # Liger's patches are bound methods.
        is_bound = isinstance(value, MethodType) and value.__self__ is original
        vars(clone)[name] = MethodType(value.__func__, clone) if is_bound else value
    children = ((name, child) for name, child in original._modules.items() if child not in without)
    vars(clone).update(
        {name: type(vars(original)[name])() for name in _HOOK_ATTRIBUTES},
        _parameters={name: weights.get(weight) for name, weight in original._parameters.items()},
        _modules={name: _copy(child, weights, without) for name, child in children if child is not None},
    )
    return clone


def _parameters(module: nn.Module, without: Collection[nn.Module]) -> list[Any]:
    left_out = {submodule for root in without for submodule in root.modules()}
    owners = (owner for owner in module.modules() if owner not in left_out)
    return list(dict.fromkeys(parameter for owner in owners for parameter in owner.parameters(recurse=False)))


def _full_weights(parameters: Sequence[Any], snapshots: Mapping[Any, Tensor]) -> dict[Any, Tensor]:
    """Returns each parameter's full value, all-gathering the sharded ones in buckets of one dtype."""
    weights = {
        weight: snapshots[weight].to(weight.device).contiguous() if weight in snapshots else weight.detach()
        for weight in parameters
        if not hasattr(weight, "ds_tensor")
    }
    bucket: list[Any] = []
    free_elements = 0
    for parameter in (weight for weight in parameters if hasattr(weight, "ds_tensor")):
        if bucket and (parameter.ds_numel > free_elements or parameter.dtype != bucket[0].dtype):
            weights |= _gather(bucket, snapshots)
            bucket = []
        free_elements = (free_elements if bucket else _ELEMENTS_PER_GATHER) - parameter.ds_numel
        bucket.append(parameter)
    return weights | (_gather(bucket, snapshots) if bucket else {})


def _gather(parameters: Sequence[Any], snapshots: Mapping[Any, Tensor]) -> dict[Any, Tensor]:
    group = parameters[0].ds_process_group
    shards = [
        snapshots.get(parameter, parameter.ds_tensor)
        .detach()
        .to(distributed.device(), non_blocking=True)
        .contiguous()
        for parameter in parameters
    ]
    if (ranks := dist.get_world_size(group)) > 1:
        local = torch.cat(shards)
        gathered = local.new_empty(ranks * len(local))
        dist.all_gather_into_tensor(gathered, local, group)
        shards = list(gathered.view(ranks, -1).split(list(map(len, shards)), 1))
    return {
        parameter: parts.flatten()[: parameter.ds_numel].view(parameter.ds_shape)
        for parameter, parts in zip(parameters, shards, strict=True)
    }
