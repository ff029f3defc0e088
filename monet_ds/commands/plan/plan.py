"""Builds the plan of a run on a given number of GPUs, and recommends settings that fit them."""

import itertools
import math
from collections.abc import Iterator
from typing import Any

import torch

from monet_ds.commands.plan.disk import estimate_disk
from monet_ds.commands.plan.duration import estimate_duration
from monet_ds.commands.plan.measurements import Measurements, with_reserve
from monet_ds.commands.plan.memory import Layout, estimate_memory, estimate_traffic
from monet_ds.commands.plan.summary import ModelSummary, summarise_model
from monet_ds.config.schema import RunConfig
from monet_ds.data.order.planner import Planner, Position
from monet_ds.data.run_data import micro_batching_of, schedule_of
from monet_ds.distributed.zero.config import accumulation_steps
from monet_ds.engine.building import precision_on_gpus, settings_for
from monet_ds.engine.target_model import target_to_context
from monet_ds.utils.errors import UserError

REPORT_VERSION = 1
# Each choice is a DeepSpeed config and whether to checkpoint activations. The fastest comes first: ZeRO-3
# gathers weights, checkpointing repeats the forward pass, and offloading crosses PCIe.
_CHOICES = (("zero2", False), ("zero3", False), ("zero2", True), ("zero3", True), ("zero3_offload", True))
_MAX_BUDGET_LOG2 = 16

Report = dict[str, Any]


def plan_run(config: RunConfig, nodes: int, gpus: int, gpu_bytes: int, gpu_type: str | None = None) -> Report:
    """Returns the report that docs/planning.md describes."""
    summary = summarise_model(config, precision_on_gpus(config), torch.device("cuda"))
    ranks, problems = nodes * gpus, []
    try:
        accumulation_steps(config.train, ranks, any_ranks=False)
    except UserError as error:
        problems.append(str(error))
    layout, measured = layout_of(config, summary, ranks, gpus), Measurements.read(config)
    batches = Planner(summary.corpus, config.data_in_use, schedule_of(config)).total_steps(Position())
    steps = config.steps_from(batches or 0)
    memory, disk = estimate_memory(summary, layout), estimate_disk(config, summary, layout, steps)
    if disk.output > disk.free:
        problems.append(
            f"The disk of {config.run_dir} is too small. Lower checkpoint.keep, or move output_dir."
        )
    peak = _measured_peak(config, measured, ranks, gpu_bytes)
    # If the estimate is too low for this config, it is taken to be as much too low for the others.
    shortfall = max(0, (peak or 0) - memory.peak)
    headroom = gpu_bytes - with_reserve(peak or memory.peak)
    fits = headroom >= 0
    peak_source = {"measured_peak": peak, "source": "measured" if peak else "estimated"}
    return {
        "version": REPORT_VERSION,
        **{"nodes": nodes, "gpus": gpus, "gpu_memory": gpu_bytes, "precision": summary.precision},
        **{"steps": steps, "longest_row": summary.longest},
        "settings": _recommendable_settings(config),
        "parameters": {"trained": summary.trained_parts(), "frozen": summary.frozen_parts()},
        "memory": memory._asdict()
        | {
            "needed": with_reserve(memory.peak),
            "has_activations": bool(summary.footprint),
            "headroom": headroom,
            **peak_source,
        },
        "time": estimate_duration(config, summary, ranks, steps, measured, gpu_type)._asdict(),
        # If the activations are neither estimated nor measured, only "does not fit" is certain.
        "fits": fits if summary.footprint or peak or not fits else None,
        "traffic": estimate_traffic(summary, layout)._asdict(),
        "disk": disk._asdict(),
        "recommended": _recommend(config, summary, ranks, gpus, gpu_bytes, shortfall),
        "problems": problems,
    }


