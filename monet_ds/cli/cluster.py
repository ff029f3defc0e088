"""Declares the commands that prepare or start a run: `launch`, `pipeline`, `plan`, `tune` and `doctor`."""

import json
import os
import shlex
from collections.abc import Mapping
from contextlib import nullcontext
from pathlib import Path
from typing import Annotated

import typer

from monet_ds.cli.arguments import Config, Json, Overrides, Smoke, load, stdout_to_stderr
from monet_ds.cli.plan_view import show_plan
from monet_ds.cluster.gpu_types import ASSUMED_MEMORY, memory_of_type
from monet_ds.cluster.launcher import Launcher, Request
from monet_ds.cluster.slurm import Gpus
from monet_ds.commands.doctor.examination import examine
from monet_ds.commands.launch import training_job
from monet_ds.commands.pipeline.running import PipelineRun
from monet_ds.config.pipeline import load_pipeline
from monet_ds.recipes.registry import find_schema
from monet_ds.utils.environment import is_first_rank, prepare_process
from monet_ds.utils.errors import UserError
from monet_ds.utils.sizes import parse_memory

app = typer.Typer()


Hostfile = Annotated[Path | None, typer.Option(help="Run over ssh on the nodes that this file lists.")]
Slurm = Annotated[bool, typer.Option("--slurm", help="Submit to SLURM.")]
Nodes = Annotated[int | None, typer.Option(min=1, help="With --slurm: the number of nodes. Default: 1.")]
GpusOption = Annotated[
    str | None,
    typer.Option(
        metavar="[TYPE:]N", help="GPUs per node, such as 8 or h100:8. Default: all, or 1 with --slurm."
    ),
]
Gres = Annotated[
    str | None, typer.Option(help="With --slurm: generic resources, such as gpu:h100:8 in place of --gpus.")
]
GpuMemory = Annotated[
    str | None,
    typer.Option(help="The memory of each GPU, to check the plan against. Default: by its type, or 80GB."),
]
SkipPlan = Annotated[bool, typer.Option("--skip-plan", help="Start even if the run is estimated not to fit.")]
Time = Annotated[str | None, typer.Option(help="With --slurm: a job's time limit, such as 4:00:00.")]
Sbatch = Annotated[
    list[str] | None,
    typer.Option(metavar="OPTION", help="Pass an option to sbatch, as in --sbatch=--qos=high."),
]
Env = Annotated[
    list[str] | None,
    typer.Option(metavar="NAME", help="With --hostfile: also forward this environment variable."),
]
MasterAddr = Annotated[str | None, typer.Option(help="With --hostfile: the first node's address.")]
DryRun = Annotated[bool, typer.Option("--dry-run", help="Run the checks and print the commands only.")]


def _gpus(text: str | None) -> Gpus | None:
    return None if text is None else Gpus.parse(text)


def _memory(text: str | None) -> int | None:
    return None if text is None else parse_memory(text)


@app.command()
def launch(
    config: Config,
    overrides: Overrides = None,
    hostfile: Hostfile = None,
    slurm: Slurm = False,
    nodes: Nodes = None,
    gpus: GpusOption = None,
    time: Time = None,
    sbatch: Sbatch = None,
    env: Env = None,
    master_addr: MasterAddr = None,
    gres: Gres = None,
    gpu_memory: GpuMemory = None,
    skip_plan: SkipPlan = False,
    smoke: Smoke = False,
    dry_run: DryRun = False,
) -> None:
    """Check a run and download what it needs, then start it locally, over a hostfile or under SLURM."""
    environment = dict(os.environ)
    request = Request(
        hostfile,
        slurm,
        nodes,
        _gpus(gpus),
        time,
        sbatch or [],
        env or [],
        master_addr,
        gres,
        _memory(gpu_memory),
        not skip_plan,
    )
    with stdout_to_stderr() if dry_run else nullcontext():
        run_config = load(config, overrides, stand_ins=smoke, online=smoke)
        launcher = Launcher(request, environment, dry_run)
        job, has_work = training_job(config, overrides or [], run_config, launcher, smoke)
    if dry_run:
        print(shlex.join(launcher.preview(job).argv))
    elif has_work and slurm:
        launcher.submit(job)
    elif has_work:
        raise typer.Exit(launcher.run(job).code)


@app.command()
def pipeline(
    config: Annotated[Path, typer.Argument(help="A YAML config with `stages`.")],
    overrides: Overrides = None,
    hostfile: Hostfile = None,
    slurm: Slurm = False,
    nodes: Nodes = None,
    gpus: GpusOption = None,
    time: Time = None,
    sbatch: Sbatch = None,
    env: Env = None,
    master_addr: MasterAddr = None,
    gres: Gres = None,
    gpu_memory: GpuMemory = None,
    skip_plan: SkipPlan = False,
    dry_run: DryRun = False,
) -> None:
    """Run or resume a config's stages in order: locally, over a hostfile or as SLURM jobs."""
    environment = dict(os.environ)
    request = Request(
        hostfile,
        slurm,
        nodes,
        _gpus(gpus),
        time,
        sbatch or [],
        env or [],
        master_addr,
        gres,
        _memory(gpu_memory),
        not skip_plan,
    )
    with stdout_to_stderr() if dry_run else nullcontext():
        run = PipelineRun(load_pipeline(config, overrides or [], find_schema), request, environment, dry_run)
    if dry_run:
        print(*run.preview(), sep="\n")
    elif (code := run.start()) is not None:
        raise typer.Exit(code)
    else:
        print("\nEvery stage has finished.")
        _show_scores(run.scores(), run.score_titles())


