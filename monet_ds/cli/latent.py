"""The commands of the latent recipe: `precompute` and `generate`."""

from pathlib import Path
from typing import Annotated

import typer

from monet_ds.cli.arguments import Config, Ema, Json, Overrides, load, only_the_report
from monet_ds.config.stored_runs import Wanted
from monet_ds.environment import is_first_rank
from monet_ds.recipes.latent import commands
from monet_ds.recipes.latent.decoding.model_config import load_for_decoding
from monet_ds.recipes.registry import find_schema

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
    commands.run_precompute(load(config, overrides), from_monet, to_monet)


@app.command()
def generate(
    model: Annotated[Path, typer.Argument(help="A run, a checkpoint, a model or adapter, or a Hub name.")],
    overrides: Overrides = None,
    prompt: Annotated[str | None, typer.Option(help="One question.")] = None,
    image: Annotated[list[Path] | None, typer.Option(help="One of the question's images.")] = None,
    file: Annotated[Path | None, typer.Option("--input", help="Or a file of questions.")] = None,
    output: Annotated[Path | None, typer.Option(help="Write the JSON report here.")] = None,
    latents: Annotated[Path | None, typer.Option(help="Write the latents to this safetensors file.")] = None,
    checkpoint: Annotated[str | None, typer.Option(help="best (default), last or a step.")] = None,
    ema: Ema = None,
    as_json: Json = False,
) -> None:
    """Answer questions about images, reasoning in latents.

    Set generate.KEY=VALUE for max_tokens, temperature, top_p, top_k, repetition_penalty, latent_size,
    force_latents and batch_size.
    """
    with only_the_report():
        config, wanted = load_for_decoding(Wanted(model, checkpoint, ema), overrides or [], find_schema)
        report = commands.run_generation(config, wanted, prompt, image or [], file, output, latents)
    if is_first_rank() and as_json:
        print(commands.as_json(report), flush=True)
    elif is_first_rank() and not (file and output):
        for row in report["rows"]:
            print(f"{row['location']}: {row['text']}" if file else row["text"], flush=True)
