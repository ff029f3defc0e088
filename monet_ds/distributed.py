"""What several layers need of DeepSpeed: the process group, agreeing across ranks, and shards."""

import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, TypeVar

import deepspeed
import torch
import torch.distributed as dist
from torch import Tensor, nn

from monet_ds.environment import free_port
from monet_ds.errors import UserError

T = TypeVar("T")


def start() -> None:
    """Join the launcher's ranks, or form a group of one without a launcher."""
    if dist.is_initialized():
        return
    if "RANK" not in os.environ:
        os.environ.update(RANK="0", LOCAL_RANK="0", WORLD_SIZE="1", MASTER_ADDR="127.0.0.1")
        os.environ["MASTER_PORT"] = str(free_port())
    if torch.cuda.is_available():
        torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
    else:
        # On a CPU DeepSpeed would first spend over a minute compiling an op that only inference uses.
        deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False
    deepspeed.init_distributed(auto_mpi_discovery=False, verbose=False)


def stop() -> None:
    dist.barrier()
    dist.destroy_process_group()


def rank() -> int:
    return dist.get_rank() if dist.is_initialized() else 0


def world_size() -> int:
    return dist.get_world_size() if dist.is_initialized() else 1


def device() -> torch.device:
    if torch.cuda.is_available():
        return torch.device("cuda", torch.cuda.current_device())
    return torch.device("cpu")


def sum_over_ranks(values: Tensor) -> list[float]:
    total = values.to(device(), torch.float64, copy=True)
    dist.all_reduce(total)
    return total.tolist()


def max_over_ranks(value: int) -> int:
    return int(largest_over_ranks([value])[0])


def largest_over_ranks(values: Sequence[float]) -> list[float]:
    largest = torch.tensor(values, dtype=torch.float64, device=device())
    dist.all_reduce(largest, dist.ReduceOp.MAX)
    return largest.tolist()


def from_every_rank(value: T) -> list[T]:
    values: list[Any] = [None] * world_size()
    dist.all_gather_object(values, value)
    return values


def from_first_rank(value: T) -> T:
    values = [value]
    dist.broadcast_object_list(values, device=device())
    return values[0]


@contextmanager
def failing_together() -> Iterator[None]:
    """If any rank's block raises a UserError, all raise the first rank's, so none is left waiting."""
    failure = None
    try:
        yield
    except UserError as error:
        failure = error
    if max_over_ranks(int(failure is not None)):
        raise next(error for error in from_every_rank(failure) if error is not None)


def on_first_rank(work: Callable[[], object]) -> None:
    """Run `work` on rank 0 while the others wait for it."""
    with failing_together():
        if rank() == 0:
            work()


def full_shape(parameter: Tensor) -> torch.Size:
    """A sharded parameter's own shape is empty."""
    return getattr(parameter, "ds_shape", parameter.shape)


@contextmanager
def gathered(parameter: Tensor) -> Iterator[Tensor]:
    """The whole of a parameter, for reading. Every rank must enter."""
    with deepspeed.zero.GatheredParameters([parameter]):
        yield parameter.detach()


class Sharder:
    """Hands parameters to ZeRO-3 one at a time, with the values that rank 0 holds."""

    def __init__(self, deepspeed_config: dict[str, Any]) -> None:
        self._config = deepspeed_config
        self._first: Any = None

    def shard(self, parameter: nn.Parameter) -> None:
        if self._first is None:
            deepspeed.zero.Init(module=nn.ParameterList([parameter]), config_dict_or_path=self._config)
            self._first = parameter
        else:
            self._first.convert_to_zero_parameters([parameter])
