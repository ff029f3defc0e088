"""Compiles what the ops launch at the 8B models' shapes, and prints what the compiler made of it as JSON.

A script, because a process that has turned on Triton's interpreter cannot compile.
Usage: python -m tests.kernels.compile_kernels CAPABILITY DTYPE...
"""

import json
import math
import re
import subprocess
import sys
import tempfile
from types import SimpleNamespace

import torch
import triton
from triton.backends.compiler import GPUTarget

from tests.kernels import dry_run
from tests.kernels.dry_run import LLADA_VOCAB, QWEN_VOCAB, WIDTH, empty

_TILE_ACCESS = re.compile(r"tt\.(load|store) .*: tensor<([\dx]+)x!tt\.ptr<b?f(\d+)>")
_SMALLEST_TILE = 512


def run_ops(dtype, tokens, rows):
    for vocab in (LLADA_VOCAB, QWEN_VOCAB):
        head = empty(vocab, WIDTH, dtype=dtype)
        dry_run.run_loss(tokens, rows, head, trains=False)
        dry_run.run_loss(tokens, rows, head, rank=128)
        dry_run.run_loss(tokens, rows, head.requires_grad_())
    dry_run.run_pool(tokens, torch.arange(rows), torch.tensor(sorted({0, rows // 3, rows})), dtype)
    dry_run.run_alignment(tokens, torch.arange(rows), dtype)


def resources(cubin):
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(cubin)
        file.flush()
        command = [triton.knobs.nvidia.cuobjdump.path, "--dump-resource-usage", file.name]
        return {
            name: int(size)
            for name, size in re.findall(r"(\w+):(\d+)", subprocess.check_output(command, text=True))
        }


def describe(kernel):
    """A thread loads and stores `tile_bytes` of whole tiles, and `wide_bytes` 16 at a time."""
    tile_bytes, threads = {"load": 0, "store": 0}, 32 * kernel.metadata.num_warps
    for access, shape, bits in _TILE_ACCESS.findall(kernel.asm["ttgir"]):
        if (elements := math.prod(map(int, shape.split("x")))) >= _SMALLEST_TILE:
            tile_bytes[access] += elements * int(bits) // 8 // threads
    wide_bytes = {
        access: 16 * len(re.findall(rf"\b{name}\.global[.\w:]*\.(?:v4\.b32|v2\.b64)", kernel.asm["ptx"]))
        for access, name in (("load", "ld"), ("store", "st"))
    }
    used = resources(kernel.asm["cubin"])
    return {
        "name": kernel.name,
        "architecture": re.search(r"\.target sm_(\d+)", kernel.asm["ptx"])[1],
        "registers": used["REG"],
        "spilled_bytes": used["STACK"] + used["LOCAL"],
        "shared_bytes": kernel.metadata.shared + used["SHARED"],
        "tile_bytes": tile_bytes,
        "wide_bytes": wide_bytes,
    }


def main(capability, *dtypes):
    driver = SimpleNamespace(
        get_current_device=lambda: 0,
        get_current_stream=lambda device: 0,
        get_current_target=lambda: GPUTarget("cuda", int(capability), 32),
    )
    triton.runtime.driver.set_active(driver)
    compiled = {}

    def compile_only(kernel, *arguments, **options):
        result = kernel.run(*arguments, warmup=True, **options)
        compiled[result.hash] = result

    dtypes = [getattr(torch, name) for name in dtypes]
    with dry_run.launching(compile_only):
        for dtype in dtypes:
            run_ops(dtype, 4096, 2048)
        first = dict(compiled)
        # Triton specialises on 1, on multiples of 16, and on the alignment of a pointer.
        for tokens, rows in ((1, 1), (333, 17), (16_384, 16_001)):
            run_ops(dtypes[0], tokens, rows)
        recompiled, known = (
            [kernel.name for key, kernel in compiled.items() if key not in first],
            set(compiled),
        )
        # One trained token row makes an adapter of rank 1, whose own tiles are too narrow for wide loads.
        dry_run.run_loss(4096, 2048, empty(LLADA_VOCAB, WIDTH, dtype=dtypes[0]), rank=1)
    narrow = [describe(kernel) for key, kernel in compiled.items() if key not in known]
    print(
        json.dumps(
            {"kernels": list(map(describe, first.values())), "recompiled": recompiled, "narrow": narrow}
        )
    )


if __name__ == "__main__":
    main(*sys.argv[1:])
