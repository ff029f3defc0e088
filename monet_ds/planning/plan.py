"""The plan of a run on a number of GPUs, and the settings that suit them."""

import itertools
from collections.abc import Iterator
from typing import Any

import torch

from monet_ds.config.schema import RunConfig
from monet_ds.data.order.planner import Planner, Position
from monet_ds.data.run_data import schedule_of
from monet_ds.engine.building import precision_on_gpus, settings_for
from monet_ds.engine.deepspeed_config import accumulation_steps
from monet_ds.engine.targets import target_twins
from monet_ds.errors import UserError
from monet_ds.planning.census import Census, take_census
from monet_ds.planning.disk import estimate_disk
from monet_ds.planning.memory import Layout, Memory, estimate_memory
from monet_ds.planning.traffic import estimate_traffic

REPORT_VERSION = 1
# Beside its tensors, a process needs CUDA's context, NCCL's buffers and room for fragmentation.
RESERVE_BYTES, RESERVE_SHARE = 3 * 2**30, 0.15
# The fastest first: ZeRO-3 gathers weights, checkpointing repeats the forward, and offloading crosses PCIe.
_CHOICES = (("zero2", False), ("zero3", False), ("zero2", True), ("zero3", True), ("zero3_offload", True))

Report = dict[str, Any]


def plan_run(config: RunConfig, nodes: int, gpus: int, gpu_bytes: int) -> Report:
    """docs/planning.md describes the report."""
    census = take_census(config, precision_on_gpus(config), torch.device("cuda"))
    ranks, problems = nodes * gpus, []
    try:
        accumulation_steps(config.train, ranks, any_ranks=False)
    except UserError as error:
        problems.append(str(error))
    layout = layout_of(config, census, ranks)
    steps = Planner(census.corpus, config.data_in_use, schedule_of(config)).total_steps(Position()) or 0
    memory, disk = estimate_memory(census, layout), estimate_disk(config, census, layout, steps)
    if disk.output > disk.free:
        problems.append(
            f"The disk of {config.run_dir} is too small. Lower checkpoint.keep, or move output_dir."
        )
    fits = _needed(memory) <= gpu_bytes
    return {
        "version": REPORT_VERSION,
        **{"nodes": nodes, "gpus": gpus, "gpu_memory": gpu_bytes, "precision": census.precision},
        **{"steps": steps, "longest_row": census.longest},
        "settings": _described(config),
        "parameters": {"trained": census.trained_parts(), "frozen": census.frozen_parts()},
        "memory": memory._asdict() | {"needed": _needed(memory), "has_activations": bool(census.footprint)},
        "fits": fits if census.footprint or not fits else None,
        "traffic": estimate_traffic(census, layout)._asdict(),
        "disk": disk._asdict(),
        "recommended": _recommend(config, census, ranks, gpu_bytes),
        "problems": problems,
    }


def layout_of(config: RunConfig, census: Census, ranks: int) -> Layout:
    settings, train = settings_for(config, ranks, census.precision), config.train
    has_ema = bool(config.ema or target_twins(census.model))
    return Layout(ranks, settings, train.micro_batch_size, train.activation_checkpointing, has_ema)


def _needed(memory: Memory) -> int:
    return round(memory.peak * (1 + RESERVE_SHARE)) + RESERVE_BYTES


def _described(config: RunConfig) -> Report:
    return {
        "deepspeed": config.deepspeed,
        "train.micro_batch_size": config.train.micro_batch_size,
        "train.activation_checkpointing": config.train.activation_checkpointing,
    }


def _recommend(config: RunConfig, census: Census, ranks: int, gpu_bytes: int) -> Report | None:
    for candidate in _candidates(config, ranks, is_known=census.footprint is not None):
        memory = estimate_memory(census, layout_of(candidate, census, ranks))
        if _needed(memory) <= gpu_bytes:
            settings = _described(candidate)
            if candidate.train.global_batch_size != config.train.global_batch_size:
                settings["train.global_batch_size"] = candidate.train.global_batch_size
            if candidate.deepspeed_overrides != config.deepspeed_overrides:
                settings["deepspeed_overrides"] = {}
            return {"settings": settings, "needed": _needed(memory), "host": memory.host}
    return None


def _candidates(config: RunConfig, ranks: int, is_known: bool) -> Iterator[RunConfig]:
    """Where the activations are not known, only the DeepSpeed config can be chosen."""
    train, unit = config.train, 1 if is_known else config.train.micro_batch_size
    rows = unit * -(-train.global_batch_size // (unit * ranks))
    sizes = [size for size in range(rows, 0, -1) if rows % size == 0] if is_known else [unit]
    overrides = config.deepspeed_overrides
    if {"stage", "offload_param", "offload_optimizer"} & set(overrides.get("zero_optimization") or ()):
        overrides = {}  # they would overrule the choice
    for (name, checkpointing), size in itertools.product(_CHOICES, sizes):
        changes = {"global_batch_size": rows * ranks, "micro_batch_size": size}
        changes |= {"activation_checkpointing": checkpointing} if is_known else {}
        chosen = {
            "deepspeed": name,
            "deepspeed_overrides": overrides,
            "train": train.model_copy(update=changes),
        }
        yield config.model_copy(update=chosen)
