"""The frozen online teacher, whose states at the auxiliary images are the latents' targets."""

from contextlib import nullcontext
from typing import Any

import torch
from torch import Tensor, nn

from monet_ds.errors import UserError
from monet_ds.models.checkpoint import Checkpoint
from monet_ds.models.loading import Placement, Skeleton
from monet_ds.models.lora import adapters_off
from monet_ds.models.modes import inference
from monet_ds.models.new_tokens import NewTokens
from monet_ds.models.qwen_vl import (
    ImageFeatures,
    decode,
    encode_images,
    load_processor,
    merge_images,
    qwen_vl_skeleton,
)
from monet_ds.recipes.latent.batch import LatentBatch
from monet_ds.recipes.latent.config import LatentRun
from monet_ds.recipes.latent.tokens import LATENT_TOKENS
from monet_kernels import adaptive_latent_pool


class TeacherPlan:
    """Loads only what the student does not already hold frozen."""

    def __init__(self, config: LatentRun, student: Skeleton, student_tokenizer: Any) -> None:
        self.config = config
        checkpoint = Checkpoint(config.latent.teacher) if config.latent.teacher else student.checkpoint
        self.checkpoint = checkpoint
        # `pretrained.path` may replace what the student holds frozen.
        is_students_start = checkpoint.folder.samefile(student.checkpoint.folder) and not config.pretrained
        self.shares_vision = is_students_start and not config.latent.train_vision
        self.skeleton: Skeleton | None = None
        if is_students_start and config.lora:
            return

        tokenizer = load_processor(checkpoint).tokenizer
        self.skeleton = qwen_vl_skeleton(checkpoint, NewTokens.add(tokenizer, LATENT_TOKENS, config.seed))
        if tokenizer.get_vocab() != student_tokenizer.get_vocab():
            raise UserError(f"latent.teacher: {checkpoint.source} has another tokenizer than model.path.")
        _check_same_shape(self.skeleton.model.config, student.model.config)
        del self.skeleton.model.lm_head
        if self.shares_vision:
            del self.skeleton.model.model.visual


class Teacher(nn.Module):
    def __init__(self, plan: TeacherPlan, placement: Placement) -> None:
        super().__init__()
        self.plan = plan
        self.pretrained = plan.skeleton.load(placement).requires_grad_(False) if plan.skeleton else None

    def pooled_states(self, student: Any, batch: LatentBatch, student_features: ImageFeatures) -> Tensor:
        """[layers + 1, slots, D]: each auxiliary image's states, pooled to one bin for each slot."""
        pretrained = student if self.pretrained is None else self.pretrained
        sequences, config = batch.teacher.sequences, self.plan.config
        with inference(pretrained), adapters_off(student) if self.pretrained is None else nullcontext():
            features = (
                student_features if self.plan.shares_vision else encode_images(pretrained, batch.images)
            )
            embeddings = pretrained.get_input_embeddings()(sequences.token_ids)
            inputs = merge_images(embeddings, sequences.positions, sequences.feature_rows, features)
            states = decode(pretrained, inputs, None, all_layers=True).hidden_states
            return adaptive_latent_pool(
                [layer.flatten(0, 1) for layer in states],
                torch.tensor(batch.teacher.image_tokens, dtype=torch.int64),
                torch.tensor(batch.teacher.image_offsets),
                config.latent.size,
                backend=config.kernels,
            )


def _check_same_shape(teacher: Any, student: Any) -> None:
    compared = {
        "text_config": ("hidden_size", "num_hidden_layers"),
        "vision_config": ("patch_size", "spatial_merge_size", "temporal_patch_size"),
    }
    for part, keys in compared.items():
        for key in keys:
            theirs, ours = (getattr(getattr(config, part), key) for config in (teacher, student))
            if theirs != ours:
                raise UserError(
                    f"latent.teacher has {key} {theirs}, but model.path has {ours}. They must agree."
                )
