"""When to save, and saving."""

import time
from pathlib import Path

import deepspeed

from monet_ds import distributed
from monet_ds.engine.checkpoints import store
from monet_ds.engine.checkpoints.deepspeed_io import collect_states
from monet_ds.engine.checkpoints.manifest import (
    PRETRAINED_FOLDER,
    Damaged,
    Identity,
    Layout,
    Manifest,
    Progress,
    Saved,
    StoredFile,
    rank_file,
)
from monet_ds.engine.checkpoints.writing import write_state, write_tensors
from monet_ds.engine.feed import Feed
from monet_ds.engine.learner import Learner
from monet_ds.engine.staging import staged_together
from monet_ds.errors import TrainingError
from monet_ds.files import writing
from monet_ds.models.weights import named_buffers
from monet_ds.progress import say
from monet_ds.randomness import random_state
from monet_ds.run_folder import RunFolder


def layout_of(learner: Learner) -> Layout:
    engine = learner.engine
    return Layout(
        ranks=distributed.world_size(),
        zero_stage=engine.zero_optimization_stage(),
        offloads_optimizer=engine.zero_use_cpu_optimizer(),
        precision="bf16" if engine.bfloat16_enabled() else "fp32",
        arrangement=learner.masters.arrangement(),
    )


class CheckpointSaver:
    def __init__(
        self,
        learner: Learner,
        feed: Feed,
        folder: RunFolder,
        run_id: str,
        identity: Identity,
        last: Saved | None,
    ) -> None:
        self._learner, self._feed, self._folder = learner, feed, folder
        self._run_id, self._identity, self._last = run_id, identity, last
        self._settings = learner.config.checkpoint
        self._pretrained_files = (
            last.manifest.pretrained_files() if last else distributed.on_first_rank(self._describe_pretrained)
        )
        self._saved_epoch, self._saved_at = feed.epochs_done, time.monotonic()

    def is_due(self, step: int) -> bool:
        """Every rank must call this."""
        settings, saved_step = self._settings, self._last.manifest.progress.step if self._last else 0
        if settings.every and step // settings.every > saved_step // settings.every:
            return True
        if settings.every_epochs and (
            self._feed.epochs_done // settings.every_epochs > self._saved_epoch // settings.every_epochs
        ):
            return True
        minutes = (time.monotonic() - self._saved_at) / 60
        return bool(settings.every_minutes and distributed.max_over_ranks(minutes >= settings.every_minutes))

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
            kept = f"from step {self._last.manifest.progress.step}" if self._last else "from the start"
            raise TrainingError(
                f"{error}\nOnce that is mended, the same command continues {kept}."
            ) from error
        best = state.best.step if state.best else None
        distributed.on_first_rank(lambda: store.prune(self._folder.checkpoints, self._settings.keep, best))
        self._saved_epoch, self._saved_at = self._feed.epochs_done, time.monotonic()
        return path

    def _update(self, saved: Saved, state: Progress) -> Saved:
        """The tensors are those of this step already, but it may since have been evaluated."""
        if saved.manifest.progress == state:
            return saved
        changes = {"progress": state.model_copy(), "log_lines": self._log_lines(), "identity": self._identity}
        updated = Saved(saved.folder, saved.manifest.model_copy(update=changes))
        distributed.on_first_rank(lambda: _mark_complete(updated))
        return updated

    def _write(self, path: Path, state: Progress) -> Saved:
        learner = self._learner
        with staged_together(path) as partial:
            files = self._write_tensors(partial)
            manifest = Manifest(
                version=1,
                deepspeed_version=deepspeed.__version__,
                run_id=self._run_id,
                progress=state.model_copy(),
                total_steps=self._feed.total_steps,
                log_lines=self._log_lines(),
                identity=self._identity,
                layout=layout_of(learner),
                data=self._feed.state_dict(),
                parameters=learner.masters.shapes(),
                ema_twins=learner.ema.twins if learner.ema else None,
                files=files | self._pretrained_files,
            )
            distributed.on_first_rank(lambda: _mark_complete(Saved(partial, manifest)))
        return Saved(path, manifest)

    def _write_tensors(self, folder: Path) -> dict[str, StoredFile]:
        learner = self._learner
        parts = {
            "random": random_state(),
            "buffer": {name: buffer.clone() for name, buffer in named_buffers(learner.model).items()},
            "ema": learner.ema.values if learner.ema else {},
        }
        tensors = {f"{part}/{name}": each for part, named in parts.items() for name, each in named.items()}
        states, own = collect_states(learner.engine, folder), {}
        with distributed.failing_together():
            for path, state in states.items():
                own[str(path.relative_to(folder))] = write_state(state, path)
            name = rank_file(distributed.rank())
            own[name] = write_tensors(tensors, folder / name)
        return {name: file for files in distributed.from_every_rank(own) for name, file in files.items()}

    def _describe_pretrained(self) -> dict[str, StoredFile]:
        files = sorted((self._folder.checkpoints / PRETRAINED_FOLDER).glob("*.safetensors"))
        return {f"../{PRETRAINED_FOLDER}/{file.name}": store.describe_file(file) for file in files}

    def _log_lines(self) -> int:
        return distributed.on_first_rank(self._folder.sync_log)


def _mark_complete(saved: Saved) -> None:
    try:
        for name, file in saved.manifest.files.items():
            store.check_size(saved.folder, name, file)
    except Damaged as damage:
        raise TrainingError(f"In {saved.folder}, {damage}. All nodes must share output_dir.") from damage
    with writing(f"to {saved.folder}"):
        saved.write()
