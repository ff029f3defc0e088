"""Implements the latent recipe: Monet's three stages, and plain SFT as a baseline."""

from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import nn

from monet_ds import distributed
from monet_ds.config.schema import Precision
from monet_ds.config.stored_runs import MANIFEST_FILE
from monet_ds.data.corpus import Corpus
from monet_ds.engine.building import choose_precision
from monet_ds.engine.checkpoints.manifest import SavedCheckpoint
from monet_ds.engine.dataloader import open_corpora
from monet_ds.engine.recipe import Backprop, DeferredMetrics, Loss
from monet_ds.models.checkpoint import Checkpoint
from monet_ds.models.experts import expert_blocks
from monet_ds.models.footprint import Footprint
from monet_ds.models.loading import Placement
from monet_ds.models.trainable import TrainableModel, TrainingPlan
from monet_ds.models.weights import Weight
from monet_ds.recipes.latent.batch import ALIGNMENT, CROSS_ENTROPY, LatentBatch
from monet_ds.recipes.latent.bypass import ROW_GAP, SWAP_METRICS
from monet_ds.recipes.latent.cache.identity import identify_cache
from monet_ds.recipes.latent.cache.monet_files import MonetFiles
from monet_ds.recipes.latent.cache.precompute import Precomputation
from monet_ds.recipes.latent.cache.rows import RowSource, estimate_bytes, require_complete, require_undamaged
from monet_ds.recipes.latent.cache.store import TeacherCache
from monet_ds.recipes.latent.config import LatentRun
from monet_ds.recipes.latent.diversity import CollapseWatch, start_measuring
from monet_ds.recipes.latent.flops import LatentCost
from monet_ds.recipes.latent.footprint import latent_footprint
from monet_ds.recipes.latent.generator import LatentGenerator
from monet_ds.recipes.latent.objective import LatentModel
from monet_ds.recipes.latent.preparation import Preparation
from monet_ds.recipes.latent.reader import LatentReader
from monet_ds.recipes.latent.rollout_memory import RolloutMemory
from monet_ds.recipes.latent.swapping import SwapTest
from monet_ds.recipes.latent.teacher import Teacher, TeacherPlan
from monet_ds.recipes.pretrained import PretrainedRecipe, Usage
from monet_ds.recipes.saved_settings import read_settings, save_settings
from monet_ds.utils.errors import UserError
from monet_ds.utils.progress import say

_SAVED_KEYS = {"stage", "size", "image_budget", "pause_tokens", "train_vision"}
_BOTTLENECK_RULES = {
    "slots": "Only its latent slots may attend to the question's images.",
    "strict": "Its slots attend to the question's images only in a pass that produces the latents. Its text "
    "comes from a second pass, which is fed those latents and sees no image.",
}


