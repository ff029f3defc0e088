"""Runs every check that needs a GPU, offline and within ten minutes on one H100: make gpu-check

The tests, the kernel benchmarks and a few steps of each recipe must pass. The comparisons then use the
remaining time. Run it in a checkout. It writes each part's log and figures to a folder.
"""

import argparse
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import psutil
import torch

from monet_ds.benchmarks.full_size import FAMILIES

_TESTS = [
    "tests/kernels",
    "tests/models/test_packed_attention.py",
    "tests/models/test_options.py",
    "tests/recipes/latent/test_preparation.py",
    "tests/recipes/llada/test_sampler.py",
]
_LAST_LINES = 15


class Part(NamedTuple):
    """Describes one test run or benchmark of the check."""

    name: str
    arguments: Sequence[object]
    """The Python interpreter gets these arguments."""
    needs_seconds: float = 0
    """An optional part starts only if more than this much time is left. With 0, the part is required."""


def list_parts(out: Path, models: Path, seconds: float, is_rehearsal: bool) -> list[Part]:
    """Returns the parts in running order. A rehearsal uses small models, so that a CPU can run it."""
    sizes = ("small",) * 3 if is_rehearsal else ("2b", "1b", "8b")
    qwen, llada, large_llada = f"qwen3-vl-{sizes[0]}", f"llada-{sizes[1]}", f"llada-{sizes[2]}"
    few_steps = ["train.max_steps=3", "train.global_batch_size=2"] if is_rehearsal else ["train.max_steps=5"]
    shared = ["lora={}", *few_steps, "--folder", models, "--tokens", 128 if is_rehearsal else 1024]
    # A user would choose these settings at full size.
    tuned = ["train.micro_batch_tokens=8192", "train.activation_checkpointing=true"]
    tuned += [] if is_rehearsal else ["train.global_batch_size=16", "train.compile=true"]
    large_qwen, batches = (
        "qwen3-vl-small" if is_rehearsal else "qwen3-vl-8b",
        (1,) if is_rehearsal else (4, 8),
    )

    families = [f"{family}-{sizes[1]}" for family in FAMILIES]
    ranks = 2 if torch.cuda.device_count() > 1 else 1

    def module(name: str, *arguments: object) -> list[object]:
        return ["-m", f"monet_ds.benchmarks.{name}", *arguments]

    def comparison(name: str, needs_seconds: float, *arguments: object) -> Part:
        return Part(
            name, module(name, "--ranks", ranks, "--out", out / f"{name}.json", *arguments), needs_seconds
        )

    rolled_out = ["qwen3-vl-thin", "--rounds", 1] if is_rehearsal else ["qwen3-vl-thin", qwen, llada]
    sampling = ["--folder", models, "--rows", 1 if is_rehearsal else 8]
    kernels = ["kernels/benchmarks/run.py", "--out", out / "kernels", "--seconds", round(seconds / 3)]
    return [
        Part("tests", ["-m", "pytest", "-q", "-m", "not slow" if is_rehearsal else "", *_TESTS]),
        Part("latent", module("step", qwen, *shared)),
        Part("llada", module("step", llada, *shared)),
        Part("flexmdm", module("step", llada, "recipe=flexmdm", *shared)),
        Part("llada2", module("step", f"llada2-{sizes[1]}", *shared)),  # It has both blocks and experts.
        Part("kernels", kernels),
        Part(
            "rollouts",
            module("rollouts", *rolled_out, "--folder", models, "--out", out / "rollouts.json"),
            40,
        ),
        Part("llada_8b", module("step", large_llada, *shared, *tuned), 90),
        Part("latent_8b", module("step", large_qwen, *shared, *tuned, "latent.cuda_graph=true"), 150),
        Part("samplers", module("samplers", *families, *sampling, "--out", out / "samplers.json"), 90),
        *(
            Part(name, module("step", f"{name}-{sizes[1]}", *shared), 40)
            for name in FAMILIES
            if name != "llada2"
        ),
        Part("latent_moe", module("step", f"qwen3-vl-moe-{sizes[0]}", *shared), 50),
        comparison(
            "beside_trainer", 200, large_llada, *shared, *tuned, *(f"--trainer-batch={n}" for n in batches)
        ),
        comparison(
            "stages", 240, *["--model=qwen3-vl-8b"] * (not is_rehearsal), "lora={}", *few_steps, *tuned
        ),
        Part("compiled", ["-m", "pytest", "-q", "tests/models/test_compiling.py"], 180),
        comparison("host", 600),
        Part("two_ranks", ["-m", "pytest", "-q", "tests/recipes/latent/test_training.py"], 240),
        Part("rl", ["-m", "pytest", "-q", "tests/recipes/rl/test_training.py"], 240),
        Part("families", ["-m", "pytest", "-q", "tests/recipes/llada/test_family_training.py"], 240),
    ]


