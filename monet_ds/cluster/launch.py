"""`monet-ds launch`: check and fetch everything here, then hand over to DeepSpeed or SLURM."""

import re
import shutil
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from monet_ds.cluster import slurm
from monet_ds.cluster.forwarding import forwarded
from monet_ds.cluster.handover import Command, hand_over, local_command
from monet_ds.cluster.hostfile import Hosts, is_this_node, read_hostfile
from monet_ds.cluster.over_ssh import DEFAULT_PORT, SshJob
from monet_ds.cluster.variables import SIGNALS_FOLDER
from monet_ds.config.schema import LOGS_FOLDER, RunConfig
from monet_ds.environment import prepare_process
from monet_ds.errors import UserError
from monet_ds.files import writing
from monet_ds.progress import say
from monet_ds.recipes.registry import build_recipe
from monet_ds.smoke import check_smoke


@dataclass(frozen=True)
class Request:
    """The command's options."""

    config_path: Path
    overrides: Sequence[str]
    hostfile: Path | None
    slurm: bool
    nodes: int | None
    gpus: int | None
    time: str | None
    sbatch: Sequence[str]
    env: Sequence[str]
    master_addr: str | None
    smoke: bool
    dry_run: bool

    def __post_init__(self) -> None:
        if self.hostfile and self.slurm:
            raise UserError("Choose one of --hostfile and --slurm.")
        if self.hostfile and self.gpus is not None:
            raise UserError("--gpus does not go with --hostfile, whose slots give the ranks.")
        needs = {
            "nodes": "slurm",
            "time": "slurm",
            "sbatch": "slurm",
            "env": "hostfile",
            "master_addr": "hostfile",
        }
        for option, other in needs.items():
            if getattr(self, option) and not getattr(self, other):
                raise UserError(f"--{option.replace('_', '-')} needs --{other}.")
        if self.master_addr and not re.fullmatch(r"\w[\w.:-]*", self.master_addr, re.ASCII):
            raise UserError(f"--master-addr: {self.master_addr!r} is no name or address.")

    @property
    def arguments(self) -> list[str]:
        """What each rank runs."""
        return ["train", str(self.config_path.absolute()), *self.overrides, *["--smoke"] * self.smoke]


def _named_paths(config: RunConfig) -> list[Path]:
    """What every rank will open, as far as the config names it outright."""
    data = config.data_in_use
    sources = [*data.train.values(), *data.eval.values(), *data.test.values()]
    named = [config.deepspeed, config.model and config.model.path, data.file_list, data.weight_list]
    paths = (
        Path(each) for each in (*named, *(path for source in sources for path in source.path[:1])) if each
    )
    return [path for path in paths if path.is_absolute() and path.exists()]


class Launch:
    """Making one checks, fetches and indexes. `environment` is the user's, without this node's defaults."""

    def __init__(self, config: RunConfig, request: Request, environment: Mapping[str, str]) -> None:
        self.config, self.request, self.environment = config, request, dict(environment)
        self.allocation = None
        self.hosts: Hosts | None = read_hostfile(request.hostfile) if request.hostfile else None
        self._forwarded = forwarded(environment, request.env) if self.hosts else {}
        if request.smoke:
            check_smoke(config)
        if request.slurm:
            if not request.dry_run:
                slurm.check_client()
            self.allocation = slurm.Allocation.of(request.nodes, request.gpus, request.time, request.sbatch)
            if not request.smoke:
                self.allocation.check_time()

        prepare_process(config.kernels)
        self.ranks = self._count_ranks()
        from monet_ds.cluster.preflight import check_run

        recipe = build_recipe(config)
        self.has_work = check_run(config, recipe, self.ranks, queued=request.slurm, smoke=request.smoke)
        if recipe.bases:  # a user's recipe may fetch more as it builds its model
            for variables in (self.environment, self._forwarded):
                variables.setdefault("HF_HUB_OFFLINE", "1")
        cached = [base.folder for base in recipe.bases.values() if self.environment["HF_HUB_OFFLINE"] == "1"]
        self._inputs = list(dict.fromkeys([request.config_path.absolute(), *_named_paths(config), *cached]))

    def preview(self) -> Command:
        return self._command(self.config.output_dir / ".launch-XXXXXXXX", DEFAULT_PORT)

    def start(self) -> int:
        """Returns the exit code."""
        if self.allocation:
            with writing(self._logs):
                self._logs.mkdir(parents=True, exist_ok=True)
            job = slurm.submit(self.preview())
            log = "" if self.allocation.names_its_log else f" Its log will be {self._logs}/slurm-{job}.log"
            say(f"Submitted job {job}, for {self.ranks} rank{'s' * (self.ranks > 1)}.{log}")
            return 0
        with self._private_folder() as folder:
            port = DEFAULT_PORT
            if over_ssh := self._over_ssh(folder):
                with writing(f"to {folder}"):
                    over_ssh.write()
                port = over_ssh.probe(self._inputs)
            return hand_over(self._command(folder, port), folder)

    @property
    def _logs(self) -> Path:
        return self.config.output_dir / LOGS_FOLDER

    def _command(self, folder: Path, port: int) -> Command:
        request = self.request
        if self.allocation:
            return self.allocation.command(request.arguments, self.environment, self._logs, request.smoke)
        if over_ssh := self._over_ssh(folder):
            patience = self.config.timeouts.node
            return over_ssh.command(request.arguments, self.environment, request.master_addr, port, patience)
        return local_command(self.ranks, request.arguments, self.environment | {SIGNALS_FOLDER: str(folder)})

    def _over_ssh(self, folder: Path) -> SshJob | None:
        if not self.hosts or (len(self.hosts) == 1 and is_this_node(*self.hosts)):
            return None
        return SshJob(self.hosts, folder, self._forwarded | {SIGNALS_FOLDER: str(folder)})

    def _count_ranks(self) -> int:
        import torch

        if self.allocation or self.hosts:
            return self.allocation.ranks if self.allocation else sum((self.hosts or {}).values())
        present, wanted = torch.cuda.device_count(), self.request.gpus
        if wanted == 0:
            raise UserError(
                "--gpus 0 needs --slurm. To train on this node's CPU, set CUDA_VISIBLE_DEVICES=''."
            )
        if wanted and 0 < present < wanted:
            raise UserError(f"--gpus is {wanted}, but this node shows {present}.")
        return wanted or present or 1

    @contextmanager
    def _private_folder(self) -> Iterator[Path]:
        with writing(f"to output_dir {self.config.output_dir}"):
            self.config.output_dir.mkdir(parents=True, exist_ok=True)
            folder = Path(tempfile.mkdtemp(prefix=".launch-", dir=self.config.output_dir))
        try:
            yield folder
        finally:
            shutil.rmtree(folder, ignore_errors=True)
