"""Running a part of a benchmark on ranks of its own, so that no part inherits another's memory."""

import json
import os
import subprocess
from collections.abc import Sequence
from typing import Any

from monet_ds.cluster.handover import local_command


def run_on_ranks(ranks: int, module: str, arguments: Sequence[object]) -> str:
    """Returns what was printed."""
    command = local_command(ranks, list(map(str, arguments)), os.environ, module=module)
    finished = subprocess.run(
        command.words, env=command.environment, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True
    )
    if finished.returncode:
        raise SystemExit(f"{finished.stdout}\n{module} failed with status {finished.returncode}.")
    return finished.stdout


def figures_from(ranks: int, module: str, arguments: Sequence[object]) -> dict[str, Any]:
    """The line of JSON that the module prints."""
    lines = run_on_ranks(ranks, module, arguments).splitlines()
    return json.loads(next(line for line in reversed(lines) if line.startswith('{"')))
