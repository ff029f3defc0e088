"""Both recipes on tiny models, under DeepSpeed's own launcher."""

import json
import os
import subprocess
import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

from monet_ds.environment import free_port
from monet_ds.errors import TrainingError
from monet_ds.files import unused_name
from monet_ds.presets.catalogue import write_preset

_PRESETS = ("tiny-latent", "tiny-llada")
_RANKS = 2


@dataclass(frozen=True)
class DemoResult:
    preset: str
    folder: Path
    loss_before: float
    loss_after: float


def run_demo(out: Path, kernels: str, announce: Callable[[str], None]) -> list[DemoResult]:
    results = []
    for preset in _PRESETS:
        folder = unused_name(out.absolute() / preset)
        announce(f"\n== {preset} ==")
        config = write_preset(preset, folder)
        command, environment = _launcher_command(
            ["--module", "monet_ds", "train", str(config), f"kernels={kernels}"]
        )
        if code := subprocess.run(command, env=environment, check=False).returncode:
            raise TrainingError(f"Training {preset} ended with exit code {code}. Its message is above.")
        records = map(json.loads, (folder / "run" / "metrics.jsonl").read_text().splitlines())
        losses = [record["eval/loss"] for record in records if "eval/loss" in record]
        results.append(DemoResult(preset, folder / "run", losses[0], losses[-1]))
    return results


def _launcher_command(program: Sequence[str]) -> tuple[list[str], dict[str, str]]:
    """The `deepspeed` command and environment for two local ranks, or for one if there is a single GPU."""
    import torch

    environment = dict(os.environ)
    # A hostfile that does not exist keeps the launcher from finding a site's own, in /job/hostfile.
    options = ["--hostfile", "", "--master_addr", "127.0.0.1", "--master_port", str(free_port()), "--quiet"]
    if torch.cuda.is_available():
        # With --num_gpus the launcher would disregard the devices that the user has chosen.
        visible = os.environ.get("CUDA_VISIBLE_DEVICES") or ",".join(
            map(str, range(torch.cuda.device_count()))
        )
        environment["CUDA_VISIBLE_DEVICES"] = ",".join(visible.split(",")[:_RANKS])
    else:
        environment.setdefault("DS_ACCELERATOR", "cpu")
        options += ["--num_gpus", str(_RANKS)]
    return [sys.executable, "-m", "deepspeed.launcher.runner", *options, *program], environment
