"""Declares the commands `precompute`, `generate`, `serve` and `lm-eval`."""

import itertools
import sys
from pathlib import Path
from typing import Annotated, Any

import typer

from monet_ds.cli.arguments import Config, Ema, Json, Overrides, load, stdout_to_stderr
from monet_ds.commands.generate import Request, report_as_json, run_generation
from monet_ds.commands.serve.server import ServerOptions, run_server
from monet_ds.commands.train import run_precompute
from monet_ds.config.stored_runs import CheckpointSelector
from monet_ds.recipes.registry import SCHEMAS, find_schema
from monet_ds.recipes.saved_models import load_for_decoding
from monet_ds.utils.environment import is_first_rank, prepare_process
from monet_ds.utils.errors import UserError
from monet_ds.utils.terminal import printable

app = typer.Typer()

ModelPath = Annotated[Path, typer.Argument(help="A run, a checkpoint, a model or adapter, or a Hub name.")]
Checkpoint = Annotated[str | None, typer.Option(help="best (default), last or a step.")]


@app.command()
def precompute(
    config: Config,
    overrides: Overrides = None,
    from_monet: Annotated[
        Path | None,
        typer.Option(metavar="DIR", help="Read Monet's .pt files instead of running the teacher."),
    ] = None,
    to_monet: Annotated[Path | None, typer.Option(metavar="DIR", help="Write Monet's .pt files too.")] = None,
) -> None:
    """Run the teacher, and write its targets to the teacher cache.

    It runs in one process or under deepspeed, and resumes after an interruption.
    """
    run_precompute(load(config, overrides), from_monet, to_monet)


def _generate_keys() -> str:
    """Returns help text that lists the `generate` keys of each built-in recipe."""
    fields: dict[str, Any] = {name: schema.model_fields.get("generate") for name, schema in SCHEMAS.items()}
    return "\n\n".join(
        f"{name}: {', '.join(field.annotation.model_fields)}." for name, field in fields.items() if field
    )


@app.command(epilog=f"Set generate.KEY=VALUE, with these keys.\n\n{_generate_keys()}")
def generate(
    model: ModelPath,
    overrides: Overrides = None,
    prompt: Annotated[str | None, typer.Option(help="A single question to reply to.")] = None,
    suffix: Annotated[str | None, typer.Option(help="The text after the gap, for infilling.")] = None,
    image: Annotated[list[Path] | None, typer.Option(help="An image for --prompt. May be repeated.")] = None,
    file: Annotated[
        Path | None, typer.Option("--input", help="A file of questions, instead of --prompt.")
    ] = None,
    output: Annotated[Path | None, typer.Option(help="Write the JSON report here.")] = None,
    latents: Annotated[Path | None, typer.Option(help="Write the latents to this safetensors file.")] = None,
    checkpoint: Checkpoint = None,
    ema: Ema = None,
    as_json: Json = False,
) -> None:
    """Reply to prompts with a trained model.

    --json and --output give the settings, left_out, and rows with each one's location, prompt, text, marked
    answer, number of tokens, and whether it finished. A row's id, metadata and category come along. Latent
    reasoning adds the number of blocks.
    """
    with stdout_to_stderr():
        config, selector = load_for_decoding(
            CheckpointSelector(model, checkpoint, ema), overrides or [], find_schema
        )
        request = Request(prompt, suffix, image or [], file, output, latents)
        report = run_generation(config, selector, request)
    if is_first_rank() and as_json:
        print(report_as_json(report), flush=True)
    elif is_first_rank() and not (file and output):
        for row in report["rows"]:
            text = printable(row["text"], kept="\n\t") if sys.stdout.isatty() else row["text"]
            print(f"{row['location']}: {text}" if file else text, flush=True)


@app.command()
def serve(
    model: ModelPath,
    overrides: Overrides = None,
    host: Annotated[str, typer.Option(help="The address to listen on.")] = "127.0.0.1",
    port: Annotated[int, typer.Option(min=0, max=65535, help="0 takes any free port.")] = 8000,
    max_requests: Annotated[int, typer.Option(min=1, help="How many requests may run or wait at once.")] = 64,
    max_context: Annotated[
        int, typer.Option(min=2, help="The most tokens of a prompt and its reply.")
    ] = 32768,
    answer_only: Annotated[
        bool, typer.Option("--answer-only", help="Reply with only the marked answer.")
    ] = False,
    checkpoint: Checkpoint = None,
    ema: Ema = None,
) -> None:
    """Serve a model through OpenAI's chat completions. To require a key, set MONET_DS_API_KEY."""
    options = ServerOptions(host, port, max_requests, max_context, answer_only)
    run_server(CheckpointSelector(model, checkpoint, ema), overrides or [], options)


@app.command("lm-eval")
def lm_eval(
    model: ModelPath,
    arguments: Annotated[
        list[str] | None, typer.Argument(metavar="[KEY=VALUE]... -- HARNESS_OPTIONS")
    ] = None,
    checkpoint: Checkpoint = None,
    ema: Ema = None,
) -> None:
    """Evaluate a diffusion model with lm-evaluation-harness, in one process or under deepspeed.

    The harness's own options follow --, as in: monet-ds lm-eval RUN generate.length=256 -- --tasks gsm8k
    """
    words = arguments or []
    overrides = list(itertools.takewhile(lambda word: not word.startswith("-"), words))
    if len(overrides) == len(words):
        raise UserError("Name the harness's tasks after --, as in: monet-ds lm-eval RUN -- --tasks gsm8k")
    prepare_process("auto")
    from monet_ds.commands.harness import run_harness

    run_harness(model, overrides, checkpoint, ema, words[len(overrides) :])
