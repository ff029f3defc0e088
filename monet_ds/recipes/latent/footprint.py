"""What a latent row costs. Of the passes in `objective.py`, scoring holds the most memory."""

from monet_ds.models.footprint import (
    STATES_OUTSIDE_LAYERS,
    Footprint,
    embedding_gathers,
    trace_decoder,
    trace_tower,
)
from monet_ds.recipes.latent.batch import LatentBatch
from monet_ds.recipes.latent.objective import LatentModel

_INPUT_COPIES = 3
"""The embeddings with the images, with the latents too, and the gradient of those."""


def latent_footprint(model: LatentModel, batch: LatentBatch, train_vision: bool) -> Footprint:
    student, teacher = model.student, model.teacher
    decoder, tower = student.pretrained.model.language_model, student.pretrained.model.visual
    length, patches = batch.student.token_ids.shape[1], batch.images.patches
    stack = trace_decoder(decoder, length)
    features = (1 + len(tower.deepstack_merger_list)) * int((batch.student.feature_rows >= 0).sum())

    blocks, teaches = len(batch.slots.block_starts[0]), teacher is not None
    own_teacher = teacher.pretrained if teacher else None
    # The rollout, then alignment and replay, forward and backward; scoring needs no block.
    passes = 2 + (blocks * model.latent_size + 2 * teaches + 2) * bool(blocks)
    gathers = [
        (decoder.layers, passes),
        (student.head, 2),
        (tower, 1 + train_vision),
        *embedding_gathers(decoder),
    ]
    if teaches and blocks:
        gathers.append((own_teacher or decoder, 1))
    return Footprint(
        parts={"vision": tower, "embedding": decoder.embed_tokens, "head": student.head, "decoder": decoder}
        | ({"teacher": own_teacher} if own_teacher else {}),
        stacks=[stack, *([trace_tower(tower, len(patches))] if train_vision else [])],
        other_bytes=(STATES_OUTSIDE_LAYERS + _INPUT_COPIES) * stack.input
        + 2 * features * stack.input // length
        + patches.nbytes
        + length**2,
        supervised=len(batch.targets.rows),
        head=student.head.weight,
        gathers=gathers,
        reductions=[(student, 1), (decoder.layers, int(blocks > 0))],
    )
