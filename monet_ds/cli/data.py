"""Declares the `monet-ds data` commands."""

import json
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from monet_ds.cli.arguments import Config, Json, Overrides, load, stdout_to_stderr
from monet_ds.cli.data_views import show_preview, show_report
from monet_ds.commands.train import run_encoding
from monet_ds.config.schema import RunConfig
from monet_ds.recipes.registry import build_reader
from monet_ds.utils.environment import prepare_process
from monet_ds.utils.errors import UserError

if TYPE_CHECKING:
    from monet_ds.data.run_data import AnyReader

app = typer.Typer(no_args_is_help=True, help="Inspect or prepare a run's data.")


@app.command()
def check(
    config: Config,
    overrides: Overrides = None,
    as_json: Json = False,
) -> None:
    """Read every row, and report the kept rows, the dropped rows with reasons, lengths and source mix.

    With --json, kept and dropped count data.train before any split, and broken and missing_images count among
    the dropped. reasons has counts and examples, and all_dropped names a file that lists every dropped row.
    The other keys are undecodable, lengths, held_out, steps, left_in_buckets, sources, eval, test,
    unread_keys, notes and problems.
    """
    with stdout_to_stderr():
        run_config = load(config, overrides, stand_ins=True)
        reader = _reader(run_config)
        from monet_ds.commands.data.check import check_data

        report = check_data(run_config, reader)
    if as_json:
        print(json.dumps(report, indent=2), flush=True)
    else:
        show_report(report)
    if report["problems"]:
        raise UserError("\n".join(report["problems"]))


@app.command()
def preview(
    config: Config,
    overrides: Overrides = None,
    row: Annotated[
        int | None, typer.Option(min=1, help="The row's number in its source. Default: 1.")
    ] = None,
    source: Annotated[str | None, typer.Option(help="The source's name. Default: the first by name.")] = None,
    at: Annotated[
        str | None, typer.Option(metavar="FILE:LINE", help="Show the row at this line of any file.")
    ] = None,
) -> None:
    """Show a row as the model sees it, with supervised, masked and latent positions marked."""
    run_config = load(config, overrides, stand_ins=True)
    reader = _reader(run_config)
    from monet_ds.commands.data.preview import preview_row

    show_preview(*preview_row(run_config, reader, source, row, at))


@app.command()
def tokenize(
    config: Config,
    overrides: Overrides = None,
    out: Annotated[Path | None, typer.Option(metavar="DIR", help="Default: OUTPUT_DIR/tokenized.")] = None,
) -> None:
    """Pack plain text into rows of up to data.max_length tokens, for pre-training or transfer."""
    run_config = load(config, overrides, stand_ins=True)
    reader = _reader(run_config)
    from monet_ds.commands.data.packing import pack_texts

    for file in pack_texts(run_config, reader, (out or run_config.output_dir / "tokenized").absolute()):
        print(f"{file.path}: {file.texts} texts, {file.tokens} tokens, {file.rows} rows")
    advice = f", and train with {run_config.pretraining_override}" if run_config.pretraining_override else ""
    print(f"Name these files in data.train and data.eval{advice}.")


@app.command()
def encode(config: Config, overrides: Overrides = None) -> None:
    """Encode audio, image and video records, and store their latents.

    It runs in one process or under deepspeed, and resumes after an interruption.
    """
    run_encoding(load(config, overrides))


def _reader(config: RunConfig) -> "AnyReader":
    prepare_process("auto")
    return build_reader(config)
