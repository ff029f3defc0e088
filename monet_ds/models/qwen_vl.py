"""Qwen3-VL and Qwen2.5-VL, driven in parts: the tower once, then the decoder as often as a recipe needs."""

import re
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from transformers import AutoProcessor, Qwen2_5_VLForConditionalGeneration, Qwen3VLForConditionalGeneration

from monet_ds.errors import UserError
from monet_ds.models.checkpoint import Checkpoint
from monet_ds.models.loading import Skeleton, reading
from monet_ds.models.new_tokens import NewTokens

_CLASSES = {"qwen3_vl": Qwen3VLForConditionalGeneration, "qwen2_5_vl": Qwen2_5_VLForConditionalGeneration}


@dataclass(frozen=True)
class Images:
    patches: Tensor
    grids: Tensor
    """[images, 3]: frames, rows and columns of patches."""


@dataclass(frozen=True)
class ImageFeatures:
    """One row for each image token of a micro-batch."""

    embeddings: Tensor
    deepstack: list[Tensor]
    """Added to the image positions after each of Qwen3-VL's first decoder layers."""


@dataclass(frozen=True)
class DecoderInput:
    embeddings: Tensor
    """[batch, length, D]."""
    positions: Tensor
    """[batch, length, 3]: the M-RoPE axes."""
    feature_rows: Tensor
    """[batch, length]: an image token's row in `deepstack`, and -1 elsewhere."""
    deepstack: list[Tensor]

    def first(self, length: int) -> "DecoderInput":
        return self._select((slice(None), slice(length)))

    def at(self, columns: Tensor) -> "DecoderInput":
        """The tokens at `columns`, [batch, width]."""
        return self._select((torch.arange(len(columns), device=columns.device)[:, None], columns))

    def _select(self, index: tuple[Tensor | slice, Tensor | slice]) -> "DecoderInput":
        return DecoderInput(
            self.embeddings[index], self.positions[index], self.feature_rows[index], self.deepstack
        )


def qwen_vl_skeleton(checkpoint: Checkpoint, new_tokens: NewTokens) -> Skeleton:
    model_class = _CLASSES[checkpoint.require_type(*_CLASSES)]
    with reading("config", checkpoint):
        config = model_class.config_class.from_pretrained(checkpoint.folder)
    if getattr(config.get_text_config(), "use_sliding_window", False):
        raise UserError(
            f"{checkpoint.folder / 'config.json'} sets use_sliding_window, which is not supported."
        )
    return Skeleton(model_class, config, checkpoint, new_tokens, rename=_present_name)


def _present_name(stored: str) -> str:
    """Qwen2.5-VL's files, Monet's among them, have the names of Transformers 4."""
    stored = re.sub(r"^model\.(?=layers\.|embed_tokens\.|norm\.)", "model.language_model.", stored)
    return re.sub(r"^visual\.", "model.visual.", stored)


def load_processor(checkpoint: Checkpoint) -> Any:
    checkpoint.require_type(*_CLASSES)
    with reading("tokenizer and image processor", checkpoint):
        processor = AutoProcessor.from_pretrained(checkpoint.folder, trust_remote_code=False)
    processor.tokenizer.chat_template = processor.chat_template or processor.tokenizer.chat_template
    if not processor.tokenizer.chat_template:
        raise UserError(f"{checkpoint.folder} has no chat template. Copy the instruct model's there.")
    return processor


def encode_images(pretrained: Any, images: Images) -> ImageFeatures:
    output = pretrained.model.visual(images.patches, grid_thw=images.grids)
    return ImageFeatures(output.pooler_output, list(getattr(output, "deepstack_features", ())))


def merge_images(
    token_embeddings: Tensor, positions: Tensor, feature_rows: Tensor, features: ImageFeatures
) -> DecoderInput:
    """The features join the graph even where no token uses them, as ZeRO-3 needs of every rank."""
    image_embeddings = features.embeddings[feature_rows.clamp(min=0)]
    embeddings = torch.where(feature_rows[..., None] >= 0, image_embeddings, token_embeddings)
    return DecoderInput(embeddings, positions, feature_rows, features.deepstack)


def decode(
    pretrained: Any, inputs: DecoderInput, mask: Tensor | None, *, cache: Any = None, all_layers: bool = False
) -> Any:
    """Run the decoder under a boolean [batch, queries, keys] mask, or a causal one for None.

    With `all_layers`, `hidden_states` holds the input, each layer's output before DeepStack adds to
    it, and for the last layer its output after the final norm.
    """
    deepstack: dict[str, Any] = {}
    if inputs.deepstack:
        is_image = inputs.feature_rows >= 0
        feature_rows = inputs.feature_rows[is_image]
        levels = [level[feature_rows] for level in inputs.deepstack]
        deepstack = {"visual_pos_masks": is_image, "deepstack_visual_embeds": levels}
    return pretrained.model.language_model(
        inputs_embeds=inputs.embeddings,
        position_ids=inputs.positions.permute(2, 0, 1),
        attention_mask=None if mask is None else mask[:, None],
        cache=cache,
        use_cache=cache is not None,
        output_hidden_states=all_layers,
        **deepstack,
    )


def selected_states(
    pretrained: Any,
    inputs: DecoderInput,
    mask: Tensor | None,
    all_layers: bool,
    select: Callable[[Tensor], Tensor],
) -> Tensor:
    """What `select` makes of each state that `decode` would record, as [tokens, D]. None is kept whole."""
    selected = [select(inputs.embeddings.flatten(0, 1))] if all_layers else []

    def record(layer: Any, arguments: Any, output: Tensor) -> None:
        selected.append(select(output.flatten(0, 1)))

    with ExitStack() as hooks:
        for layer in list(pretrained.model.language_model.layers)[:-1] if all_layers else ():
            hooks.enter_context(layer.register_forward_hook(record))
        last = decode(pretrained, inputs, mask).last_hidden_state
    return torch.stack([*selected, select(last.flatten(0, 1))])
