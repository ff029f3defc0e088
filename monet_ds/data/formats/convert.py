"""Reading any form from start to end, and rewriting it in one that can seek."""

import io
import json
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import IO

from monet_ds.data.formats.forms import Form, unpacked
from monet_ds.data.formats.json_values import json_values
from monet_ds.data.formats.lines import lines_between, trimmed
from monet_ds.data.rows import MAX_ROW_BYTES, TOO_LARGE
from monet_ds.errors import UserError

_ROWS_BETWEEN_REPORTS = 4096


def numbered_rows(
    path: Path, form: Form, report: Callable[[int], None] = lambda done: None
) -> Iterator[tuple[int, bytes]]:
    """Each row's line and JSON text. `report` hears how many of the file's bytes are done."""
    if form is Form.LINES:
        lines = enumerate(lines_between(path, 0, path.stat().st_size), 1)
        yield from ((number, text) for number, (_, text) in lines if text)
    elif form in (Form.PARQUET, Form.ARROW):
        from monet_ds.data.formats.tables import table_rows  # pyarrow is slow to import

        yield from enumerate(table_rows(path, form, report), 1)
    else:
        with unpacked(path) as (stream, stored):
            # Bytes that are not UTF-8 pass through, to be blamed on their own row.
            text = io.TextIOWrapper(stream, "utf-8-sig", "surrogateescape")
            rows = json_values(text, path) if form is Form.VALUES else _lines(text, path, form)
            for count, (line, row) in enumerate(rows):
                yield line, trimmed(row.encode(errors="surrogateescape"))[1]
                if count % _ROWS_BETWEEN_REPORTS == 0:
                    report(stored.tell())


def convert(path: Path, form: Form, output: IO[bytes], report: Callable[[int], None]) -> None:
    """One line for each row: its line in the original, a tab, and its JSON."""
    output.writelines(b"%d\t%b\n" % row for row in numbered_rows(path, form, report))


def _lines(text: IO[str], path: Path, form: Form) -> Iterator[tuple[int, str]]:
    for number, line in enumerate(iter(lambda: text.readline(MAX_ROW_BYTES + 2), ""), 1):
        if len(line) > MAX_ROW_BYTES + 1:  # finding its end could mean unpacking without bound
            raise UserError(f"{path}:{number}: {TOO_LARGE}.")
        if line.strip():
            yield (
                number,
                json.dumps({"text": line.rstrip("\n")}, ensure_ascii=False) if form is Form.TEXT else line,
            )
