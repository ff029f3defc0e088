"""Timing and peak memory of one call, on a GPU or a CPU."""

import time
from collections.abc import Callable

import torch
from torch.profiler import ProfilerActivity, profile

Call = Callable[[], object]

_FASTEST_GPU_HERTZ = 3e9


def milliseconds(call: Call, device: torch.device) -> dict[str, float]:
    """`ms` runs from an idle device until it is idle again, so the host's work counts in full.

    `gpu_ms` is the GPU's time for work that is already queued: all that a call costs while the host
    runs ahead. A call that waits for the GPU cannot be queued whole, and pays for that here too.
    """
    if device.type != "cuda":
        return {"ms": 1000 * _host_seconds(call)}

    queueing = _host_seconds(call)  # also a warm-up, or the time would depend on the call before
    torch.cuda.synchronize()
    whole = _host_seconds(call, torch.cuda.synchronize)

    start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
    torch.cuda._sleep(int((queueing + 1e-3) * _FASTEST_GPU_HERTZ))
    start.record()
    call()
    end.record()
    torch.cuda.synchronize()
    return {"ms": 1000 * whole, "gpu_ms": start.elapsed_time(end)}


def peak_bytes(call: Call, device: torch.device) -> int:
    """The most tensor memory that the call holds at once, its results included and its inputs not."""
    if device.type == "cuda":
        torch.cuda.reset_peak_memory_stats(device)
        before = torch.cuda.memory_allocated(device)
        call()
        torch.cuda.synchronize()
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


def _host_seconds(*calls: Call) -> float:
    started = time.perf_counter()
    for call in calls:
        call()
    return time.perf_counter() - started
