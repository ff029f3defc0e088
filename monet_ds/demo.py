"""Both recipes on tiny models, under DeepSpeed's own launcher."""

import json
import os
import subprocess
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from monet_ds.cluster.handover import local_command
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
    import torch

    results, ranks = [], min(_RANKS, torch.cuda.device_count() or _RANKS)
    for preset in _PRESETS:
        folder = unused_name(out.absolute() / preset)
        announce(f"\n== {preset} ==")
        config = write_preset(preset, folder)
        command = local_command(ranks, ["train", str(config), f"kernels={kernels}"], os.environ)
        if code := subprocess.run(command.words, env=command.environment, check=False).returncode:
            raise TrainingError(f"Training {preset} ended with exit code {code}. Its message is above.")
        records = map(json.loads, (folder / "run" / "metrics.jsonl").read_text().splitlines())
        losses = [record["eval/loss"] for record in records if "eval/loss" in record]
        results.append(DemoResult(preset, folder / "run", losses[0], losses[-1]))
    return results
