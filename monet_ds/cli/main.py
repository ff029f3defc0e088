"""Defines the `monet-ds` command. It imports torch late, so that help and config errors appear at once."""

import atexit
import gc
import os
import signal
import sys
import threading
import time
from contextlib import nullcontext
from pathlib import Path
from typing import Annotated

import typer

from monet_ds.cli import cluster, configs, data, recipes, report
from monet_ds.cli.arguments import Config, Ema, Overrides, Smoke, load, load_stored, stdout_to_stderr
from monet_ds.commands.demo import run_demo
from monet_ds.commands.export.exporting import ExportOptions, run_export
from monet_ds.commands.generate import report_as_json, run_answer_scoring, run_likelihood
from monet_ds.commands.smoke import run_smoke
from monet_ds.commands.train import run_scoring, run_training
from monet_ds.config.data import Split
from monet_ds.config.schema import Kernels, Precision
from monet_ds.config.stored_runs import CheckpointSelector
from monet_ds.recipes.registry import find_schema
from monet_ds.recipes.saved_models import load_for_decoding
from monet_ds.utils.devices import restore_visible_devices
from monet_ds.utils.environment import is_first_rank
from monet_ds.utils.errors import UserError
from monet_ds.utils.variables import DIRECTORY
from monet_ds.utils.versions import __version__

_SECONDS_TO_EXIT = 10
_SECONDS_FOR_FIRST_RANK_TO_REPORT = 10
_YOUNG_COLLECTIONS_PER_FULL = 1000

app = typer.Typer(add_completion=False, no_args_is_help=True, pretty_exceptions_enable=False)
app.add_typer(configs.app)
app.add_typer(report.app)
app.add_typer(data.app, name="data")
app.add_typer(recipes.app)
app.add_typer(cluster.app)


def _print_version(is_asked: bool) -> None:
    if is_asked:
        print(f"monet-ds {__version__}")
        raise typer.Exit


@app.callback()
def _general_options(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, is_eager=True, help="Print the version.")
    ] = False,
    local_rank: Annotated[int, typer.Option("--local_rank", hidden=True)] = 0,
) -> None:
    """Latent visual reasoning SFT and masked-diffusion training on DeepSpeed ZeRO-3."""


@app.command()
def demo(
    out: Annotated[Path, typer.Option(help="The folder for the models, data and runs.")] = Path("runs/demo"),
    kernels: Annotated[Kernels, typer.Option(help="Without a GPU, triton runs in its interpreter.")] = "auto",
) -> None:
    """Train tiny-latent and tiny-llada on two ZeRO-3 ranks."""
    results, page = run_demo(out, kernels, announce=typer.echo)
    print()
    for result in results:
        print(f"{result.preset}: held-out loss {result.loss_before:.4f} -> {result.loss_after:.4f}")
        print(f"  results in {result.folder}")
    print(f"Open the report in a browser: {page}")


@app.command()
def train(config: Config, overrides: Overrides = None, smoke: Smoke = False) -> None:
    """Train or resume in one process. For several ranks: deepspeed --module monet_ds train CONFIG."""
    (run_smoke if smoke else run_training)(load(config, overrides, stand_ins=smoke, online=smoke))


