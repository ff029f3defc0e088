"""Alignment in Triton."""

from collections.abc import Sequence

import torch
import triton
import triton.language as tl
from torch import Tensor

from monet_kernels._layer_table import are_aligned, distances_of, evenly_strided, layer_start

INTERPRETED = triton.knobs.runtime.interpret

TILE = {"BLOCK_D": 1024}
NUM_WARPS = 4


@triton.jit(do_not_specialize=["positions"])
def moments_kernel(
    first_layer: tl.tensor,
    distances: tl.tensor,
    index: tl.tensor,
    targets: tl.tensor,
    out: tl.tensor,
    positions: int,
    width: int,
    token_stride: int,
    ALIGNED: tl.constexpr,
    BLOCK_D: tl.constexpr,
) -> None:
    """One program reads one position of one layer and its target, once, for their three inner products."""
    position, layer = tl.program_id(0).to(tl.int64), tl.program_id(1).to(tl.int64)
    pair = layer * positions + position
    source = layer_start(first_layer, distances, layer, ALIGNED) + tl.load(index + position) * token_stride

    dot = tl.zeros([BLOCK_D], tl.float32)
    state_squared = tl.zeros([BLOCK_D], tl.float32)
    target_squared = tl.zeros([BLOCK_D], tl.float32)
    for start in range(0, width, BLOCK_D):
        features = start + tl.arange(0, BLOCK_D)
        state = tl.load(source + features, mask=features < width, other=0.0).to(tl.float32)
        target = tl.load(targets + pair * width + features, mask=features < width, other=0.0).to(tl.float32)
        dot += state * target
        state_squared += state * state
        target_squared += target * target

    pairs = tl.num_programs(1).to(tl.int64) * positions
    tl.store(out + pair, tl.sum(dot))
    tl.store(out + pairs + pair, tl.sum(state_squared))
    tl.store(out + 2 * pairs + pair, tl.sum(target_squared))


@triton.jit
def blend_kernel(
    layer: tl.tensor,
    index: tl.tensor,
    targets: tl.tensor,
    of_state: tl.tensor,
    of_target: tl.tensor,
    grad: tl.tensor,
    width: int,
    token_stride: int,
    BLOCK_D: tl.constexpr,
) -> None:
    """One program writes BLOCK_D features of one position's gradient."""
    position = tl.program_id(0).to(tl.int64)
    features = tl.program_id(1) * BLOCK_D + tl.arange(0, BLOCK_D)
    token, in_width = tl.load(index + position), features < width
    state = tl.load(layer + token * token_stride + features, mask=in_width).to(tl.float32)
    target = tl.load(targets + position * width + features, mask=in_width).to(tl.float32)
    blended = tl.load(of_state + position) * state + tl.load(of_target + position) * target
    tl.store(grad + token * width + features, blended.to(grad.dtype.element_ty), mask=in_width)


def moments(layers: Sequence[Tensor], index: Tensor, targets: Tensor) -> Tensor:
    layers, (depth, positions, width) = evenly_strided(layers), targets.shape
    out = targets.new_empty(3, depth, positions, dtype=torch.float32)
    if positions:
        with torch.cuda.device_of(out):
            moments_kernel[positions, depth](
                layers[0],
                distances_of(layers),
                index,
                targets,
                out,
                positions,
                width,
                layers[0].stride(0),
                ALIGNED=are_aligned(layers),
                num_warps=NUM_WARPS,
                **TILE,
            )
    return out


def blend(
    layer: Tensor, index: Tensor, targets: Tensor, of_state: Tensor, of_target: Tensor, grad: Tensor
) -> None:
    (layer,), (positions, width) = evenly_strided([layer]), targets.shape
    with torch.cuda.device_of(grad):
        blend_kernel[positions, triton.cdiv(width, TILE["BLOCK_D"])](
            layer,
            index,
            targets,
            of_state,
            of_target,
            grad,
            width,
            layer.stride(0),
            num_warps=NUM_WARPS,
            **TILE,
        )
