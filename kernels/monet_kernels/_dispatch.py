"""The choice of backend, and the argument checks that all ops share."""

import functools
import importlib
from types import ModuleType
from typing import Literal, get_args

import torch
from torch import Tensor

Backend = Literal["auto", "torch", "triton"]

FLOAT_DTYPES = (torch.float32, torch.bfloat16, torch.float16)
INDEX_DTYPES = (torch.int64, torch.int32)


def load_backend(op: str, backend: Backend, device: torch.device) -> ModuleType:
    """`op`'s backend for `device`."""
    if backend not in get_args(Backend):
        raise ValueError(f"backend must be 'auto', 'torch' or 'triton', got {backend!r}")
    if backend == "torch" or (backend == "auto" and device.type != "cuda"):
        return _imported(op, "torch")

    module = _imported(op, "triton")
    if module.INTERPRETED and device.type != "cpu":
        raise RuntimeError(
            f"Triton's interpreter runs these kernels on CPU tensors only, got tensors on {device}. "
            "Unset TRITON_INTERPRET."
        )
    if not module.INTERPRETED and device.type != "cuda":
        raise RuntimeError(
            f"backend='triton' got tensors on {device}. Move them to a GPU, use backend='torch', "
            "or set TRITON_INTERPRET=1 before Triton is imported to run its interpreter."
        )
    return module


@functools.cache
def _imported(op: str, backend: str) -> ModuleType:
    """Late, since Triton reads TRITON_INTERPRET on import."""
    return importlib.import_module(f"monet_kernels.{op}.{backend}_backend")


def check_dtype(name: str, value: object, allowed: tuple[torch.dtype, ...]) -> None:
    if not isinstance(value, Tensor):
        raise TypeError(f"{name} must be a tensor, got {type(value).__name__}")
    if value.dtype not in allowed:
        names = ", ".join(str(dtype).removeprefix("torch.") for dtype in allowed)
        raise TypeError(f"{name} must have one of the dtypes {names}, got {value.dtype}")
