"""A cache's folder: a manifest, and safetensors shards that each list their own rows.

A shard appears whole or not at all, and is never changed, so the shards alone say what is done.
"""

import json
import secrets
from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

from pydantic import ValidationError
from safetensors import SafetensorError, safe_open
from torch import Tensor

from monet_ds import distributed
from monet_ds.data.reader import digest
from monet_ds.data.shards import checksum
from monet_ds.errors import TrainingError, UserError
from monet_ds.files import PARTIAL, read_versioned, staged, write_json, writing
from monet_ds.models.weights import write_file
from monet_ds.recipes.latent.cache.identity import CacheIdentity

FORMAT_VERSION = 1
MANIFEST_FILE, LOCK_FILE, FAILURES_FILE = "manifest.json", "precompute.lock", "failed.jsonl"
_SHARDS = "shard-*.safetensors"


class RowId(NamedTuple):
    key: str
    content: str
    """A hash of the row's turns and images."""


class _Entry(NamedTuple):
    shard: Path
    name: str
    checksum: int


class TeacherCache:
    def __init__(self, folder: Path, identity: CacheIdentity) -> None:
        self.folder, self.identity = folder, identity
        self.damaged: list[Path] = []
        """Shards that cannot be read, or that belong to another cache."""
        self._manifest = folder / MANIFEST_FILE
        self._entries: dict[RowId, _Entry] = {}
        self._stamp = ""

    @property
    def exists(self) -> bool:
        return self._manifest.is_file()

    def __contains__(self, row: RowId) -> bool:
        return row in self._entries

    def keys(self) -> set[str]:
        return {row.key for row in self._entries}

    def check_usable(self) -> None:
        """Refuse a stale cache, and a folder that holds something else."""
        if self.exists:
            self._check_manifest()
        elif self.folder.exists() and not self._is_unused():
            raise UserError(
                f"latent.teacher_cache: {self.folder} holds no {MANIFEST_FILE}, but is not an empty folder. "
                "Name a new one. `monet-ds precompute --from-monet DIR` fills it from Monet's .pt files."
            )

    def prepare(self) -> None:
        """For writing, by one process."""
        with writing(f"to {self.folder}"):
            for leftover in self.folder.glob(f"*{PARTIAL}"):
                leftover.unlink()
            if not self.exists:
                write_json(self._manifest, {"version": FORMAT_VERSION, **self.identity.model_dump()})

    def open(self) -> None:
        """Every rank must call this, and learns what rank 0 finds."""
        self._stamp, self._entries, self.damaged = distributed.on_first_rank(self._list_shards)

    def read(self, row: RowId) -> Tensor:
        """[layers, positions, D]."""
        entry = self._entries[row]
        try:
            with safe_open(entry.shard, "pt") as stored:
                targets = stored.get_tensor(entry.name)
            if checksum(targets) == entry.checksum:
                return targets
            cause = "its checksum is wrong"
        except (SafetensorError, OSError) as error:
            cause = str(error)
        raise TrainingError(
            f"Cannot read row {row.key} from {entry.shard}: {cause}. Remove that file, and run "
            "`monet-ds precompute` again."
        )

    def write_shard(self, rows: Mapping[RowId, Tensor], origin: str) -> None:
        listed = [(*row, checksum(targets)) for row, targets in rows.items()]
        notes = {"manifest": self._stamp, "origin": origin, "rows": json.dumps(listed)}
        path = self.folder / _SHARDS.replace("*", secrets.token_hex(8))
        with writing(path), staged(path) as partial:
            write_file({str(number): each for number, each in enumerate(rows.values())}, partial, notes)

    def _list_shards(self) -> tuple[str, dict[RowId, _Entry], list[Path]]:
        stamp, entries, damaged = self._check_manifest() if self.exists else "", {}, []
        for shard in sorted(self.folder.glob(_SHARDS)):
            try:
                with safe_open(shard, "pt") as stored:
                    notes = stored.metadata() or {}
                rows = json.loads(notes["rows"]) if notes["manifest"] == stamp else None
            except (SafetensorError, KeyError, ValueError):
                rows = None
            except OSError as error:
                raise UserError(f"Cannot read {shard}: {error}.") from error
            if rows is None:
                damaged.append(shard)
            for number, (key, content, total) in enumerate(rows or ()):
                entries[RowId(key, content)] = _Entry(shard, str(number), total)
        return stamp, entries, damaged

    def _is_unused(self) -> bool:
        return self.folder.is_dir() and all(
            path.name in (LOCK_FILE, MANIFEST_FILE + PARTIAL) for path in self.folder.iterdir()
        )

    def _check_manifest(self) -> str:
        """Returns the stamp that ties shards to it."""
        content = read_versioned(self._manifest, FORMAT_VERSION)
        try:
            changes = self.identity.changes_since(CacheIdentity.model_validate(content))
        except ValidationError as error:
            raise UserError(f"{self._manifest} is not a teacher cache's. Name another folder.") from error
        if changes:
            remedy = "Undo that, or run `monet-ds precompute` with a new or emptied latent.teacher_cache."
            raise UserError(
                "\n  ".join([f"The teacher cache {self.folder} is stale:", *changes]) + f"\n{remedy}"
            )
        return digest({key: value for key, value in content.items() if key != "teacher"})
