"""`train.attention` and `train.liger`: other people's kernels for the decoder. They need a GPU."""

import inspect
from functools import cache
from importlib.util import find_spec
from types import FunctionType, MethodType
from typing import Any

import torch
from torch import Tensor
from transformers.utils import is_flash_attn_2_available, is_flash_attn_3_available

from monet_ds.config.schema import Attention, RunConfig
from monet_ds.errors import UserError

_ROTATION = "apply_rotary_pos_emb"


def attention_on(device: torch.device, config: RunConfig) -> Attention:
    return config.train.attention if device.type == "cuda" else "sdpa"


def liger_on(device: torch.device, config: RunConfig) -> bool:
    return config.train.liger and device.type == "cuda"


def check_options(config: RunConfig, decoder: Any, device: torch.device, dtype: torch.dtype) -> None:
    """The decoder needs no weights yet."""
    if attention_on(device, config) == "flash":
        if dtype == torch.float32:
            raise UserError("train.attention=flash needs train.precision=bf16.")
        flash_implementation()
    if liger_on(device, config):
        if find_spec("liger_kernel") is None:
            raise UserError("train.liger needs Liger's kernels: pip install 'monet-ds[liger]'")
        if decoder.config.hidden_act != "silu" or _ROTATION not in _attention_code(decoder).__code__.co_names:
            raise UserError(f"train.liger does not suit this {type(decoder).__name__}. Leave it off.")


def unused_options(config: RunConfig, device: torch.device) -> list[str]:
    unused = {
        f"train.attention={config.train.attention}": attention_on(device, config) != config.train.attention,
        "train.liger": liger_on(device, config) != config.train.liger,
    }
    return [
        f"{option} needs a GPU, so PyTorch's own ops run here." for option, is_so in unused.items() if is_so
    ]


@cache
def flash_implementation() -> str:
    if is_flash_attn_3_available() and torch.cuda.get_device_capability()[0] == 9:
        return "flash_attention_3"
    if is_flash_attn_2_available():
        return "flash_attention_2"
    raise UserError("train.attention=flash needs FlashAttention 2 or 3: pip install flash-attn")


def key_mask(decoder: Any, is_present: Tensor | None) -> Tensor | None:
    """From [rows, length], of which Transformers would first ask the device whether it hides anything."""
    is_plain = "flash" not in decoder.config._attn_implementation and not getattr(
        decoder, "has_sliding_layers", False
    )
    if is_present is None or not is_plain:
        return is_present
    return is_present[:, None, None]


def apply_liger(decoder: Any, device: torch.device, config: RunConfig) -> None:
    """For this decoder alone. Liger's own switches would change the classes, for the whole process."""
    if not liger_on(device, config):
        return
    from liger_kernel.transformers import liger_rotary_pos_emb
    from liger_kernel.transformers.functional import liger_rms_norm, liger_swiglu

    def normalise(norm: Any, states: Tensor) -> Tensor:
        # In place, the backward would overwrite a gradient that the alignment's states also receive.
        return liger_rms_norm(states, norm.weight, norm.variance_epsilon, in_place=False)

    def gate(mlp: Any, states: Tensor) -> Tensor:
        return mlp.down_proj(liger_swiglu(mlp.gate_proj(states), mlp.up_proj(states)))

    attend = _attention_code(decoder)
    names = attend.__globals__ | {_ROTATION: liger_rotary_pos_emb}
    attend = FunctionType(attend.__code__, names, None, attend.__defaults__, attend.__closure__)
    for module in decoder.modules():
        if isinstance(module, type(decoder.norm)):
            module.forward = MethodType(normalise, module)
    for layer in decoder.layers:
        layer.mlp.forward = MethodType(gate, layer.mlp)
        layer.self_attn.forward = MethodType(attend, layer.self_attn)


def _attention_code(decoder: Any) -> Any:
    return inspect.unwrap(type(decoder.layers[0].self_attn).forward)
