"""Timing and peak memory of one call, on a GPU or a CPU."""

import statistics
import time
from collections.abc import Callable, Mapping

import torch
from torch.autograd import DeviceType
from torch.profiler import ProfilerActivity, profile

Call = Callable[[], object]

_PROFILED_CALLS = 5


def median_seconds(calls: Mapping[str, Call], device: torch.device, repeats: int) -> dict[str, float]:
    """From an idle device until it is idle again, so the host's work counts in full.

    The calls take turns, because a GPU's clock follows its power draw.
    """

    def timed(call: Call) -> float:
        if device.type == "cuda":
            call()  # or its time would depend on the call before it
        _wait(device)
        started = time.perf_counter()
        call()
        _wait(device)
        return time.perf_counter() - started

    rounds = [{name: timed(call) for name, call in calls.items()} for _ in range(repeats)]
    return {name: statistics.median(times[name] for times in rounds) for name in calls}


def gpu_seconds(call: Call) -> float:
    """The time in which the GPU is busy. That is all that a call costs while the host runs ahead."""
    with profile(activities=[ProfilerActivity.CUDA], acc_events=True) as profiler:
        for _ in range(_PROFILED_CALLS):
            call()
            torch.cuda.synchronize()
    events = (event for event in profiler.events() if event.device_type == DeviceType.CUDA)
    return sum(event.device_time for event in events if not event.is_user_annotation) / 1e6 / _PROFILED_CALLS


def peak_bytes(call: Call, device: torch.device) -> int:
    """The most tensor memory that the call holds at once, its results included and its inputs not."""
    if device.type == "cuda":
        torch.cuda.reset_peak_memory_stats(device)
        before = torch.cuda.memory_allocated(device)
        call()
        return torch.cuda.max_memory_allocated(device) - before

    with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as profiler:
        call()
    assert profiler.profiler is not None
    events = [event for event in profiler.profiler.kineto_results.events() if event.name() == "[memory]"]
    held = peak = 0
    for event in sorted(events, key=lambda event: event.start_ns()):
        held += event.nbytes()
        peak = max(peak, held)
    return peak


def _wait(device: torch.device) -> None:
    if device.type == "cuda":
        torch.cuda.synchronize(device)
