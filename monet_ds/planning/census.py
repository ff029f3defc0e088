"""A run's model on the meta device, and its longest row."""

from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from monet_ds.config.schema import Precision, RunConfig
from monet_ds.data.corpus import Corpus, open_training
from monet_ds.data.index.fetch import RowFetcher
from monet_ds.data.media.reader import MediaReader
from monet_ds.data.model_files import DTYPES
from monet_ds.data.run_data import decode_rows, rule_of
from monet_ds.engine.recipe import Recipe
from monet_ds.engine.targets import freeze_target
from monet_ds.errors import UserError
from monet_ds.models.checkpoint import without_weights
from monet_ds.models.footprint import Footprint
from monet_ds.models.loading import Placement
from monet_ds.recipes.registry import build_recipe

_ROWS_TRIED = 8


@dataclass(frozen=True)
class Census:
    recipe: Recipe
    model: nn.Module
    precision: Precision
    device: torch.device
    """Of the run."""
    corpus: Corpus
    longest: int
    footprint: Footprint | None
    """A user's recipe has none."""

    @property
    def itemsize(self) -> int:
        return DTYPES[self.precision].itemsize

    def sizes(self, *, trained_only: bool = False) -> list[int]:
        return [each.numel() for each in self.model.parameters() if each.requires_grad or not trained_only]

    def trained_parts(self) -> dict[str, int]:
        return {name: count(group) for name, group in self.recipe.parameter_groups(self.model).items()}

    def frozen_parts(self) -> dict[str, int]:
        parts = self.footprint.parts if self.footprint else dict(self.model.named_children())
        owners = {each: name for name, part in reversed(list(parts.items())) for each in part.parameters()}
        counts = Counter[str]()
        for parameter in self.model.parameters():
            counts[owners.get(parameter, "other")] += parameter.numel() * (not parameter.requires_grad)
        return dict(+counts)


def count(parameters: Iterable[nn.Parameter]) -> int:
    return sum(parameter.numel() for parameter in parameters)


def take_census(config: RunConfig, precision: Precision, device: torch.device) -> Census:
    with without_weights():
        plain = config.train.model_copy(update={"activation_checkpointing": False})  # a trace gives both
        recipe = build_recipe(config.model_copy(update={"train": plain}))
    data = config.data_in_use
    corpus = open_training(data, rule_of(config, recipe.reader)).announced("data.train", lambda _: None)
    corpus = corpus.split(data.holdout)[0]
    placement = Placement(DTYPES[precision], torch.device("meta"))
    with torch.device("cpu" if recipe.bases else "meta"):  # the shipped recipes keep small tensors real
        model = recipe.build_model(placement).to(placement.dtype)
    freeze_target(model)
    length, sample = _longest_sample(corpus, recipe)
    reader = recipe.reader  # that of media would need its encoders
    footprint = None if isinstance(reader, MediaReader) else recipe.footprint(model, reader.collate([sample]))
    return Census(recipe, model, precision, device, corpus, length, footprint)


def _longest_sample(corpus: Corpus, recipe: Recipe) -> tuple[int, Any]:
    index, failures = corpus.index, dict[str, str]()
    rows = corpus.longest(_ROWS_TRIED).selection.values
    rows = rows[index.records["length"][rows].argsort()[::-1]]
    samples = decode_rows(recipe.reader, index, RowFetcher(index), rows, failures)
    for row, sample in zip(rows, samples, strict=True):
        if sample is not None:
            return int(index.records["length"][row]), sample
    location, cause = next(iter(failures.items()))
    raise UserError(
        f"None of the longest rows can be decoded. {location}: {cause}. Run `monet-ds data check`."
    )
