"""Describes the memory and communication that a latent row needs, for `plan`.

`objective.py` describes the rollout, the probe and the main pass. The main pass holds the most activations.
"""

from torch import nn

from monet_ds.models.footprint import (
    STATES_OUTSIDE_LAYERS,
    Footprint,
    UnshardedPasses,
    decoder_parts,
    embedding_gathers,
    kv_cache_bytes,
    trace_decoder,
    trace_tower,
)
from monet_ds.recipes.latent.batch import LatentBatch
from monet_ds.recipes.latent.objective import LatentModel, probed_spans, replayed_spans
from monet_ds.recipes.latent.preparation import encoding_parts, resident_bytes

_INPUT_COPIES = 3
"""The embeddings exist three times: with the images merged in, with the latents too, and packed."""


def latent_footprint(model: LatentModel, batch: LatentBatch, aligned_layers: int) -> Footprint:
    student, teacher, settings = model.student, model.teacher, model.settings
    decoder, tower = model.decoder, model.tower
    length, patches = batch.student.token_ids.shape[1], batch.images.patches
    tokens = length + len(replayed_spans(batch)) * settings.has_latents
    stack = trace_decoder(decoder, tokens)
    levels = model.backbone.feature_levels(tower)
    feature_vectors = levels * int(batch.student.is_image.sum())
    target_vectors = bool(settings.alignment_weight) * aligned_layers * len(batch.aligned)

    separate_teacher = teacher.pretrained if teacher else None
    is_resident = model.needs_preparation and settings.resident_weights != "never"
    return Footprint(
        parts={"vision": tower, **decoder_parts(decoder, student.head)}
        | ({"teacher": separate_teacher} if separate_teacher else {}),
        stacks=[stack, *([trace_tower(tower, len(patches))] if settings.train_vision else [])],
        other_bytes=(STATES_OUTSIDE_LAYERS + _INPUT_COPIES) * stack.input
        + (2 * feature_vectors + target_vectors) * stack.input // tokens
        + patches.nbytes
        + length**2,  # the attention mask
        supervised=len(batch.targets.rows),
        head=student.head.weight,
        head_has_adapter=student.head.has_lora,
        gathers=[
            (decoder.layers, 2),
            (student.head, 2),
            (tower, 2 if settings.train_vision else int(not model.needs_preparation)),
            *embedding_gathers(decoder),
        ],
        step_gathers=_step_gathers(model, len(batch.student.slots)),
        unsaved_parts=["teacher"],
        reductions=[(student, 1)],
        resident=UnshardedPasses(
            weights=resident_bytes(model),
            is_optional=settings.resident_weights == "auto",
            cache=kv_cache_bytes(decoder, length),
            share=len(probed_spans(batch)) / tokens,
            rows=settings.rollout_rows or 0,
        )
        if is_resident
        else None,
    )


def _step_gathers(model: LatentModel, slots: int) -> list[tuple[nn.Module, int]]:
    """Counts the all-gathers of the passes before the main ones, as if the step's rows were one group."""
    settings, decoder, teacher = model.settings, model.decoder, model.teacher
    if not settings.has_latents:
        return [(encoding_parts(model), 1)] if teacher else []
    gathers = [(encoding_parts(model), 1), (decoder, 1), (model.student.head, 1)]
    if settings.resident_weights == "never":
        # The rollout gathers the layers once per slot, and the probe in its forward and backward passes.
        gathers += [(decoder.layers, slots + 1), (model.student.head, 1)]
        if teacher and settings.teacher_stage == 2:
            gathers.append(
                (model.backbone.decoder(teacher.pretrained or model.student.pretrained).layers, slots)
            )
    return gathers
