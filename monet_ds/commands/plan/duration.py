"""Estimates a run's training time from the measurements of `monet-ds tune`, or else from its FLOPs."""

from typing import Literal, NamedTuple

from monet_ds.commands.plan.measurements import Measurements
from monet_ds.commands.plan.summary import ModelSummary
from monet_ds.config.schema import RunConfig
from monet_ds.engine.performance import known_peak_tflops

ASSUMED_MFU = 0.35
_H100_TFLOPS = {"bf16": 989.0, "fp32": 67.0}
_RECOMPUTED_SHARE = 1 / 3
"""Activation checkpointing repeats the forward pass. That adds this share of work, which MFU leaves out."""


class Duration(NamedTuple):
    """Holds the time of the training steps alone, without loading, compiling, evaluating and saving."""

    hours: float | None
    gpu_hours: float | None
    seconds_a_step: float | None
    flops_a_step: float | None
    source: Literal["measured", "scaled", "assumed", "unknown"]
    basis: str
    """This sentence tells the user what the estimate rests on."""


def estimate_duration(
    config: RunConfig,
    summary: ModelSummary,
    ranks: int,
    steps: int,
    measured: Measurements | None,
    gpu_type: str | None,
) -> Duration:
    flops = summary.flops_per_row and summary.flops_per_row * config.train.global_batch_size

    def duration(seconds: float, source: Literal["measured", "scaled", "assumed"], basis: str) -> Duration:
        hours = seconds * steps / 3600
        return Duration(hours, hours * ranks, seconds, flops, source, basis)

    if measured and not measured.is_of_gpus and measured.ranks != ranks:
        measured = None  # Times from a CPU do not scale to another number of ranks.
    as_tried, caveats = config.for_trials()
    trial = measured.trial_of(as_tried) if measured else None
    if measured and trial and trial.seconds:
        basis = " ".join([f"Measured by `monet-ds tune` on {measured.ranks} x {measured.device}.", *caveats])
        if measured.ranks == ranks:
            return duration(trial.seconds, "measured", basis)
        seconds = trial.seconds * measured.ranks / ranks
        return duration(seconds, "scaled", f"{basis} Speed is assumed to be in proportion to the GPUs.")

    remedy = "`monet-ds tune` measures it."
    if measured:
        outcome = "ran out of memory" if trial else "has not tried this config"
        remedy = f"`monet-ds tune` {outcome} with these settings."
    if not flops:
        return Duration(None, None, None, None, "unknown", f"This recipe does not count its FLOPs. {remedy}")
    of_type = (
        known_peak_tflops(f"{gpu_type} ".upper().replace("_", " ")) if summary.precision == "bf16" else None
    )
    tflops = config.tracking.peak_tflops or of_type or _H100_TFLOPS[summary.precision]
    mfu = ASSUMED_MFU / (1 + _RECOMPUTED_SHARE * config.train.activation_checkpointing)
    basis = f"Assumed: the counted FLOPs at {mfu:.0%} of {tflops:g} TFLOPS (tracking.peak_tflops). "
    basis += " ".join([*summary.recipe.uncounted_work, remedy])
    return duration(flops / (ranks * tflops * 1e12 * mfu), "assumed", basis)