def layout_of(
    config: RunConfig, summary: ModelSummary, ranks: int, ranks_per_node: int | None = None
) -> Layout:
    """Works out the DeepSpeed config and the micro-batches of a run on `ranks` ranks."""
    settings, train = settings_for(config, ranks, summary.precision, ranks_per_node), config.train
    rows_per_rank = -(-train.global_batch_size // ranks)
    rows: float = train.micro_batch_size or rows_per_rank
    micro_batches = math.ceil(rows_per_rank / rows)
    if tokens := train.micro_batch_tokens:
        rows = min(rows, max(1, tokens / _longest(config, summary)))
        micro_batches = max(micro_batches, math.ceil(rows_per_rank * min(1, summary.mean_length / tokens)))
    has_ema = bool(config.ema or target_to_context(summary.model))
    return Layout(ranks, settings, rows, micro_batches, train.activation_checkpointing, has_ema)


def _longest(config: RunConfig, summary: ModelSummary) -> int:
    """Returns the length of the longest row, or the recipe's minimum padded length if that is greater."""
    return max(1, summary.longest, micro_batching_of(config, summary.recipe.reader).shortest_row)


def _measured_peak(
    config: RunConfig, measured: Measurements | None, ranks: int, gpu_bytes: int
) -> int | None:
    """Returns the peak that `tune` saw on as many GPUs. Running out of memory counts as just above theirs."""
    if not (
        measured and measured.ranks == ranks and measured.is_of_gpus and (trial := measured.trial_of(config))
    ):
        return None
    return trial.peak or (measured.memory + 1 if gpu_bytes <= measured.memory else None)


def _recommendable_settings(config: RunConfig) -> Report:
    """Returns the config's values for the keys that the plan may recommend changing."""
    return {
        "deepspeed": config.deepspeed,
        "train.micro_batch_size": config.train.micro_batch_size,
        **({"train.micro_batch_tokens": tokens} if (tokens := config.train.micro_batch_tokens) else {}),
        "train.activation_checkpointing": config.train.activation_checkpointing,
    }


def _recommend(
    config: RunConfig, summary: ModelSummary, ranks: int, gpus: int, gpu_bytes: int, shortfall: int
) -> Report | None:
    """Returns the settings of the fastest candidate that fits in `gpu_bytes`, or None if none does."""
    for candidate in _candidates(config, summary, ranks):
        memory = estimate_memory(summary, layout_of(candidate, summary, ranks, gpus))
        if (needed := with_reserve(memory.peak + shortfall)) <= gpu_bytes:
            settings = _recommendable_settings(candidate)
            if candidate.train.global_batch_size != config.train.global_batch_size:
                settings["train.global_batch_size"] = candidate.train.global_batch_size
            if candidate.deepspeed_overrides != config.deepspeed_overrides:
                settings["deepspeed_overrides"] = {}
            return {"settings": settings, "needed": needed, "host": memory.host}
    return None


def _batchings(config: RunConfig, summary: ModelSummary, ranks: int) -> list[dict[str, int]]:
    """Returns the settings of `train` to try, with the largest micro-batch first.

    If the recipe's activation memory is unknown, the micro-batch keeps its configured size.
    """
    train, has_footprint = config.train, summary.footprint is not None
    if train.micro_batch_tokens:
        longest = _longest(config, summary)
        tokens_per_rank = summary.mean_length * train.global_batch_size / ranks
        powers = (
            2**power for power in range(min(int(tokens_per_rank).bit_length(), _MAX_BUDGET_LOG2), 0, -1)
        )
        budgets = [*(budget for budget in powers if budget > longest), longest]
        batch = {"global_batch_size": max(train.global_batch_size, ranks)}
        return [batch | {"micro_batch_tokens": budget} for budget in budgets] if has_footprint else [batch]
    # The global batch is rounded up, so that every rank gets the same number of whole micro-batches.
    unit = 1 if has_footprint else train.micro_batch_size or 1
    rows = unit * -(-train.global_batch_size // (unit * ranks))
    sizes = [size for size in range(rows, 0, -1) if rows % size == 0] if has_footprint else [unit]
    return [{"global_batch_size": rows * ranks, "micro_batch_size": size} for size in sizes]


def _candidates(config: RunConfig, summary: ModelSummary, ranks: int) -> Iterator[RunConfig]:
    """Yields the configs to consider, fastest first.

    If the recipe's activation memory is unknown, only the DeepSpeed config varies.
    """
    overrides = config.deepspeed_overrides
    if {"stage", "offload_param", "offload_optimizer"} & set(overrides.get("zero_optimization") or ()):
        overrides = {}  # These overrides would overrule the chosen DeepSpeed config.
    for (name, checkpointing), batching in itertools.product(_CHOICES, _batchings(config, summary, ranks)):
        changes = batching | ({"activation_checkpointing": checkpointing} if summary.footprint else {})
        updates = {
            "deepspeed": name,
            "deepspeed_overrides": overrides,
            "train": config.train.model_copy(update=changes),
        }
        yield config.model_copy(update=updates)