class LatentRecipe(PretrainedRecipe):
    """Connects the latent reader, the student, the teacher and its cache to the training loop."""

    reader: LatentReader

    def __init__(self, config: LatentRun) -> None:
        super().__init__(config)
        self.settings = config.latent
        checkpoint = Checkpoint.of(config.model)
        self.reader = reader = LatentReader(config, checkpoint)
        tokenizer = reader.processor.tokenizer
        skeleton = reader.backbone.skeleton(reader.new_tokens)
        self.plan = TrainingPlan(reader.backbone, skeleton, config, self.settings.train_vision)
        if self.settings.cuda_graph and expert_blocks(reader.backbone.decoder(skeleton.model)):
            raise UserError("latent.cuda_graph cannot record experts, whose products may wait for the GPU.")
        self.teacher_plan = (
            TeacherPlan(config, self.plan, tokenizer) if self.settings.alignment_weight else None
        )
        self.term_weights = {CROSS_ENTROPY: 1.0, ALIGNMENT: self.settings.alignment_weight}
        self.group_names = self.plan.group_names
        self.bases, self.preprocessor = {"model.path": checkpoint}, reader.processor
        if self.teacher_plan and self.teacher_plan.checkpoint is not checkpoint:
            self.bases = {**self.bases, "latent.teacher": self.teacher_plan.checkpoint}
        self._collapse, self._rollout_memory = CollapseWatch(), RolloutMemory(config)
        self._swap_test = SwapTest(config.seed)
        self.held_out_metric_names = (*SWAP_METRICS, ROW_GAP) if self.settings.has_latents else ()
        self._cache_precision: Precision | None = None

    @classmethod
    def build_reader(cls, config: LatentRun) -> LatentReader:
        """Returns a reader without the teacher cache, so that it opens the teacher's images too."""
        online = config.model_copy(
            update={"latent": config.latent.model_copy(update={"teacher_cache": None})}
        )
        return LatentReader(online, Checkpoint.of(config.model, fetch_weights=False))

    @property
    def target_shape(self) -> tuple[int, int]:
        """Returns the number of layers and the hidden size of the teacher's target at one position."""
        config = self.plan.skeleton.model.config.get_text_config()
        return (
            config.num_hidden_layers + 1 if self.settings.alignment_layers == "all" else 1,
            config.hidden_size,
        )

    def teacher_cache(self) -> TeacherCache:
        assert self.settings.teacher_cache is not None and self.teacher_plan is not None
        return TeacherCache(self.settings.teacher_cache, identify_cache(self.teacher_plan, self.reader))

    def check_data(self, corpora: Sequence[Corpus]) -> None:
        if self.settings.is_cached:
            cache = self.teacher_cache()
            self.reader.read_cached = require_complete(cache, corpora, self.reader)
            self._cache_precision = cache.precision

    def verify_cache(self) -> None:
        if self.settings.is_cached:
            require_undamaged(self.teacher_cache())

    def cache_bytes(self, corpus: Corpus, itemsize: int) -> int:
        layers, width = self.target_shape
        return (
            estimate_bytes(corpus, self.reader, layers * width * itemsize) if self.settings.is_cached else 0
        )

    def build_generator(self, folder: Path) -> LatentGenerator:
        return LatentGenerator(self.config, self.reader, folder)

    def unused_in_decoding(self, model: LatentModel) -> list[nn.Module]:
        return [model.teacher] if model.teacher else []

    def precompute(self, source: Path | None, copy: Path | None) -> None:
        if not self.settings.alignment_weight:
            raise UserError(
                "There is nothing to precompute: latent.alignment_weight is 0, so no teacher is needed."
            )
        if not self.settings.teacher_cache:
            raise UserError("Set latent.teacher_cache to the folder that is to hold the teacher's targets.")
        work = Precomputation(self)
        if source:
            work.import_from(MonetFiles(source, self.settings))
        else:
            work.compute()
        if copy:
            work.export_to(MonetFiles(copy, self.settings))

    def needs_precomputing(self) -> bool:
        work = Precomputation(self)
        return bool(work.missing() or work.cache.find_damage(only_changed=True)) or not work.cache.exists

    def check_rows_to_precompute(self) -> None:
        """Lists the rows that need targets, only to raise any error that `precompute` would meet in them."""
        RowSource(open_corpora(self.config, self.reader), self.reader).with_targets()

    def build_model(self, placement: Placement) -> LatentModel:
        student, plan = TrainableModel(self.plan, placement), self.teacher_plan
        teacher = Teacher(plan, placement, student) if plan and not self.settings.is_cached else None
        return LatentModel(student, teacher, self.config)

    def trainable(self, model: LatentModel) -> TrainableModel:
        return model.student

    def describe(self, folder: Path) -> None:
        settings = self.settings.model_dump(include=_SAVED_KEYS) | {"masks": self.reader.masks.model_dump()}
        save_settings("latent", settings | self.config.data.saved_settings(), folder)

    def usage(self) -> Usage:
        usage = (
            super()
            .usage()
            ._replace(model_class="AutoModelForImageTextToText", preprocessor_class="AutoProcessor")
        )
        note = "These lines load it in any Transformers from 4.54 on that has its base model."
        warning = (
            " Its `generate`, like vLLM, feeds back no latents. To serve the model, use `monet-ds serve`."
        )
        if self.settings.pause_tokens:
            warning = " Its `generate` does not fill a block with pause tokens, as `monet-ds serve` does."
        bottleneck, needs_mask = self.reader.masks.bottleneck, None
        if bottleneck != "none":
            needs_mask = (
                f"This model needs its bottleneck mask (`{bottleneck}`) at inference. "
                f"{_BOTTLENECK_RULES[bottleneck]} monet-ds applies the mask, which latent_config.json "
                "records. Transformers and vLLM do not, so their outputs are not this model's."
            )
        return usage._replace(note=note + warning * self.settings.has_blocks, warning=needs_mask)

    def set_step(self, step: int, total_steps: int) -> None:
        self.reader.masks = self.settings.masks_at(step, total_steps)

    def check_final(self, folder: Path) -> None:
        if (changes := self._changes_from(folder)) and not self.config.checkpoint.allow_changes:
            raise UserError(
                f"{' '.join(changes)} Undo that, or accept it with checkpoint.allow_changes=true."
            )

    def vet_pretrained(self, path: Path, stored: Mapping[str, Weight]) -> Mapping[str, Weight]:
        for change in self._changes_from(path.parent if path.is_file() else path):
            say(change)
        return stored

    def _changes_from(self, folder: Path) -> list[str]:
        """Says in which of the bottleneck and pause tokens this run differs from a model that had them."""
        trained = read_settings("latent", folder)
        if (folder / MANIFEST_FILE).is_file():
            trained = SavedCheckpoint.read(folder).manifest.identity.settings.get("latent", {})
        values = {
            "masks.bottleneck": (trained.get("masks", {}).get("bottleneck"), self.reader.masks.bottleneck),
            "pause_tokens": (
                str(trained.get("pause_tokens")).lower(),
                str(self.settings.pause_tokens).lower(),
            ),
        }
        return [
            f"{folder} was trained with latent.{key}={then}, which is now {now}."
            for key, (then, now) in values.items()
            if then not in (None, "none", "false", now)
        ]

    def start_scoring(self) -> None:
        self._swap_test = SwapTest(self.config.seed)

    def adopt_weights(self, model: LatentModel, stored: Mapping[str, Weight]) -> Mapping[str, Weight]:
        """Drops the stored weights of an EMA teacher if this model has no such teacher."""
        has_teacher = model.target_model is not None
        kept = {name: each for name, each in stored.items() if has_teacher or not name.startswith("teacher.")}
        return super().adopt_weights(model, kept)

    def footprint(self, model: LatentModel, batch: LatentBatch) -> Footprint:
        return latent_footprint(model, batch, self.target_shape[0])

    def prepare_step(
        self, model: LatentModel, batches: Sequence[Any], backprop: Backprop | None
    ) -> Sequence[Any]:
        """Runs the teacher, the rollout and the probe on all of this rank's rows, before any of them trains.

        If the training pass can reuse their run of the vision tower, this leaves them for `loss` to run.
        """
        if backprop and backprop.step == self.settings.lifting_step(backprop.total_steps):
            say(f"The bottleneck is lifted from step {backprop.step} on. No earlier step can be the best.")
        batches = [batch.under(self.reader.masks) for batch in batches]
        if not model.needs_preparation:
            return batches
        preparation = Preparation(model, self._rollout_memory, backprop)
        model.shares_tower = preparation.can_share_tower(batches)
        if model.shares_tower:
            return batches
        prepared = preparation.run(batches)
        return self._swap_test.pair(prepared) if self.settings.has_latents and not backprop else prepared

    def loss(self, model: LatentModel, batch: Any, backprop: Backprop | None) -> Loss:
        if not model.needs_preparation:
            return model.plain_loss(batch)
        if model.shares_tower:
            batch = Preparation(model, self._rollout_memory, backprop).run_with_tower(batch)
        return model.loss(batch, backprop)

    def flop_counter(self, model: LatentModel) -> Callable[[LatentBatch], float]:
        return LatentCost(model).of

    @property
    def start_notes(self) -> Sequence[str]:  # type: ignore[override]
        notes = list(super().start_notes)
        if self.settings.cuda_graph and distributed.device().type != "cuda":
            notes.append("latent.cuda_graph needs a GPU, so it is not used here.")
        has_swap_test = self.config.data.eval or self.config.data.scores_from_train or self.config.rl
        if self.settings.has_latents and not has_swap_test:
            notes.append(
                "Without data.eval or data.holdout, no swap test shows whether the latents are used."
            )
        if not self.config.pretrained:
            notes += self._changes_from(self.bases["model.path"].folder)
        if self._cache_precision not in (None, precision := choose_precision(self.config)):
            notes.append(
                f"The teacher cache was computed in {self._cache_precision}, and this run is in "
                f"{precision}, so its targets differ by rounding from an online teacher's."
            )
        return notes

    def kept_for_metrics(self, model: LatentModel) -> int:
        return sum(map(len, model.latents))

    def step_metrics(self, model: LatentModel, kept: Sequence[int]) -> DeferredMetrics | None:
        """Starts measuring the diversity of the global batch's latents. Every rank must call this."""
        latents, model.latents = model.latents, []
        if not any(kept):
            return None
        blocks = distributed.all_gather_rows(torch.cat(latents), kept).unflatten(0, (-1, self.settings.size))
        if distributed.rank():
            return None
        measuring = start_measuring(blocks)

        def metrics() -> dict[str, float]:
            if (diversity := measuring.result()) is None:
                return {}
            self._collapse.note(diversity)
            return diversity._asdict()

        return metrics
