"""`monet-ds data preview`: one row as the model sees it. It needs no index, so settings are quick to try."""

import re
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np

from monet_ds.config.schema import RunConfig
from monet_ds.data.formats.convert import numbered_rows
from monet_ds.data.formats.forms import Form, detect
from monet_ds.data.reader import RowReader, Span
from monet_ds.data.rows import BrokenRow, DroppedRow, check_row
from monet_ds.data.sources.catalogue import training_sources
from monet_ds.errors import UserError, suggestion


def preview_row(
    config: RunConfig, reader: RowReader, source: str | None, row: int | None, at: str | None
) -> tuple[str, Sequence[Span]]:
    """Its location and tokens. `at` is FILE:LINE, and `row` counts a source's rows from 1."""
    if at is not None and (source is not None or row is not None):
        raise UserError("--at names a row by itself. Leave out --source and --row.")
    location, text = _at_line(at) if at is not None else _in_source(config, source, row or 1)
    try:
        return location, reader.preview(reader.decode(check_row(text), np.random.default_rng(config.seed)))
    except BrokenRow as error:
        raise UserError(f"{location}: {error}.") from error
    except DroppedRow as reason:
        raise UserError(
            f"{location}: this row is dropped, since it has {reason}. Choose one with --row."
        ) from None


def _in_source(config: RunConfig, name: str | None, wanted: int) -> tuple[str, bytes]:
    sources = {source.name: source for source in training_sources(config.data_in_use)[0]}
    name = next(iter(sources)) if name is None else name
    if name not in sources:
        raise UserError(f"There is no source '{name}' in use. {suggestion(name, sources)}")
    seen = 0
    for path in sources[name].files:
        for form, line, row, text in _rows(path):
            seen += 1
            if seen == wanted:
                return form.location(path, line, row), text
    raise UserError(f"--row is {wanted}, but source '{name}' has {seen} rows.")


def _at_line(place: str) -> tuple[str, bytes]:
    """`place` is written as a report writes it."""
    if not (parts := re.fullmatch(r"(.+)(?::|, row )(\d+)(?: \(row (\d+)\))?", place)):
        raise UserError(f"--at must be FILE:LINE, such as train.jsonl:12, got {place!r}.")
    for form, line, row, text in _rows(Path(parts[1])):
        if line == int(parts[2]) and row == int(parts[3] or row):
            return form.location(parts[1], line, row), text
        if line > int(parts[2]):
            break
    raise UserError(f"No row starts at {place}.")


def _rows(path: Path) -> Iterator[tuple[Form, int, int, bytes]]:
    form = detect(path)
    return ((form, line, row, text) for row, (line, text) in enumerate(numbered_rows(path, form), 1))
