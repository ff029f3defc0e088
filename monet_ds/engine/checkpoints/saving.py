"""Decides when a checkpoint is due, and writes it."""

import os
import time
import zlib
from pathlib import Path
from typing import IO, Any

import torch
from torch import Tensor

from monet_ds import distributed
from monet_ds.distributed.staging import staged_together
from monet_ds.distributed.zero.checkpoint_io import collect_states
from monet_ds.distributed.zero.engine import DEEPSPEED_VERSION
from monet_ds.engine.checkpoints import store
from monet_ds.engine.checkpoints.manifest import (
    PRETRAINED_FOLDER,
    Damaged,
    Identity,
    Layout,
    Manifest,
    Progress,
    SavedCheckpoint,
    StoredFile,
    rank_file,
)
from monet_ds.engine.checkpoints.store import describe_file
from monet_ds.engine.dataloader import RankDataLoader
from monet_ds.engine.run_folder import RunFolder
from monet_ds.engine.train_module import TrainModule
from monet_ds.models.weights import named_buffers, write_file
from monet_ds.utils.errors import TrainingError
from monet_ds.utils.files import sync, writing
from monet_ds.utils.progress import say
from monet_ds.utils.randomness import random_state


class _ChecksumWriter:
    """Wraps a file and computes its checksum while writing, so that a shard need not be read back."""

    def __init__(self, file: IO[bytes]) -> None:
        self._file, self.flush = file, file.flush
        self.size = self.checksum = 0
        self.failure: OSError | None = None

    def write(self, chunk: Any) -> int:
        try:
            written = self._file.write(chunk)
        except OSError as error:
            self.failure = self.failure or error
            raise
        self.size, self.checksum = self.size + written, zlib.crc32(chunk, self.checksum)
        return written


def write_state(state: Any, path: Path) -> StoredFile:
    with writing(path), path.open("wb") as file:
        writer: Any = _ChecksumWriter(file)
        try:
            torch.save(state, writer)
        except RuntimeError as error:  # PyTorch hides the OSError behind an error of its own.
            raise writer.failure or error from None
        file.flush()
        os.fsync(file.fileno())
    return StoredFile(size=writer.size, crc32=writer.checksum)


def write_tensors(tensors: dict[str, Tensor], path: Path) -> StoredFile:
    write_file(tensors, path)
    with writing(path):
        sync(path)
        return describe_file(path)


def layout_of(train_module: TrainModule) -> Layout:
    engine = train_module.engine
    return Layout(
        ranks=distributed.world_size(),
        zero_stage=engine.stage,
        offloads_optimizer=engine.offloads_optimizer,
        precision="bf16" if engine.uses_bf16 else "fp32",
        arrangement=train_module.masters.arrangement(),
    )


