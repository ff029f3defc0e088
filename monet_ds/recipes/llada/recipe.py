"""The LLaDA recipe."""

from monet_ds.engine.recipe import Backprop, Loss
from monet_ds.errors import UserError
from monet_ds.models.checkpoint import Checkpoint
from monet_ds.models.footprint import STATES_OUTSIDE_LAYERS, Footprint, embedding_gathers, trace_decoder
from monet_ds.models.llada import bidirectional_skeleton
from monet_ds.models.loading import Placement
from monet_ds.models.trainable import TrainableModel, TrainingPlan
from monet_ds.recipes.llada.config import LladaRun
from monet_ds.recipes.llada.noising import TERM, DiffusionBatch
from monet_ds.recipes.llada.reader import LladaReader
from monet_ds.recipes.pretrained import PretrainedRecipe


class LladaRecipe(PretrainedRecipe):
    def __init__(self, config: LladaRun) -> None:
        super().__init__(config)
        checkpoint = Checkpoint(config.model.path)
        self.reader = reader = LladaReader(config, checkpoint)
        skeleton = bidirectional_skeleton(checkpoint, reader.new_tokens)
        largest_id = max(len(reader.tokenizer) - 1, reader.mask_id, reader.eos_id)
        rows = skeleton.model.config.vocab_size
        if largest_id >= rows:
            raise UserError(
                f"{checkpoint.folder} uses token ids up to {largest_id}, but its embedding has {rows} rows. "
                "Is the tokenizer this model's own?"
            )
        skeleton.model.config.mask_token_id = reader.mask_id
        self.plan = TrainingPlan(skeleton, config)
        self.term_weights = {TERM: 1.0}
        self.group_names = self.plan.group_names
        self.bases, self.preprocessor = {"model.path": checkpoint}, reader.tokenizer

    @classmethod
    def build_reader(cls, config: LladaRun) -> LladaReader:
        return LladaReader(config, Checkpoint(config.model.path, fetch_weights=False))

    def build_model(self, placement: Placement) -> TrainableModel:
        return TrainableModel(self.plan, placement)

    def trainable(self, model: TrainableModel) -> TrainableModel:
        return model

    def footprint(self, model: TrainableModel, batch: DiffusionBatch) -> Footprint:
        decoder, length = model.pretrained.model, batch.input_ids.shape[1]
        stack = trace_decoder(decoder, length)
        return Footprint(
            parts={"embedding": decoder.embed_tokens, "head": model.head, "decoder": decoder},
            stacks=[stack],
            other_bytes=STATES_OUTSIDE_LAYERS * stack.input,
            supervised=length,
            head=model.head.weight,
            gathers=[(decoder.layers, 2), (model.head, 2), *embedding_gathers(decoder)],
            reductions=[(model, 1)],
        )

    def loss(self, model: TrainableModel, batch: DiffusionBatch, backprop: Backprop | None) -> Loss:
        output = model.pretrained.model(
            inputs_embeds=model.embed(batch.input_ids), attention_mask=batch.attention_mask
        )
        total = model.head(output.last_hidden_state, targets=batch.targets)
        return Loss({TERM: total}, total * backprop.scales[TERM] if backprop else None)
