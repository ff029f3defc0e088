import json
import sys

import pytest

from tests.support.launching import run


@pytest.mark.slow
def test_benchmark_covers_every_op_and_sees_their_memory(tmp_path):
    output = tmp_path / "results.json"
    command = [sys.executable, "kernels/benchmarks/run.py", "--small", "--repeats", 1, "--json", output]
    result = run(command, TRITON_INTERPRET=None)
    assert result.returncode == 0, result.stdout
    peaks = {
        (row["case"], row["variant"]): row["peak_mib"] for row in json.loads(output.read_text())["results"]
    }
    assert {case for case, variant in peaks if variant == "fused, PyTorch"} == {
        "loss, frozen head",
        "loss, trained head",
        "pooling, forward",
        "pooling, with backward",
        "alignment, with backward",
    }
    logits_in_fp32 = 64 * 1000 * 4 / 2**20
    assert peaks["loss, frozen head", "eager, all rows"] > 2 * logits_in_fp32
