"""Choosing the layers that get adapters, and attaching PEFT's."""

import warnings
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

from peft import LoraConfig, inject_adapter_in_model
from peft.tuners.lora import Linear, LoraLayer
from torch import Tensor, nn
from transformers import GradientCheckpointingLayer

from monet_ds.config.schema import LoraSection
from monet_ds.errors import UserError, suggestion

ADAPTER = "default"
ALL_LINEAR = "all-linear"
PEFT_PREFIX = "base_model.model."


def resolve_targets(
    model: Any, targets: Sequence[str], frozen: nn.Module | None, alias: Callable[[str], str] = str
) -> dict[str, list[str]]:
    """For each target, the linear layers outside `frozen` whose name or `alias` ends with it."""
    excluded = set(frozen.modules()) if frozen is not None else set()
    linear = {
        name: module
        for name, module in model.named_modules()
        if isinstance(module, nn.Linear) and module not in excluded
    }
    spellings = {name: (f".{name}", f".{alias(name)}") for name in linear}
    chosen = {}
    for target in targets:
        if target == ALL_LINEAR:
            hits = [name for name, module in linear.items() if module is not model.get_output_embeddings()]
        else:
            hits = [name for name in linear if any(each.endswith(f".{target}") for each in spellings[name])]
        if not hits:
            endings = {ALL_LINEAR, *(each.rpartition(".")[2] for pair in spellings.values() for each in pair)}
            raise UserError(
                f"lora.targets: '{target}' names no trainable linear layer. {suggestion(target, endings)}"
            )
        chosen[target] = hits
    return chosen


def describe_targets(hits: Mapping[str, Sequence[str]]) -> list[str]:
    lines = []
    for target, names in hits.items():
        kinds = Counter(name.rpartition(".")[2] for name in names)
        parts = (
            f"{count} x {kind}" + " (the vocabulary head)" * (kind == "lm_head")
            for kind, count in kinds.items()
        )
        lines.append(f"  {target}: {', '.join(parts)}")
    return [f"lora.targets hit {len(set().union(*hits.values()))} layers:", *lines] if hits else []


def attach_adapters(model: Any, settings: LoraSection, layer_names: Sequence[str]) -> LoraConfig:
    """Add the adapters in place, and freeze everything else."""
    config = LoraConfig(
        r=settings.rank,
        lora_alpha=settings.alpha,
        lora_dropout=settings.dropout,
        target_modules=list(layer_names),
    )
    with warnings.catch_warnings():
        # An adapter on a tied head is exact here; the warning is about merging it.
        warnings.filterwarnings("ignore", message=".*tie_word_embeddings.*")
        inject_adapter_in_model(config, model, ADAPTER)
    # PEFT shortens long lists to endings, which could match more in a differently frozen model.
    config.target_modules = list(layer_names)
    blocks = (module for module in model.modules() if isinstance(module, GradientCheckpointingLayer))
    for layer in (layer for block in blocks for layer in block.modules() if type(layer) is Linear):
        layer.__class__ = FusedLinear
    return config


class FusedLinear(Linear):
    """PEFT's layer, whose second product adds itself to the output. That saves three passes over it.

    It reads that matrix without calling its module, so it suits only blocks that ZeRO-3 gathers whole.
    """

    def forward(self, inputs: Tensor) -> Tensor:
        if self.disable_adapters or self.merged:
            return super().forward(inputs)
        flat = inputs.flatten(0, -2)
        reduced = self.lora_A[ADAPTER](self.lora_dropout[ADAPTER](flat))
        outputs = self.base_layer(flat).addmm_(
            reduced, self.lora_B[ADAPTER].weight.T, alpha=self.scaling[ADAPTER]
        )
        return outputs.unflatten(0, inputs.shape[:-1])


@contextmanager
def adapters_off(model: nn.Module) -> Iterator[None]:
    layers = [module for module in model.modules() if isinstance(module, LoraLayer)]
    for layer in layers:
        layer.enable_adapters(False)
    try:
        yield
    finally:
        for layer in layers:
            layer.enable_adapters(True)
