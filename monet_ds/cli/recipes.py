"""The commands that only the shipped recipes have: `precompute` and `generate`."""

import sys
from pathlib import Path
from typing import Annotated

import typer

from monet_ds import recipe_commands
from monet_ds.cli.arguments import Config, Ema, Json, Overrides, load, only_the_report
from monet_ds.config.stored_runs import Wanted
from monet_ds.environment import is_first_rank
from monet_ds.recipes.decoding.model_config import load_for_decoding
from monet_ds.recipes.registry import find_schema
from monet_ds.terminal import printable

app = typer.Typer()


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
    """Write the teacher's targets to latent.teacher_cache, in one process or under deepspeed. It resumes."""
    recipe_commands.run_precompute(load(config, overrides), from_monet, to_monet)


@app.command()
def generate(
    model: Annotated[Path, typer.Argument(help="A run, a checkpoint, a model or adapter, or a Hub name.")],
    overrides: Overrides = None,
    prompt: Annotated[str | None, typer.Option(help="One question.")] = None,
    suffix: Annotated[str | None, typer.Option(help="For a FlexMDM: the text after the gap to fill.")] = None,
    image: Annotated[list[Path] | None, typer.Option(help="One of the question's images.")] = None,
    file: Annotated[Path | None, typer.Option("--input", help="Or a file of questions.")] = None,
    output: Annotated[Path | None, typer.Option(help="Write the JSON report here.")] = None,
    latents: Annotated[Path | None, typer.Option(help="Write the latents to this safetensors file.")] = None,
    checkpoint: Annotated[str | None, typer.Option(help="best (default), last or a step.")] = None,
    ema: Ema = None,
    as_json: Json = False,
) -> None:
    """Reply to prompts: reasoning in latents, or unmasking text, which a terminal shows live.

    Set generate.KEY=VALUE. Every recipe has temperature and batch_size.

    latent: max_tokens, top_p, top_k, repetition_penalty, latent_size, force_latents.

    llada: length, steps, block_length, guidance, remasking, ban_eos, eos_last.

    flexmdm: steps, unmasking, window, window_factor, insertion, ban_eos.
    """
    with only_the_report():
        config, wanted = load_for_decoding(Wanted(model, checkpoint, ema), overrides or [], find_schema)
        request = recipe_commands.Request(prompt, suffix, image or [], file)
        report = recipe_commands.run_generation(config, wanted, request, output, latents)
    if is_first_rank() and as_json:
        print(recipe_commands.as_json(report), flush=True)
    elif is_first_rank() and not (file and output):
        for row in report["rows"]:
            text = printable(row["text"], kept="\n\t") if sys.stdout.isatty() else row["text"]
            print(f"{row['location']}: {text}" if file else text, flush=True)
