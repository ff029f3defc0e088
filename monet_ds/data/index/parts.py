"""Measuring the rows in one range of a file. Parts are stored, so work is shared and never done twice."""

import json
import os
import zipfile
import zlib
from collections.abc import Callable, Iterator, Sequence
from dataclasses import asdict, dataclass, field
from enum import IntEnum
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from monet_ds.data.formats.forms import Form
from monet_ds.data.formats.lines import lines_between
from monet_ds.data.index.files import DataFile
from monet_ds.data.index.store import Store, stamp
from monet_ds.data.reader import digest
from monet_ds.data.rows import BrokenRow, DroppedRow, Fields, Measure, canonical_json, check_row
from monet_ds.errors import UserError

RECORD = np.dtype(
    [
        ("offset", "<u8"),
        ("size", "<u4"),
        ("crc", "<u4"),  # of the stored bytes, to notice a change during a run
        ("line", "<u4"),
        ("content", "<u4"),  # a hash of the row's value, however it was written
        ("length", "<u4"),
        ("key", "<u2"),
        ("status", "<u2"),
    ]
)
MAX_KEYS = 4096

_PARTS_OF_A_FILE = 64
_SMALLEST_PART, _LARGEST_PART = 2**20, 2**25
_ROWS_BETWEEN_REPORTS = 64


class Status(IntEnum):
    KEPT = 0
    DROPPED = 1
    BROKEN = 2


@dataclass(frozen=True)
class Rule:
    """How rows are judged. Without `measure`, a row's length is that of its JSON."""

    measure: Callable[[Fields], Measure] | None
    fingerprint: str
    key: str | None


class Rejection(NamedTuple):
    row: int
    line: int
    is_broken: bool
    reason: str
    message: str


@dataclass
class Findings:
    """Rows and lines count from the part's start, but a converted file's lines from the original's."""

    rows: int = 0
    lines: int = 0
    broken: int = 0
    is_complete: bool = True
    names_files: bool = False
    keys: dict[str, int] = field(default_factory=dict)
    stamps: dict[str, str] = field(default_factory=dict)
    """What else the verdicts depend on: the folders of the rows' images, and each image at fault."""
    rejections: list[Rejection] = field(default_factory=list)


@dataclass(frozen=True)
class Part:
    file: DataFile
    start: int
    end: int
    rule: Rule
    store: Store

    @property
    def name(self) -> str:
        return f"{digest(self.file.identity, self.start, self.end, self.rule.fingerprint, self.rule.key)}.npz"

    def stored_findings(self) -> Findings | None:
        try:
            findings = Findings(**json.loads(self._stored("findings").tobytes()))
        except (OSError, ValueError, KeyError, EOFError, zipfile.BadZipFile):
            return None
        findings.rejections = [Rejection(*rejection) for rejection in findings.rejections]
        return findings

    def stored_records(self) -> np.ndarray:
        try:
            return self._stored("records")
        except (OSError, ValueError, KeyError, EOFError, zipfile.BadZipFile) as error:
            (self.store.folder / self.name).unlink(missing_ok=True)
            raise UserError(
                f"A part of the index in {self.store.folder} was damaged. Start again."
            ) from error

    def build(self, most_broken: float, report: Callable[[int], None]) -> Findings:
        """Gives up after more than `most_broken` broken rows, so that the error comes quickly."""
        findings = Findings()
        records = np.fromiter(self._records(findings, most_broken, report), RECORD)
        self.file.require_unchanged()
        text = json.dumps(asdict(findings)).encode()
        with self.store.writing(self.name) as output:
            np.savez(output, records=records, findings=np.frombuffer(text, np.uint8))
        return findings

    def _stored(self, member: str) -> np.ndarray:
        with (self.store.folder / self.name).open("rb") as file, np.load(file) as stored:
            return stored[member]

    def _records(
        self, findings: Findings, most_broken: float, report: Callable[[int], None]
    ) -> Iterator[Any]:
        is_converted = self.file.form is not Form.LINES
        for offset, text in lines_between(self.file.seekable, self.start, self.end):
            findings.lines += 1
            line = findings.lines
            if is_converted:
                number, _, text = text.partition(b"\t")
                line, offset = int(number), offset + len(number) + 1
            if not text:
                continue
            findings.rows += 1
            yield (offset, len(text), zlib.crc32(text), line, *self._judge(text, line, findings))
            if findings.broken > most_broken:
                findings.is_complete = False
                return
            if findings.rows % _ROWS_BETWEEN_REPORTS == 0:
                report(offset - self.start)

    def _judge(self, text: bytes, line: int, findings: Findings) -> tuple[int, int, int, Status]:
        """The row's content hash, length, key and status."""
        content = 0
        try:
            fields = check_row(text)
            value = canonical_json(fields)
            content = zlib.crc32(value.encode(errors="surrogatepass"))
            key = _key_of(fields, self.rule.key) if self.rule.key else None
            length, files = self.rule.measure(fields) if self.rule.measure else (len(value), ())
        except DroppedRow as reason:
            findings.rejections.append(Rejection(findings.rows, line, False, str(reason), str(reason)))
            _watch_folders(reason.files, findings)
            return content, 0, 0, Status.DROPPED
        except BrokenRow as error:
            findings.rejections.append(Rejection(findings.rows, line, True, error.reason, str(error)))
            findings.broken += 1
            if error.about:
                findings.stamps[str(error.about)] = stamp(error.about)
            return content, 0, 0, Status.BROKEN
        except Exception as error:
            error.add_note(f"while measuring this row of {self.file.path}: {text!r:.200}")
            raise
        if files:
            findings.names_files = True
            _watch_folders(files, findings)
        return content, length, 0 if key is None else key_number(findings.keys, key, self.rule), Status.KEPT


def parts_of(file: DataFile, rule: Rule, store: Store) -> list[Part]:
    """The cuts depend on the file alone, so that all jobs make the same ones. An empty file has one part."""
    size = file.seekable.stat().st_size
    step = min(_LARGEST_PART, max(_SMALLEST_PART, -(-size // _PARTS_OF_A_FILE)))
    return [Part(file, start, min(size, start + step), rule, store) for start in range(0, size or 1, step)]


def key_number(numbers: dict[str, int], key: str, rule: Rule) -> int:
    number = numbers.setdefault(key, len(numbers))
    if number >= MAX_KEYS:
        raise UserError(
            f"data.buckets.by_key: '{rule.key}' has more than {MAX_KEYS} values, so few buckets would ever "
            "fill. Choose a coarser key."
        )
    return number


def _key_of(fields: Fields, name: str) -> str:
    value: Any = fields
    try:
        for step in [name] if name in fields else name.split("."):
            value = value[int(step)] if isinstance(value, list) else value[step]
    except (LookupError, TypeError, ValueError) as error:
        raise BrokenRow(
            f"the row has no '{name}', which data.buckets.by_key names; its keys are {list(fields)}",
            reason="no bucket key",
        ) from error
    return canonical_json(value)


def _watch_folders(files: Sequence[Path], findings: Findings) -> None:
    for folder in map(os.path.dirname, files):
        if folder not in findings.stamps:
            findings.stamps[folder] = stamp(folder)
