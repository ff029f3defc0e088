"""The latent recipe: Monet's stage 2, aligned to a teacher's pooled auxiliary images."""

from monet_ds.engine.recipe import Backprop, Loss
from monet_ds.models.checkpoint import Checkpoint
from monet_ds.models.footprint import Footprint
from monet_ds.models.loading import Placement
from monet_ds.models.qwen_vl import qwen_vl_skeleton
from monet_ds.models.trainable import TrainableModel, TrainingPlan
from monet_ds.recipes.latent.batch import ALIGNMENT, CROSS_ENTROPY, LatentBatch
from monet_ds.recipes.latent.config import LatentRun
from monet_ds.recipes.latent.footprint import latent_footprint
from monet_ds.recipes.latent.objective import LatentModel
from monet_ds.recipes.latent.reader import LatentReader
from monet_ds.recipes.latent.teacher import Teacher, TeacherPlan
from monet_ds.recipes.pretrained import PretrainedRecipe


class LatentRecipe(PretrainedRecipe):
    def __init__(self, config: LatentRun) -> None:
        super().__init__(config)
        self.settings = config.latent
        checkpoint = Checkpoint(config.model.path)
        self.reader = reader = LatentReader(config, checkpoint)
        tokenizer = reader.processor.tokenizer
        skeleton = qwen_vl_skeleton(checkpoint, reader.new_tokens)
        self.plan = TrainingPlan(skeleton, config, skeleton.model.model.visual, self.settings.train_vision)
        self.teacher_plan = (
            TeacherPlan(config, skeleton, tokenizer) if self.settings.alignment_weight else None
        )
        self.term_weights = {CROSS_ENTROPY: 1.0, ALIGNMENT: self.settings.alignment_weight}
        self.group_names = self.plan.group_names
        self.bases, self.preprocessor = {"model.path": checkpoint}, reader.processor
        if self.teacher_plan and self.settings.teacher:
            self.bases = {**self.bases, "latent.teacher": self.teacher_plan.checkpoint}

    @classmethod
    def build_reader(cls, config: LatentRun) -> LatentReader:
        return LatentReader(config, Checkpoint(config.model.path, fetch_weights=False))

    def build_model(self, placement: Placement) -> LatentModel:
        student = TrainableModel(self.plan, placement)
        teacher = Teacher(self.teacher_plan, placement) if self.teacher_plan else None
        return LatentModel(student, teacher, self.settings.size)

    def trainable(self, model: LatentModel) -> TrainableModel:
        return model.student

    def footprint(self, model: LatentModel, batch: LatentBatch) -> Footprint:
        return latent_footprint(model, batch, self.settings.train_vision)

    def loss(self, model: LatentModel, batch: LatentBatch, backprop: Backprop | None) -> Loss:
        return model.loss(batch, backprop)
