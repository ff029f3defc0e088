"""All checks, on one machine or on every rank."""

import os
from collections import defaultdict
from typing import Any

from monet_ds.config.schema import TimeoutsSection
from monet_ds.doctor.findings import Finding, Findings
from monet_ds.doctor.software import check_compilers, check_libraries, check_tools
from monet_ds.environment import prepare_process

REPORT_VERSION = 1
_LIMITS = TimeoutsSection(start=180, step=180, node=60)

Report = dict[str, Any]


def examine() -> Report:
    """docs/clusters.md describes the report. A broken library ends the checks that need it, and no others."""
    found = Findings()
    with found.trying("start", "pip install --force-reinstall torch"):
        prepare_process("triton")
    check_libraries(found)
    broken, has_gpu = {each.name for each in found if each.status == "failed"}, False
    if not broken & {"start", "torch"}:
        import torch

        from monet_ds.doctor.hardware import check_devices, check_folders
        from monet_ds.doctor.kernels import check_kernels

        has_gpu = torch.cuda.is_available()
        check_devices(found)
        check_folders(found)
        check_kernels(found)
    check_compilers(found, has_gpu)
    check_tools(found)

    is_alone = "RANK" not in os.environ or broken & {"start", "torch", "deepspeed"}
    places = dict.fromkeys(found) if is_alone else _with_other_ranks(found)
    return {
        "version": REPORT_VERSION,
        "healthy": all(each.status != "failed" for each in places),
        "findings": [each._asdict() | {"ranks": place} for each, place in places.items()],
    }


def _with_other_ranks(own: Findings) -> dict[Finding, str | None]:
    """Each finding with its ranks, or None if it holds for all."""
    from monet_ds import activity, distributed
    from monet_ds.doctor.network import check_network
    from monet_ds.job.session import in_job

    with in_job(_LIMITS, {}) as meeting, activity.stage("measuring the network", "step"):
        if len(meeting.members) > 1:
            check_network(own, meeting)
        everyone = distributed.from_every_rank(list(own))
    holders = defaultdict(list)
    for rank, findings in enumerate(everyone):
        for finding in findings:
            holders[finding].append(rank)
    names = list(dict.fromkeys(finding.name for finding in holders))
    return {
        finding: meeting.name(holders[finding]) if len(holders[finding]) < len(everyone) else None
        for finding in sorted(holders, key=lambda finding: names.index(finding.name))
    }
