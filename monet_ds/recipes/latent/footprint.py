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


def latent_footprint(model: LatentModel, batch: LatentBatch, aligned_layers: int) -> Footprint:
    student, teacher, settings = model.student, model.teacher, model.settings
    decoder, tower = student.pretrained.model.language_model, student.pretrained.model.visual
    length, patches = batch.student.token_ids.shape[1], batch.images.patches
    stack = trace_decoder(decoder, length)
    levels = 1 + len(getattr(tower, "deepstack_merger_list", ()))
    features = levels * int((batch.student.feature_rows >= 0).sum())

    blocks, aligns = batch.student.slots.most_blocks, bool(settings.alignment_weight)
    aligns_apart = aligns and settings.alignment_gradient == "latents"
    own_teacher = teacher.pretrained if teacher else None
    # The rollout, then alignment and replay, forward and backward; scoring needs no block.
    passes = 2 + (blocks * settings.size + 2 * aligns_apart + 2) * bool(blocks)
    gathers = [
        (decoder.layers, passes),
        (student.head, 2),
        (tower, 1 + settings.train_vision),
        *embedding_gathers(decoder),
    ]
    if teacher and blocks:
        gathers.append((own_teacher or decoder, 1))
        rollout = blocks * settings.size * (settings.teacher_stage == 2)
        gathers.append(((own_teacher.model.language_model if own_teacher else decoder).layers, rollout))
    targets = aligns * aligned_layers * len(batch.aligned.rows)
    return Footprint(
        parts={"vision": tower, "embedding": decoder.embed_tokens, "head": student.head, "decoder": decoder}
        | ({"teacher": own_teacher} if own_teacher else {}),
        stacks=[stack, *([trace_tower(tower, len(patches))] if settings.train_vision else [])],
        other_bytes=(STATES_OUTSIDE_LAYERS + _INPUT_COPIES) * stack.input
        + (2 * features + targets) * stack.input // length
        + patches.nbytes
        + length**2,
        supervised=len(batch.targets.rows),
        head=student.head.weight,
        gathers=gathers,
        reductions=[(student, 1), (decoder.layers, int(blocks > 0))],
    )
