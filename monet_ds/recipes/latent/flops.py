"""Counts the FLOPs of the passes in `objective.py` and `preparation.py` for a training micro-batch.

The probe is the extra forward and backward pass that finds the loss's gradient with respect to the latents.
"""

from monet_ds.models.backbones.qwen_vl import TowerCost
from monet_ds.models.flops import Cost, work_of
from monet_ds.models.token_spans import TokenSpans
from monet_ds.recipes.latent.batch import LatentBatch, Sequences
from monet_ds.recipes.latent.objective import LatentModel, probed_spans, replayed_spans


class LatentCost:
    def __init__(self, model: LatentModel) -> None:
        self._model, self._settings, self._teacher = model, model.settings, model.teacher
        self._decoder, self._tower = Cost.of_decoder(model.decoder), TowerCost(model.tower)
        self._head = Cost.of_weights(model.student.head.parameters())

    def of(self, batch: LatentBatch) -> float:
        decoder, sequences, trains_tower = self._decoder, batch.student, self._settings.train_vision
        total = (
            self._tower.of(batch.images.grids, trains_tower)
            + decoder.training(*work_of(TokenSpans.up_to(sequences.lengths)))
            + self._head.training(len(batch.supervised))
        )
        if not self._settings.has_latents:
            return total + self._of_teacher(batch)
        probed, supervised = probed_spans(batch), batch.supervised
        return (
            total
            + self._tower.of(batch.images.grids) * (trains_tower and not self._model.shares_tower)
            + decoder.forward(*work_of(_rollout_spans(sequences)))
            + decoder.probe(*work_of(probed))
            + self._head.probe(int(probed.covers(supervised.rows, supervised.columns).sum()))
            + decoder.training(*work_of(replayed_spans(batch)))
            + self._of_teacher(batch)
        )

    def _of_teacher(self, batch: LatentBatch) -> float:
        if not (self._teacher and batch.teacher):
            return 0.0
        ends = batch.teacher.read.ends
        if self._settings.teacher_stage == 2:
            ends = ends.clip(min=_rollout_spans(batch.teacher.sequences).ends)
        images = batch.teacher.images or (None if self._teacher.plan.shares_vision else batch.images)
        return self._decoder.forward(*work_of(TokenSpans.up_to(ends))) + (
            self._tower.of(images.grids) if images else 0
        )


def _rollout_spans(sequences: Sequences) -> TokenSpans:
    """Returns the tokens that the rollout feeds: each row up to its last slot."""
    return TokenSpans.up_to((sequences.slots.ends - 1).clip(min=0))