def run_part(part: Part, log: Path, seconds: float) -> str:
    """Runs a part for at most `seconds`, and returns its outcome in words."""
    if seconds <= part.needs_seconds:
        return "not run, for lack of time"
    offline = os.environ | {"HF_HUB_OFFLINE": "1", "WANDB_MODE": "disabled"}
    with log.open("w") as file:
        argv = [sys.executable, *map(str, part.arguments)]
        process = subprocess.Popen(argv, env=offline, stdout=file, stderr=subprocess.STDOUT)
        try:
            return "failed" if process.wait(seconds) else "passed"
        except subprocess.TimeoutExpired:
            return "ended, for lack of time"
        finally:
            _kill_tree(process)


def _kill_tree(process: subprocess.Popen[bytes]) -> None:
    """Kills the process and its children, if it is still running."""
    if process.poll() is None:
        for each in [*psutil.Process(process.pid).children(recursive=True), process]:
            with suppress(psutil.NoSuchProcess):
                each.kill()
        process.wait()


def run_parts(parts: Sequence[Part], out: Path, seconds: float) -> bool:
    """Runs the parts in order, and returns whether all required parts passed and no optional part failed."""
    deadline, lines, is_ok = time.monotonic() + seconds, [], True
    for part in parts:
        started, log = time.monotonic(), out / f"{part.name}.log"
        log.unlink(missing_ok=True)
        outcome = run_part(part, log, deadline - started)
        is_ok &= outcome == "passed" or (outcome != "failed" and part.needs_seconds > 0)
        lines.append(f"{part.name}: {outcome} ({time.monotonic() - started:.0f} s)")
        printed = log.read_text(errors="replace").splitlines()[-_LAST_LINES:] if log.exists() else []
        print(f"== {lines[-1]}", *printed, sep="\n", flush=True)
    (out / "summary.txt").write_text("\n".join(lines) + "\n")
    print("", *lines, f"Logs and figures: {out}", sep="\n")
    return is_ok


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path, default=Path("gpu-check"))
    parser.add_argument("--seconds", type=float, default=570, help="the time limit for all parts together")
    parser.add_argument("--rehearse", action="store_true", help="use small models, which a CPU can run")
    parser.add_argument("--only", nargs="+", metavar="PART", help="run only these parts of the summary")
    arguments = parser.parse_args()
    if not Path(_TESTS[0]).is_dir():
        parser.error("run this at the top of a checkout of monet-ds, which has the tests")
    if not (torch.cuda.is_available() or arguments.rehearse):
        parser.error("PyTorch sees no GPU. To try the command itself on a CPU, add --rehearse")
    out = arguments.out.absolute()
    out.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory() as models:
        parts = list_parts(out, Path(models), arguments.seconds, arguments.rehearse)
        names = [part.name for part in parts]
        if unknown := [name for name in arguments.only or () if name not in names]:
            parser.error(f"there is no part {unknown[0]}. The parts are {', '.join(names)}")
        parts = [part for part in parts if part.name in (arguments.only or names)]
        raise SystemExit(not run_parts(parts, out, arguments.seconds))


if __name__ == "__main__":
    main()
