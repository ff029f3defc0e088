"""Plain single-process training, and the comparison of a run with it."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import datasets
import numpy as np
import pytest
import torch
from peft import PeftModel

from monet_ds.config.data import StreamSection
from monet_ds.config.loader import load_config
from monet_ds.data import DataStream
from monet_ds.data.order.balancing import assign_to_ranks
from monet_ds.recipes.registry import build_reader, find_schema
from tests.support.launching import read_metrics
from tests.support.numerics import assert_near

TOLERANCE = 1e-4

# Three steps that exercise warm-up, decay, clipping and a short last batch. The large eps keeps
# Adam from turning the rounding noise of a near-zero gradient into a full-size update.
COMMON_SETTINGS = {
    "output_dir": "unused",
    "deepspeed_overrides": {"zero_optimization": {"stage3_param_persistence_threshold": 0}},
    "train": {"global_batch_size": 4, "micro_batch_size": 1, "precision": "fp32"},
    "optimizer": {"lr": 0.02, "eps": 1e-3, "weight_decay": 0.1, "max_grad_norm": 1.0},
    "schedule": {"warmup_steps": 1, "decay": "linear"},
}
RATE_FACTORS = [1.0, 1.0, 0.5]
SMALL_WEIGHTS_STAY_WHOLE = "deepspeed_overrides.zero_optimization.stage3_param_persistence_threshold=600"
NOTHING_GATHERED_AHEAD = [
    f"deepspeed_overrides.zero_optimization.stage3_{key}=0"
    for key in ("prefetch_bucket_size", "max_reuse_distance")
]
HPZ = "deepspeed_overrides.zero_optimization.zero_hpz_partition_size"
# So small that a tiny model spans several of each, as an 8B model does by default.
SMALL_BUCKETS = [
    f"deepspeed_overrides.zero_optimization.{key}={size}"
    for key, size in {
        "reduce_bucket_size": 40,
        "allgather_bucket_size": 40,
        "sub_group_size": 10,
        "stage3_prefetch_bucket_size": 40,
        "stage3_max_live_parameters": 100,
    }.items()
]


@dataclass
class Outcome:
    metrics: dict
    initial: dict
    final: dict


class Draw(NamedTuple):
    fields: dict
    rng: np.random.Generator


def _first_shuffle(rows, seed):
    return np.random.default_rng([seed, 0, 0]).permutation(len(rows))


def in_training_order(rows, seed):
    """The file order that the first epoch's shuffle turns into `rows`."""
    return [rows[place] for place in _first_shuffle(rows, seed).argsort()]


def _read(sources):
    (path,) = sources["train"].path
    if Path(path).is_dir():
        return list(datasets.load_from_disk(path))
    return list(map(json.loads, Path(path).read_text().splitlines()))


def planned_batches(config):
    """The run's global batches. For one plain file they are worked out here, without the stream."""
    if list(config.data.train) != ["train"]:
        return [batch.rows for batch in _alone(config)]
    rows = _read(config.data.train)
    draws = [
        Draw(rows[line], np.random.default_rng([config.seed, 1, place]))
        for place, line in enumerate(_first_shuffle(rows, config.seed))
    ]
    return [draws[start : start + 4] for start in range(0, len(draws), 4)]


def held_out_draws(config):
    if config.data.holdout:
        return [draw for batch in _alone(config).held_out() for draw in batch.rows]
    rows = enumerate(_read(config.data.train if config.data.overfit else config.data.eval))
    return [Draw(fields, np.random.default_rng([config.seed, 2, place])) for place, fields in rows]


def _alone(config):
    reader = build_reader(config)
    options = config.data.model_dump(include=set(StreamSection.model_fields))
    return DataStream(
        options.pop("train"),
        **options,
        batch_size=4,
        seed=config.seed,
        steps=config.train.max_steps,
        decode=Draw,
        measure=lambda fields: reader.measure(fields).length,
        measure_version=reader.fingerprint,
    )


def assigned_to_two_ranks(config, micro_batch_size):
    """For each step, rank and micro-batch, its draws."""
    reader, steps = build_reader(config), []
    for draws in planned_batches(config):
        lengths = np.array([reader.measure(draw.fields).length for draw in draws])
        shares = [assign_to_ranks(lengths, micro_batch_size, rank, 2) for rank in range(2)]
        steps.append([[[draws[n] for n in micro_batch] for micro_batch in share] for share in shares])
    return steps


def run_config(run_folder):
    return load_config(run_folder / "config.yaml", [], find_schema)


def load_saved(folder, load_whole, config):
    """What a run saved, through stock Transformers and PEFT."""
    if config.lora:
        return PeftModel.from_pretrained(load_whole(config.model.path), folder, is_trainable=True)
    return load_whole(folder)


def weights_of(model):
    return {name: parameter.detach().clone() for name, parameter in model.named_parameters()}


def train_reference(model, config, batch_loss, group_of, after_step=lambda: None):
    """`batch_loss(draws)` returns the values to log, and the scalar to backpropagate."""
    settings = config.optimizer
    trained = {name: parameter for name, parameter in model.named_parameters() if parameter.requires_grad}

    def setting(name, key):
        own = getattr(settings.groups.get(group_of(name)), key, None)
        return getattr(settings, key) if own is None else own

    rates = [setting(name, "lr") for name in trained]
    groups = [
        {"params": [parameter], "weight_decay": setting(name, "weight_decay") if parameter.ndim > 1 else 0}
        for name, parameter in trained.items()
    ]
    optimizer = torch.optim.AdamW(groups, eps=settings.eps)
    initial, metrics = weights_of(model), {}

    def log(split, values):
        for name, value in values.items():
            metrics.setdefault(f"{split}/{name}", []).append(None if value.isnan() else value.item())

    def evaluate():
        values = batch_loss(held_out_draws(config))[0]
        log("eval", {name: value for name, value in values.items() if not name.startswith("latent_")})

    evaluate()
    for draws, factor in zip(planned_batches(config), RATE_FACTORS, strict=True):
        values, objective = batch_loss(draws)
        optimizer.zero_grad()
        objective.backward()
        log("train", values | {"grad_norm": torch.nn.utils.clip_grad_norm_(trained.values(), 1.0)})
        for group, rate in zip(optimizer.param_groups, rates, strict=True):
            group["lr"] = rate * factor
        optimizer.step()
        after_step()
    evaluate()
    return Outcome(metrics, initial, weights_of(model))


def assert_matches(run_folder, final_model, expected):
    for key, values in expected.metrics.items():
        # A gap is the difference of two losses of some 100 nats.
        margin = 2e-4 if "gap" in key else None
        near = [None if value is None else pytest.approx(value, TOLERANCE, margin) for value in values]
        assert read_metrics(run_folder, key) == near, key
    final = weights_of(final_model)
    assert final.keys() == expected.final.keys()
    # The change of each tensor, which is a far sharper test than its value.
    for name, start in expected.initial.items():
        assert_near(final[name] - start, expected.final[name] - start, TOLERANCE, name)
    assert any(not torch.equal(final[name], start) for name, start in expected.initial.items())


def assert_compiled_once(run_folder):
    """The first evaluation and the first step compile, and nothing after them does on any rank."""
    notes = read_notes(run_folder)
    assert notes["compiled"] > notes["compiled_after_step_1"] == 0


def read_notes(run_folder):
    return json.loads((run_folder / "notes.json").read_text())
