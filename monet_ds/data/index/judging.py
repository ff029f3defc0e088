"""Deciding each row's length, key and validity, and noting what else those verdicts depend on."""

import errno
import os
import zlib
from collections.abc import Callable
from dataclasses import dataclass, field
from enum import IntEnum
from typing import Any, NamedTuple

from monet_ds.data.index.store import stamp
from monet_ds.data.rows import BrokenRow, DroppedRow, Fields, Measure, canonical_json, check_row
from monet_ds.errors import UserError

MAX_KEYS = 4096

_MOST_WATCHED = 256
_PASSING_ERRORS = (errno.EIO, errno.ESTALE, errno.ETIMEDOUT, errno.EAGAIN, errno.EMFILE, errno.ENFILE)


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
    """Of the images of rejected rows, and of the folders of all others."""
    rejections: list[Rejection] = field(default_factory=list)


class Judge:
    def __init__(self, rule: Rule) -> None:
        self._rule, self.findings = rule, Findings()
        self._folders_of_kept: set[str] = set()
        self._files_of_dropped: set[str] = set()

    def verdict(self, text: bytes, line: int) -> tuple[int, int, int, Status]:
        """The next row's content hash, length, key and status."""
        rule, findings, content = self._rule, self.findings, 0
        findings.rows += 1
        try:
            fields = check_row(text)
            value = canonical_json(fields)
            content = zlib.crc32(value.encode(errors="surrogatepass"))
            key = _key_of(fields, rule.key) if rule.key else None
            length, files = rule.measure(fields) if rule.measure else (len(value), ())
        except DroppedRow as reason:
            findings.rejections.append(Rejection(findings.rows, line, False, str(reason), str(reason)))
            self._files_of_dropped.update(map(str, reason.files))
            return content, 0, 0, Status.DROPPED
        except BrokenRow as error:
            findings.rejections.append(Rejection(findings.rows, line, True, error.reason, str(error)))
            findings.broken += 1
            if error.about:
                findings.stamps[str(error.about)] = "look again" if _may_pass(error) else stamp(error.about)
            return content, 0, 0, Status.BROKEN
        if not 0 <= length < 2**32:
            raise ValueError(f"a row's length must be from 0 to 2**32 - 1, got {length}")
        if files:
            findings.names_files = True
            self._folders_of_kept.update(map(os.path.dirname, files))
        return content, length, 0 if key is None else key_number(findings.keys, key, rule), Status.KEPT

    def conclude(self) -> Findings:
        for paths in (self._folders_of_kept, self._files_of_dropped):
            # Every rank looks at these at every start, so they must not grow with the rows.
            while len(paths) > _MOST_WATCHED:
                paths = set(map(os.path.dirname, paths))
            self.findings.stamps = {path: stamp(path) for path in sorted(paths)} | self.findings.stamps
        return self.findings


def _may_pass(error: BrokenRow) -> bool:
    cause = error.__cause__
    return isinstance(cause, MemoryError) or getattr(cause, "errno", None) in _PASSING_ERRORS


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