class CheckpointSaver:
    """Writes a run's checkpoints and prunes the old ones."""

    def __init__(
        self,
        train_module: TrainModule,
        dataloader: RankDataLoader,
        folder: RunFolder,
        run_id: str,
        identity: Identity,
        last: SavedCheckpoint | None,
    ) -> None:
        self._train_module, self._dataloader, self._folder = train_module, dataloader, folder
        self._run_id, self._identity, self._last = run_id, identity, last
        self._settings = train_module.config.checkpoint
        self._pretrained_files = (
            last.manifest.pretrained_files() if last else distributed.run_on_rank0(self._describe_pretrained)
        )
        self._saved_epoch, self._saved_at = dataloader.epochs_done, time.monotonic()

    def is_due(self, step: int) -> bool:
        """Returns whether enough steps, epochs or minutes have passed. Every rank must call this."""
        settings, saved_step = self._settings, self._last.manifest.progress.step if self._last else 0
        if settings.every and step // settings.every > saved_step // settings.every:
            return True
        if settings.every_epochs and (
            self._dataloader.epochs_done // settings.every_epochs > self._saved_epoch // settings.every_epochs
        ):
            return True
        # The ranks' clocks differ, so the all-reduce makes them agree.
        minutes = (time.monotonic() - self._saved_at) / 60
        return bool(settings.every_minutes and distributed.all_reduce_max(minutes >= settings.every_minutes))

    def save(self, state: Progress) -> Path:
        with distributed.slow_stage(f"saving step {state.step}", "save"):
            return self._save(state)

    def _save(self, state: Progress) -> Path:
        started, path = time.monotonic(), store.folder_of(self._folder.checkpoints, state.step)
        try:
            if self._last and self._last.folder == path:
                self._last = self._update(self._last, state)
            else:
                self._last = self._write(path, state)
                say(f"Saved step {state.step} in {time.monotonic() - started:.1f} s.")
        except TrainingError as error:
            resume_point = (
                f"from step {self._last.manifest.progress.step}" if self._last else "from the start"
            )
            raise TrainingError(
                f"{error}\nOnce that is fixed, the same command continues {resume_point}."
            ) from error
        best_step = state.best.step if state.best else None
        distributed.run_on_rank0(
            lambda: store.prune(self._folder.checkpoints, self._settings.keep, best_step)
        )
        self._saved_epoch, self._saved_at = self._dataloader.epochs_done, time.monotonic()
        return path

    def _update(self, saved: SavedCheckpoint, state: Progress) -> SavedCheckpoint:
        """Rewrites only the manifest.

        This step's tensors are already saved, but the step may have been evaluated since, and skipped
        batches may have shortened the run.
        """
        if (saved.manifest.progress, saved.manifest.total_steps) == (state, self._dataloader.total_steps):
            return saved
        changes = {"progress": state.model_copy(), "log_lines": self._log_lines(), "identity": self._identity}
        changes |= {"data": self._dataloader.state_dict(), "total_steps": self._dataloader.total_steps}
        updated = SavedCheckpoint(saved.folder, saved.manifest.model_copy(update=changes))
        distributed.run_on_rank0(lambda: _mark_complete(updated))
        return updated

    def _write(self, path: Path, state: Progress) -> SavedCheckpoint:
        train_module = self._train_module
        with staged_together(path) as partial:
            files = self._write_tensors(partial)
            manifest = Manifest(
                version=1,
                deepspeed_version=DEEPSPEED_VERSION,
                run_id=self._run_id,
                progress=state.model_copy(),
                total_steps=self._dataloader.total_steps,
                log_lines=self._log_lines(),
                identity=self._identity,
                layout=layout_of(train_module),
                data=self._dataloader.state_dict(),
                parameters=train_module.masters.shapes(),
                ema_twins=train_module.ema.pairs if train_module.ema else None,
                files=files | self._pretrained_files,
            )
            distributed.run_on_rank0(lambda: _mark_complete(SavedCheckpoint(partial, manifest)))
        return SavedCheckpoint(path, manifest)

    def _write_tensors(self, folder: Path) -> dict[str, StoredFile]:
        train_module = self._train_module
        parts = {
            "random": random_state(),
            "buffer": {name: buffer.clone() for name, buffer in named_buffers(train_module.model).items()},
            "ema": train_module.ema.values if train_module.ema else {},
        }
        tensors = {
            f"{part}/{name}": tensor for part, named in parts.items() for name, tensor in named.items()
        }
        states, local_files = collect_states(train_module.engine, folder), {}
        with distributed.failing_together():
            for path, state in states.items():
                local_files[str(path.relative_to(folder))] = write_state(state, path)
            for name, state in self._dataloader.files_to_save().items() if distributed.rank() == 0 else ():
                local_files[name] = write_state(state, folder / name)
            name = rank_file(distributed.rank())
            local_files[name] = write_tensors(tensors, folder / name)
        return {
            name: file for files in distributed.all_gather_object(local_files) for name, file in files.items()
        }

    def _describe_pretrained(self) -> dict[str, StoredFile]:
        files = sorted((self._folder.checkpoints / PRETRAINED_FOLDER).glob("*.safetensors"))
        return {f"../{PRETRAINED_FOLDER}/{file.name}": store.describe_file(file) for file in files}

    def _log_lines(self) -> int:
        return distributed.run_on_rank0(self._folder.sync_log)


def _mark_complete(saved: SavedCheckpoint) -> None:
    """Writes the manifest, after checking that every rank's files are visible at their full size."""
    try:
        for name, file in saved.manifest.files.items():
            store.check_size(saved.folder, name, file)
    except Damaged as damage:
        raise TrainingError(f"In {saved.folder}, {damage}. All nodes must share output_dir.") from damage
    with writing(f"to {saved.folder}"):
        saved.write()
