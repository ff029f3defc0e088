"""The commands that come before a large run: `launch`, `plan` and `doctor`."""

import json
import os
import shlex
from contextlib import nullcontext
from pathlib import Path
from typing import Annotated

import typer

from monet_ds.cli.arguments import Config, Json, Overrides, Smoke, load, only_the_report
from monet_ds.cli.plan_view import show_plan
from monet_ds.cluster.launch import Launch, Request
from monet_ds.doctor.examination import examine
from monet_ds.environment import is_first_rank, prepare_process
from monet_ds.sizes import parse_memory

app = typer.Typer()


@app.command()
def launch(
    config: Config,
    overrides: Overrides = None,
    hostfile: Annotated[Path | None, typer.Option(help="Run over ssh on the nodes that it lists.")] = None,
    slurm: Annotated[bool, typer.Option("--slurm", help="Submit a SLURM job.")] = False,
    nodes: Annotated[int | None, typer.Option(min=1, help="With --slurm. Default: 1.")] = None,
    gpus: Annotated[
        int | None, typer.Option(min=0, help="On each node. Default: all here, 1 with --slurm.")
    ] = None,
    time: Annotated[str | None, typer.Option(help="With --slurm: the time limit, such as 4:00:00.")] = None,
    sbatch: Annotated[
        list[str] | None, typer.Option(metavar="OPTION", help="For sbatch: --sbatch=--qos=high.")
    ] = None,
    env: Annotated[
        list[str] | None, typer.Option(metavar="NAME", help="With --hostfile: forward this too.")
    ] = None,
    master_addr: Annotated[
        str | None, typer.Option(help="With --hostfile: the first node's address.")
    ] = None,
    smoke: Smoke = False,
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Check, print the command, and stop.")] = False,
) -> None:
    """Check and fetch all that a run needs, then start it here, over a hostfile or under SLURM."""
    environment = dict(os.environ)
    request = Request(
        config,
        overrides or [],
        hostfile,
        slurm,
        nodes,
        gpus,
        time,
        sbatch or [],
        env or [],
        master_addr,
        smoke,
        dry_run,
    )
    with only_the_report() if dry_run else nullcontext():
        checked = Launch(load(config, overrides), request, environment)
    if dry_run:
        print(shlex.join(checked.preview().words))
    elif checked.has_work:
        raise typer.Exit(checked.start())


@app.command()
def plan(
    config: Config,
    overrides: Overrides = None,
    nodes: Annotated[int, typer.Option(min=1)] = 1,
    gpus: Annotated[int, typer.Option(min=1, help="On each node.")] = 8,
    gpu_memory: Annotated[str, typer.Option(help="Of each GPU.")] = "80GB",
    as_json: Json = False,
) -> None:
    """Estimate a run's memory, traffic and disk, and recommend settings. It needs no GPU and no weights."""
    gpu_bytes = parse_memory(gpu_memory)
    with only_the_report():
        run = load(config, overrides)
        prepare_process("auto")
        from monet_ds.planning.plan import plan_run

        report = plan_run(run, nodes, gpus, gpu_bytes)
    print(json.dumps(report, indent=2)) if as_json else show_plan(report)


@app.command()
def doctor(as_json: Json = False) -> None:
    """Check libraries, devices, compilers and kernels; under deepspeed, every rank's, and the network."""
    with only_the_report():
        report = examine()
    if as_json and is_first_rank():
        print(json.dumps(report, indent=2), flush=True)
    elif is_first_rank():
        for finding in report["findings"]:
            place = f"  [{finding['ranks']}]" if finding["ranks"] else ""
            print(f"{finding['status']:<8}{finding['name']}: {finding['detail']}{place}")
            if finding["remedy"]:
                print(f"{'':<8}-> {finding['remedy']}")
        print(
            "No check has failed." if report["healthy"] else "Mend what has failed before you train.",
            flush=True,
        )
    # Only rank 0 fails, or the launcher could end it before it has printed.
    raise typer.Exit(int(is_first_rank() and not report["healthy"]))
