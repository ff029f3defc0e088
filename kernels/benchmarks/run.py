"""Times the ops beside their peers and their floors, with peak memory, on the GPU if there is one.

Triton's interpreter is never timed: on a CPU only the PyTorch backend runs.
"""

import argparse
import json
import os
import platform
from collections.abc import Iterator, Sequence
from contextlib import suppress
from importlib.metadata import PackageNotFoundError, version
from pathlib import Path
from typing import Any

import torch
from cases import OURS, Call, Case, align_case, loss_case, pool_case
from measure import gpu_seconds, median_seconds, peak_bytes
from torch import Tensor

LOSS_SHAPES = {"cuda": (4096, 4096, 126_464), "cpu": (2048, 576, 49_152), "small": (64, 32, 1000)}
POOL_SHAPES = {"cuda": (37, 2048, 4096), "cpu": (37, 2048, 4096), "small": (3, 256, 64)}
QWEN_VOCAB = 151_936
TOLERANCES = {torch.float32: 1e-4, torch.bfloat16: 1e-2}
PACKAGES = ("torch", "triton", "liger-kernel", "cut-cross-entropy")

Record = dict[str, Any]


def build_cases(size: str, like: Tensor, peers: bool, sweep: bool) -> Iterator[Case]:
    rows, width, vocab = LOSS_SHAPES[size]
    for train_head in (False, True):
        yield loss_case(rows, width, vocab, 0.5, train_head, peers, like)
    for backward in (False, True):
        yield pool_case(*POOL_SHAPES[size], backward, like)
    yield align_case(*POOL_SHAPES[size], like)
    if sweep:
        for count, rate in ((rows // 8, 0.5), (rows, 0.1), (rows, 1.0), (4 * rows, 0.5)):
            yield loss_case(count, width, vocab, rate, False, False, like)
        for train_head in (False, True) if size == "cuda" else ():
            yield loss_case(rows, width, QWEN_VOCAB, 0.5, train_head, False, like)


def largest_error(results: Sequence[Tensor], expected: Sequence[Tensor]) -> float:
    pairs = zip(results, expected, strict=True)
    errors = [(result.float() - wanted.float()).norm() / wanted.float().norm() for result, wanted in pairs]
    return float(torch.stack(errors).max())


def check_variant(name: str, call: Call, expected: Sequence[Tensor], tolerance: float) -> Record:
    """A peer may be missing or inexact, and is listed as such. Ours may not."""
    is_ours = name.startswith(OURS)
    try:
        error = largest_error(call(), expected)
    except Exception as failure:
        if is_ours:
            raise
        return {"cannot_run": f"{type(failure).__name__}: {failure}".splitlines()[0][:120]}
    if is_ours and not error <= tolerance:
        raise SystemExit(f"{name} differs from plain PyTorch by {error:.2g}, so it was not timed.")
    return {"error": error, "is_exact": error <= tolerance}


def measure_case(case: Case, like: Tensor, repeats: int) -> list[Record]:
    expected, tolerance = case.expected(), TOLERANCES[like.dtype]
    records = {name: check_variant(name, call, expected, tolerance) for name, call in case.variants.items()}
    runnable = {name: call for name, call in case.variants.items() if "error" in records[name]}
    calls = dict([*runnable.items(), case.floor])
    for name, seconds in median_seconds(calls, like.device, repeats).items():
        record = records.setdefault(name, {})
        record |= {"ms": 1000 * seconds, "peak_mib": peak_bytes(calls[name], like.device) / 2**20}
        if like.is_cuda:
            record["gpu_ms"] = 1000 * gpu_seconds(calls[name])
    return [{"case": case.name, "shape": case.shape, "variant": name, **own} for name, own in records.items()]


def describe(record: Record, baseline: Record) -> str:
    if "cannot_run" in record:
        return f"cannot run ({record['cannot_run']})"
    text = f"{record['ms']:9.2f} ms {baseline['ms'] / record['ms']:6.2f}x {record['peak_mib']:8.0f} MiB"
    if "gpu_ms" in record:
        text += f"  busy {record['gpu_ms']:7.3f} ms"
    if "error" in record:
        text += f"  error {record['error']:.1e}" + ", inexact" * (not record["is_exact"])
    return text


def describe_setting(like: Tensor) -> dict[str, str]:
    cpu = f"{platform.machine()} CPU, {torch.get_num_threads()} threads"
    setting = {"device": torch.cuda.get_device_name() if like.is_cuda else cpu, "dtype": str(like.dtype)}
    for package in PACKAGES:
        with suppress(PackageNotFoundError):
            setting[package] = version(package)
    return setting


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--repeats", type=int, default=5, help="timed calls, of which the median is reported")
    parser.add_argument("--small", action="store_true", help="tiny shapes, to see that the benchmark runs")
    parser.add_argument("--peers", action="store_true", help="add torch.compile, Liger and others")
    parser.add_argument("--sweep", action="store_true", help="add other row counts, mask rates and heads")
    parser.add_argument("--json", type=Path, help="also write the results to this file")
    arguments = parser.parse_args()
    if arguments.repeats < 1:
        parser.error("--repeats must be at least 1")

    torch.manual_seed(0)
    on_gpu = torch.cuda.is_available()
    like = torch.empty(0, device="cuda", dtype=torch.bfloat16) if on_gpu else torch.empty(0)
    setting = describe_setting(like)
    os.environ.setdefault("KINETO_LOG_LEVEL", "6")  # the profiler is talkative
    print(", ".join(f"{key} {value}" for key, value in setting.items()))

    records = []
    size = "small" if arguments.small else like.device.type
    for case in build_cases(size, like, arguments.peers, arguments.sweep):
        print(f"\n{case.name} ({case.shape})")
        measured = measure_case(case, like, arguments.repeats)
        baseline = next(record for record in measured if "ms" in record)
        for record in measured:
            print(f"  {record['variant']:<36}{describe(record, baseline)}", flush=True)
        records += measured
    if arguments.json:
        arguments.json.write_text(json.dumps({"version": 1, **setting, "results": records}, indent=2) + "\n")


if __name__ == "__main__":
    main()