@app.command("eval")
def evaluate(
    run: Annotated[Path, typer.Argument(help="A run folder, one of its checkpoints, or a run config.")],
    overrides: Overrides = None,
    checkpoint: Annotated[
        str | None, typer.Option(help="best (default), last, a step, or none for the untrained model.")
    ] = None,
    ema: Ema = None,
    split: Annotated[Split | None, typer.Option(help="Default: test, if the config has data.test.")] = None,
    answers: Annotated[
        Path | None,
        typer.Option(metavar="FILE", help="Generate answers to this file's rows, and score them."),
    ] = None,
    likelihood: Annotated[
        bool,
        typer.Option(
            "--likelihood", help="Estimate a diffusion model's likelihood per row, and a perplexity bound."
        ),
    ] = False,
    output: Annotated[
        Path | None, typer.Option(help="With --answers or --likelihood: write the JSON report here.")
    ] = None,
    predictions: Annotated[
        Path | None,
        typer.Option(metavar="FILE", help="With --answers: write a TSV file for VLMEvalKit here."),
    ] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print the scores as JSON.")] = False,
) -> None:
    """Compute a run's held-out loss, or score the answers or the likelihood of a run or a model.

    It runs in one process or under deepspeed.
    """
    if answers and (split or likelihood):
        raise UserError("--answers cannot be combined with --likelihood or --split.")
    if output and not (answers or likelihood):
        raise UserError("--output needs --answers or --likelihood.")
    if predictions and not answers:
        raise UserError("--predictions needs --answers.")
    selector = CheckpointSelector(run, checkpoint, ema)
    with stdout_to_stderr() if as_json else nullcontext():
        if answers:
            report = run_answer_scoring(
                *load_for_decoding(selector, overrides or [], find_schema), answers, output, predictions
            )
        elif likelihood:
            report = run_likelihood(*load_for_decoding(selector, overrides or [], find_schema), split, output)
        else:
            report = run_scoring(*load_stored(selector, overrides), split)
    if as_json and is_first_rank():
        print(report_as_json(report), flush=True)


@app.command()
def export(
    run: Annotated[Path, typer.Argument(help="A run folder, or one of its checkpoints.")],
    out: Annotated[Path, typer.Argument(help="The folder to create.")],
    overrides: Overrides = None,
    merge: Annotated[bool, typer.Option("--merge", help="Write a full model, not a LoRA adapter.")] = False,
    checkpoint: Annotated[str | None, typer.Option(help="best (default), last or a step.")] = None,
    ema: Ema = None,
    precision: Annotated[
        Precision | None, typer.Option(help="The dtype of the trained tensors. Default: the run's precision.")
    ] = None,
    push: Annotated[
        str | None,
        typer.Option(metavar="REPO", help="Also upload it to this repository on the Hugging Face Hub."),
    ] = None,
    public: Annotated[
        bool, typer.Option("--public", help="With --push: make a new repository public.")
    ] = False,
) -> None:
    """Write a run's weights as a PEFT adapter or a full model, with a model card. This needs no GPU.

    A diffusion model keeps its family's tensor names and config, unless export.names=transformers.
    """
    run_export(
        *load_stored(CheckpointSelector(run, checkpoint, ema), overrides),
        out.resolve(),
        ExportOptions(merge, precision, push, public),
    )


def main() -> None:
    """Runs the command line, and turns a `UserError` into a message and an exit code."""
    # Importing torch and Transformers leaves a million objects alive. Scanning them again and again, and
    # once more at exit, would take a quarter of a short command's time.
    gc.set_threshold(*gc.get_threshold()[:2], _YOUNG_COLLECTIONS_PER_FULL)
    atexit.register(gc.freeze)
    # Over ssh, the launcher may start a rank elsewhere, so this variable names the working directory.
    if directory := os.environ.pop(DIRECTORY, None):
        os.chdir(directory)
    try:
        restore_visible_devices()
        app(prog_name="monet-ds")
    except UserError as error:
        if os.environ.get("LOCAL_RANK", "0") != "0":
            # This wait prints a shared error once per node: local rank 0 reports it and exits, and the
            # launcher then kills this rank in its sleep.
            signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGTERM])
            time.sleep(_SECONDS_FOR_FIRST_RANK_TO_REPORT)
        print(f"error: {error}", file=sys.stderr, flush=True)
        # Python waits for all threads at exit, and a user's function may have left one hanging.
        last_resort = threading.Timer(_SECONDS_TO_EXIT, os._exit, [error.exit_code])
        last_resort.daemon = True
        last_resort.start()
        sys.exit(error.exit_code)
