"""The latent recipe: Monet's stage 2, aligned to a teacher's pooled auxiliary images."""

from collections.abc import Mapping, Sequence
from pathlib import Path

from torch import nn

from monet_ds.engine.recipe import Backprop, Loss
from monet_ds.models.checkpoint import Checkpoint
from monet_ds.models.loading import Placement
from monet_ds.models.qwen_vl import qwen_vl_skeleton
from monet_ds.models.saving import save_model
from monet_ds.models.trainable import TrainableModel, TrainingPlan
from monet_ds.recipes.latent.batch import ALIGNMENT, CROSS_ENTROPY, LatentBatch
from monet_ds.recipes.latent.config import LatentRun
from monet_ds.recipes.latent.objective import LatentModel
from monet_ds.recipes.latent.reader import LatentReader
from monet_ds.recipes.latent.teacher import Teacher, TeacherPlan


class LatentRecipe:
    def __init__(self, config: LatentRun) -> None:
        self.settings = config.latent
        checkpoint = Checkpoint(config.model.path)
        self.reader = LatentReader(config, checkpoint)
        tokenizer = self.reader.processor.tokenizer
        skeleton = qwen_vl_skeleton(checkpoint, self.reader.new_tokens)
        self.plan = TrainingPlan(skeleton, config, skeleton.model.model.visual, self.settings.train_vision)
        self.teacher_plan = (
            TeacherPlan(config, skeleton, tokenizer) if self.settings.alignment_weight else None
        )
        self.term_weights = {CROSS_ENTROPY: 1.0, ALIGNMENT: self.settings.alignment_weight}
        self.group_names = self.plan.group_names

    def build_model(self, placement: Placement) -> LatentModel:
        student = TrainableModel(self.plan, placement)
        teacher = Teacher(self.teacher_plan, placement) if self.teacher_plan else None
        return LatentModel(student, teacher, self.settings.size)

    def parameter_groups(self, model: LatentModel) -> Mapping[str, Sequence[nn.Parameter]]:
        return model.student.parameter_groups()

    def loss(self, model: LatentModel, batch: LatentBatch, backprop: Backprop | None) -> Loss:
        return model.loss(batch, backprop)

    def save(self, model: LatentModel, folder: Path) -> None:
        save_model(model.student, self.reader.processor, folder)
