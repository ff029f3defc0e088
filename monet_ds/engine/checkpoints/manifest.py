"""Defines a checkpoint's manifest. This is a stored format: change it only with a migration.

A checkpoint holds these files:

- `checkpoint.json` is the manifest: the version, the step, the data position, the settings and each CRC-32.
- `deepspeed/` has DeepSpeed's shards of the trained fp32 weights and of Adam's state.
- `rank-N.safetensors` has a rank's random state, buffers and EMA.
- `experience.pt` has the rollout of reinforcement learning, if it has steps left.
"""

from pathlib import Path
from typing import Any, Literal, NamedTuple

from pydantic import BaseModel, ValidationError

from monet_ds.config.schema import Precision
from monet_ds.config.stored_runs import MANIFEST_FILE
from monet_ds.utils.errors import UserError
from monet_ds.utils.files import unknown_version, write_text

PRETRAINED_FOLDER = "pretrained"
"""This folder lies beside the checkpoints, and stores the frozen tensors from `pretrained.path` once."""


class Damaged(UserError):
    """Reports that a checkpoint is incomplete or corrupt. The message says what is wrong."""


class Best(BaseModel):
    """Holds the best value of `eval.metric` so far, and its step."""

    step: int
    value: float


class Progress(BaseModel):
    """Holds the training loop's counters, which a resumed run continues."""

    step: int = 0
    updates: int = 0
    """Counts the steps that were not skipped."""
    skipped_in_a_row: int = 0
    evaluated_step: int | None = None
    evaluated_epoch: int = 0
    evaluations_without_gain: int = 0
    best: Best | None = None


class Origin(BaseModel):
    """Identifies a pretrained model that the run reads again when it resumes."""

    source: str
    folder: str
    """For a model from the Hub, the folder's name contains the revision."""
    fingerprint: dict[str, str]


class Identity(BaseModel):
    """Holds everything that determines a run's course, apart from its training rows."""

    settings: dict[str, Any]
    origins: dict[str, Origin]
    """Records where the frozen weights came from, by config key."""
    held_out: str
    """Holds a hash of the held-out rows, on which the best checkpoint is chosen."""
    row_rules: int = 1
    """This is the version of the rules by which the rows were read. The first release recorded none."""


class Layout(BaseModel):
    """Describes how the state was sharded. Resuming with another layout needs a conversion."""

    ranks: int
    zero_stage: int
    offloads_optimizer: bool
    precision: Precision
    arrangement: str
    """Holds a hash of where each parameter lies in the optimiser's flat tensors."""


class StoredFile(BaseModel):
    size: int
    crc32: int


class Manifest(BaseModel):
    """Holds everything in a checkpoint apart from its tensors."""

    version: Literal[1]
    deepspeed_version: str
    run_id: str
    progress: Progress
    total_steps: int
    log_lines: int
    identity: Identity
    layout: Layout
    data: dict[str, Any]
    parameters: dict[str, tuple[int, ...]]
    """Maps each trained parameter to its shape."""
    ema_twins: dict[str, str] | None
    """Maps each `target_model` tensor to the `context_model` tensor it follows. It is None without an EMA."""
    files: dict[str, StoredFile]
    """Paths are relative to the checkpoint's folder, so those in PRETRAINED_FOLDER start with `../`."""

    def pretrained_files(self) -> dict[str, StoredFile]:
        return {name: file for name, file in self.files.items() if name.startswith("../")}


class SavedCheckpoint(NamedTuple):
    folder: Path
    manifest: Manifest

    @classmethod
    def read(cls, folder: Path) -> "SavedCheckpoint":
        path = folder / MANIFEST_FILE
        try:
            return cls(folder, Manifest.model_validate_json(path.read_bytes()))
        except FileNotFoundError:
            raise Damaged(f"{MANIFEST_FILE} is missing") from None
        except OSError as error:
            raise UserError(f"Cannot read {path}: {error.strerror}.") from error
        except ValidationError as error:
            first = error.errors()[0]
            if first["loc"] == ("version",) and isinstance(first["input"], int):
                raise unknown_version(path, first["input"]) from error
            raise Damaged(f"{MANIFEST_FILE} is not valid ({first['msg']})") from error

    def write(self) -> None:
        write_text(self.folder / MANIFEST_FILE, self.manifest.model_dump_json() + "\n")


def rank_file(rank: int) -> str:
    """Names the file with a rank's RNG state (`random/*`), buffers (`buffer/*`) and EMA shards (`ema/*`)."""
    return f"rank-{rank}.safetensors"
