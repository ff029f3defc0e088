"""Submitting the shipped sbatch script."""

import re
import shlex
import shutil
import subprocess
import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from monet_ds.cluster.handover import Command
from monet_ds.cluster.variables import PYTHON
from monet_ds.errors import UserError
from monet_ds.files import shipped_folder

# A rank has its own thread, two that load data, and NCCL's. SLURM's default is one core a node.
_CORES_A_GPU = 4
_SMOKE_MINUTES = 30
_OF_THE_CLIENT = ("SLURM_CONF", "SLURM_CLUSTERS", "SLURM_JWT")
_DECIDED = re.compile(r"-[NnG]|--(nodes|ntasks|gpus)|--gres=.*gpu|--gres$")


@dataclass(frozen=True)
class Allocation:
    nodes: int
    gpus: int
    """On each node. With 0, a node runs one rank on its CPU."""
    time: str | None
    options: Sequence[str]

    @classmethod
    def of(
        cls, nodes: int | None, gpus: int | None, time: str | None, options: Sequence[str]
    ) -> "Allocation":
        try:
            words = [word for option in options for word in shlex.split(option)]
        except ValueError as error:
            raise UserError(f"--sbatch: {error}.") from error
        if decided := next(filter(_DECIDED.match, words), None):
            raise UserError(
                f"--sbatch {decided}: use --nodes and --gpus, so that the batch sizes are checked."
            )
        return cls(nodes or 1, int(_has_gpus()) if gpus is None else gpus, time, words)

    @property
    def ranks(self) -> int:
        return self.nodes * max(1, self.gpus)

    def command(
        self, arguments: Sequence[str], environment: Mapping[str, str], logs: Path, smoke: bool
    ) -> Command:
        words = [
            "sbatch",
            "--parsable",
            f"--nodes={self.nodes}",
            f"--output={str(logs).replace('%', '%%')}/slurm-%j.log",
        ]
        if self.gpus:
            words.append(f"--gpus-per-node={self.gpus}")
            if not any(word.startswith(("--cpus-per", "-c", "--exclusive")) for word in self.options):
                words.append(f"--cpus-per-task={_CORES_A_GPU * self.gpus}")
        if self.time or smoke:
            words.append(f"--time={self.time or _SMOKE_MINUTES}")
        script = shipped_folder("launch") / "job.sbatch"
        # Another job's variables, where this runs inside one, would describe the wrong allocation.
        own = {
            name: value
            for name, value in environment.items()
            if name.startswith(_OF_THE_CLIENT) or not name.startswith(("SLURM_", "CUDA_VISIBLE_DEVICES"))
        }
        return Command([*words, *self.options, str(script), *arguments], own | {PYTHON: sys.executable})


def check_client() -> None:
    if not shutil.which("sbatch"):
        raise UserError("There is no sbatch here. Run this on the cluster's login node, or use --hostfile.")


def submit(command: Command) -> str:
    """Returns the job's id."""
    result = subprocess.run(
        command.words, env=command.environment, capture_output=True, text=True, check=False
    )
    if result.returncode or not result.stdout.strip():
        raise UserError(
            f"SLURM refused the job:\n{result.stderr.strip()}\nPass your site's options with --sbatch, as in "
            "--sbatch=--partition=NAME."
        )
    sys.stderr.write(result.stderr)
    return result.stdout.split()[-1].partition(";")[0]


def _has_gpus() -> bool:
    if not shutil.which("sinfo"):
        return True
    result = subprocess.run(
        ["sinfo", "--noheader", "--format=%G"], capture_output=True, text=True, check=False
    )
    return result.returncode != 0 or "gpu" in result.stdout
