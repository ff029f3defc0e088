"""Compiles every kernel for the architecture on the command line, and prints their names.

A script, because a process that has turned on Triton's interpreter cannot compile.
"""

import itertools
import sys

import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource

from monet_kernels.align import triton_backend as align
from monet_kernels.loss import triton_backend as loss
from monet_kernels.pool import triton_backend as pool


def variants(dtype, flag):
    """(kernel, argument types in order, constants, warps) at the shapes of an 8B model."""
    data, index = f"*{dtype}", "*i64"
    yield (
        pool.pool_kernel,
        [data, index, index, index, data, "i32", "i32", "i32", "i32"],
        {"ALIGNED": flag, **pool.FORWARD_TILE},
        pool.NUM_WARPS,
    )
    yield (
        pool.spread_kernel,
        [data, index, index, index, "*fp32", data, index, "i32", "i32"],
        {"ALIGNED": flag, **pool.BACKWARD_TILE},
        pool.NUM_WARPS,
    )
    yield (
        align.moments_kernel,
        [data, index, index, data, "*fp32", "i32", "i32", "i32"],
        {"ALIGNED": flag, **align.TILE},
        align.NUM_WARPS,
    )
    yield (
        align.blend_kernel,
        [data, index, data, "*fp32", "*fp32", data, "i32", "i32"],
        align.TILE,
        align.NUM_WARPS,
    )
    yield (
        loss.cross_entropy_kernel,
        ["*fp32", index, "*fp32", "*fp32", data, "i32", "i32"],
        {"WITH_GRAD": flag, **loss.tile_for(151_936)},
        loss.NUM_WARPS,
    )
    yield (
        loss.scale_rows_kernel,
        ["*fp32", "*fp32", data, index, "i32", "i32"],
        {"SCATTER": flag, **loss.tile_for(4096 if flag else 128)},
        loss.NUM_WARPS,
    )


def compile_variant(kernel, types, constants, warps, capability):
    signature = dict(zip(kernel.arg_names, types + ["constexpr"] * len(constants), strict=True))
    unaligned = {"latent_size", *kernel.do_not_specialize, *kernel.do_not_specialize_on_alignment}
    attributes = {
        (number,): [["tt.divisibility", 16]]
        for number, name in enumerate(kernel.arg_names[: len(types)])
        if name not in unaligned
    }
    source = ASTSource(kernel, signature, constants, attributes)
    return triton.compile(source, target=GPUTarget("cuda", capability, 32), options={"num_warps": warps})


if __name__ == "__main__":
    capability = int(sys.argv[1])
    for dtype, flag in itertools.product(["fp32", "bf16", "fp16"], [True, False]):
        for variant in variants(dtype, flag):
            compiled = compile_variant(*variant, capability)
            assert compiled.asm["cubin"]
            assert f".target sm_{capability}" in compiled.asm["ptx"]
            if flag:
                assert "ld.global.v4" in compiled.asm["ptx"], f"{compiled.name} has no 16-byte loads"
            print(compiled.name)