def _show_scores(scores: Mapping[str, Mapping[str, float | None]], titles: Mapping[str, str]) -> None:
    """Prints a table with a row for each stage and a column for each score."""
    columns = {"accuracy": "accuracy", **titles}
    columns = {key: title for key, title in columns.items() if any(key in row for row in scores.values())}
    lines = {"": list(columns.values())} if scores else {}
    for stage, metrics in scores.items():
        lines[stage] = ["-" if metrics.get(key) is None else f"{metrics[key]:.1%}" for key in columns]
    for name, cells in lines.items():
        print(name.ljust(max(map(len, lines))), *(cell.rjust(16) for cell in cells))


@app.command()
def plan(
    config: Config,
    overrides: Overrides = None,
    nodes: Annotated[int, typer.Option(min=1)] = 1,
    gpus: Annotated[str, typer.Option(metavar="[TYPE:]N", help="GPUs per node, such as 8 or h100:8.")] = "8",
    gpu_memory: GpuMemory = None,
    as_json: Json = False,
) -> None:
    """Estimate a run's time, memory, traffic and disk, and recommend settings. Needs no GPU or weights.

    --json gives parameters, memory, time, traffic, disk, fits, recommended and problems, with sizes in bytes.
    """
    number, kind = Gpus.parse(gpus)
    if not number:
        raise UserError("--gpus must be at least 1.")
    gpu_bytes = _memory(gpu_memory) or memory_of_type(kind or "") or ASSUMED_MEMORY
    with stdout_to_stderr():
        run_config = load(config, overrides, stand_ins=True)
        prepare_process("auto")
        from monet_ds.commands.plan.plan import plan_run

        report = plan_run(run_config, nodes, number, gpu_bytes, kind)
    print(json.dumps(report, indent=2)) if as_json else show_plan(report)


@app.command()
def tune(
    config: Config,
    overrides: Overrides = None,
    gpus: Annotated[int | None, typer.Option(min=1, help="How many local GPUs to use. Default: all.")] = None,
    gpu_memory: Annotated[
        str | None, typer.Option(help="The memory per GPU, if the run must fit smaller GPUs than these.")
    ] = None,
    steps: Annotated[int, typer.Option(min=1, help="How many steps to time for each setting.")] = 3,
    as_json: Json = False,
) -> None:
    """Find the fastest settings that fit in memory, by timing training steps on this machine.

    It varies the token budget, activation checkpointing, compilation and keeping weights gathered.
    --json gives device, ranks, memory, trials, fastest and notes.
    """
    memory = _memory(gpu_memory)
    with stdout_to_stderr() if as_json else nullcontext():
        run_config = load(config, overrides, stand_ins=True)
        environment = dict(os.environ)
        prepare_process("auto")
        from monet_ds.cli import plan_view
        from monet_ds.commands.tune.search import Search

        search = Search(run_config, environment, gpus, memory, steps, plan_view.show_trial)
        plan_view.show_heading(search.measurements)
        measurements = search.run()
        plan_view.show_verdict(measurements, search.notes)
    if as_json:
        fastest = measurements.fastest and measurements.fastest.model_dump()
        print(
            json.dumps(
                measurements.model_dump(exclude={"config"}) | {"fastest": fastest, "notes": search.notes},
                indent=2,
            )
        )
    raise typer.Exit(0 if measurements.fastest else 1)


@app.command()
def doctor(as_json: Json = False) -> None:
    """Check libraries, devices, compilers and kernels. Under deepspeed, check all ranks and the network.

    --json gives healthy, and findings with name, status, detail, remedy and ranks.
    """
    with stdout_to_stderr():
        report = examine()
    if as_json and is_first_rank():
        print(json.dumps(report, indent=2), flush=True)
    elif is_first_rank():
        for finding in report["findings"]:
            ranks_note = f"  [{finding['ranks']}]" if finding["ranks"] else ""
            print(f"{finding['status']:<8}{finding['name']}: {finding['detail']}{ranks_note}")
            if finding["remedy"]:
                print(f"{'':<8}-> {finding['remedy']}")
        print(
            "No check has failed." if report["healthy"] else "Fix the failed checks before you train.",
            flush=True,
        )
    # Only rank 0 exits with an error. Otherwise the launcher could kill it before it has printed the report.
    raise typer.Exit(int(is_first_rank() and not report["healthy"]))
