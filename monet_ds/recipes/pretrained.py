"""Provides the base class of the recipes that train a pretrained Transformers model."""

from abc import abstractmethod
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from transformers import GradientCheckpointingLayer

from monet_ds import distributed
from monet_ds.data.model_files import DTYPES
from monet_ds.distributed.zero.parameters import gather_full
from monet_ds.engine.building import precision_on_gpus
from monet_ds.engine.recipe import Recipe
from monet_ds.engine.weights import match_weights
from monet_ds.generation.during_training import AnswerEvaluator
from monet_ds.models.attention.choice import check_attention
from monet_ds.models.decoder import unused_options
from monet_ds.models.diffusion import Scheme
from monet_ds.models.liger import check_liger
from monet_ds.models.loading import Placement
from monet_ds.models.lora import describe_layers
from monet_ds.models.names import rename_for
from monet_ds.models.saving import Saver
from monet_ds.models.trainable import TrainableModel, TrainingPlan, describe_experts
from monet_ds.models.weights import Weight, named_tensors


class Usage(NamedTuple):
    """Tells an export's model card how the model loads without `monet_ds.load`."""

    note: str
    model_class: str | None = "AutoModelForCausalLM"
    preprocessor_class: str = "AutoTokenizer"
    is_bidirectional: bool = False
    embedding_rows: int | None = None
    """If training has added tokens, an adapter's base needs this many rows in its embedding."""
    warning: str | None = None
    """This says what the model needs at inference. `export` prints it, and the card opens with it."""


class PretrainedRecipe(Recipe):
    """Implements parameter groups, saving and export for a recipe that is built on a `TrainableModel`."""

    plan: TrainingPlan
    preprocessor: Any
    """This tokenizer or processor is saved with the weights."""

    @abstractmethod
    def trainable(self, model: Any) -> TrainableModel:
        """Returns the part of the model that is trained and saved."""

    @property
    def start_notes(self) -> Sequence[str]:  # type: ignore[override]
        layers = describe_layers(self.plan.lora_hits, self.plan.fully_trained_layers)
        layers += describe_experts(self.plan)
        layers += [
            "Compiling makes the first steps slow. Later runs reuse the code."
        ] * self.config.train.compile
        return [*layers, *unused_options(self.config, distributed.device())]

    def check_for_gpus(self) -> None:
        decoder, config = self.plan.skeleton.model.get_decoder(), self.config
        check_liger(config, decoder, torch.device("cuda"))
        check_attention(config.train.attention, decoder, DTYPES[precision_on_gpus(config)])

    def gather_units(self, model: Any) -> Sequence[nn.Module]:
        return [module for module in model.modules() if isinstance(module, GradientCheckpointingLayer)]

    def open_answers(self, longest_only: bool) -> AnswerEvaluator:
        return AnswerEvaluator(self, longest_only, self.unused_in_decoding)

    def unused_in_decoding(self, model: Any) -> list[nn.Module]:
        return []

    def exporter(self) -> type[Saver]:
        return Saver

    def write(self, saver: Saver, folder: Path, merge: bool) -> None:
        """Saves the weights, the preprocessor and the recipe's own files. Every rank must call this."""
        saver.save(self.preprocessor, folder, merge)
        distributed.run_on_rank0(lambda: self.describe(folder))

    def describe(self, folder: Path) -> None:
        """Writes any other files that belong with the saved weights. Only rank 0 calls this."""

    def usage(self) -> Usage:
        skeleton = self.plan.skeleton
        text_config = skeleton.model.config.get_text_config()
        usage = Usage(
            "These lines load it in Transformers 4.54 or later.",
            is_bidirectional=not getattr(text_config, "is_causal", True),
            embedding_rows=text_config.vocab_size if skeleton.new_tokens else None,
        )
        is_native, scheme = self.exporter() is not Saver, Scheme.of(text_config)
        if is_native or not scheme.is_plain:
            notes = [
                *["It is in its base model's own format, for that model's tools."] * is_native,
                *[f"It attends in blocks of {scheme.block_length} tokens."] * bool(scheme.block_length),
                *["Its raw output at position i - 1 predicts token i."] * scheme.shift_logits,
                "These lines load it as a Transformers model whose logits at i predict token i.",
            ]
            return usage._replace(note=" ".join(notes), model_class="load_llada")
        warning = " Its attention is bidirectional, so `model.generate`, vLLM and llama.cpp cannot run it."
        return usage._replace(note=usage.note + warning * usage.is_bidirectional)

    def parameter_groups(self, model: Any) -> Mapping[str, Sequence[nn.Parameter]]:
        return self.trainable(model).parameter_groups()

    def save(self, model: Any, folder: Path) -> None:
        trainable = self.trainable(model)
        saver = self.plan.backbone.final_saver or Saver
        self.write(saver(trainable, gather_full, trainable.head.weight.dtype), folder, merge=False)

    def adopt_weights(self, model: Any, stored: Mapping[str, Weight]) -> Mapping[str, Weight]:
        trainable = self.trainable(model)
        renamed = rename_for(model, trainable, stored)
        frozen = {parameter for parameter in trainable.parameters() if not parameter.requires_grad}
        trainable.base_is_replaced |= any(
            parameter in frozen and name in renamed for name, parameter in model.named_parameters()
        )
        return renamed

    def export(self, stored: Mapping[str, Weight], dtype: torch.dtype, merge: bool, folder: Path) -> None:
        """Exports from a model on the meta device, so that at most one file's tensors are in memory."""
        model = self.build_model(Placement(dtype, torch.device("meta")))
        trainable = self.trainable(model)
        matched = match_weights(model, self.adopt_weights(model, stored)).require_trained()
        weights = {parameter: matched.get(name) for name, parameter in named_tensors(model).items()}

        def read(parameter: Any) -> Tensor:
            weight = weights[parameter]
            return weight.read() if weight else trainable.plan.skeleton.read(parameter)

        self.write(self.exporter()(trainable, read, dtype), folder, merge)
