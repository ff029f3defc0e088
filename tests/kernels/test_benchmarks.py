import json
import os
import sys
import time
from xml.etree import ElementTree

import pytest

from monet_kernels import adaptive_latent_pool
from tests.support.launching import ROOT, run

pytestmark = pytest.mark.slow

BENCHMARKS = ROOT / "kernels" / "benchmarks"


def test_a_run_covers_every_op_and_writes_its_figures(tmp_path):
    options = ["--small", "--peers", "--sweep", "--repeats", 1, "--out", tmp_path / "new"]
    result = run([sys.executable, BENCHMARKS / "run.py", *options], TORCH_COMPILE_DISABLE="1")
    assert result.returncode == 0, result.stdout
    written = json.loads((tmp_path / "new" / "results.json").read_text())
    rows = {(row["case"], row["variant"]): row for row in reversed(written["results"])}
    assert {
        case for (case, variant), row in rows.items() if variant == "fused, PyTorch" and row["ms"] > 0
    } == {
        "loss, frozen head",
        "loss, trained head",
        "pooling, forward",
        "pooling, with backward",
        "alignment, with backward",
        "alignment, in a decoder",
    }
    logits_in_fp32 = 64 * 1000 * 4 / 2**20
    assert rows["loss, frozen head", "eager, all rows"]["peak_mib"] > 2 * logits_in_fp32
    assert len(rows["loss, frozen head", "Liger, all rows"].keys() & {"ms", "cannot_run"}) == 1
    assert {"met", "missed"} & {verdict["outcome"] for verdict in written["verdicts"]}

    plots = list((tmp_path / "new").glob("*.svg"))
    assert len(plots) == 12
    for text in ("".join(ElementTree.parse(plot).getroot().itertext()) for plot in plots):
        assert written["device"] in text and "fused, PyTorch" in text
    assert f"torch {written['torch']}" in (tmp_path / "new" / "results.md").read_text()


@pytest.fixture
def main(monkeypatch, tmp_path):
    """Runs the command in this process, and returns its exit status and its JSON."""
    monkeypatch.syspath_prepend(BENCHMARKS)
    with monkeypatch.context() as kept:  # importing it changes these
        kept.setattr("os.environ", dict(os.environ))
        import run as command
    output = tmp_path / "results.json"

    def call(*options):
        monkeypatch.setattr(sys, "argv", ["run.py", "--small", "--no-sweep", f"--json={output}", *options])
        monkeypatch.setattr(command, "STARTED", time.monotonic())
        return command.main(), json.loads(output.read_text())

    return call


def test_a_wrong_result_of_ours_fails_the_run_and_is_not_timed(main, monkeypatch):
    monkeypatch.setattr(
        "cases.adaptive_latent_pool", lambda *given, **named: 1.02 * adaptive_latent_pool(*given, **named)
    )
    status, written = main("--only=pooling, forward")
    assert status == 1
    for row in written["results"]:
        assert ("wrong" in row) == ("ms" not in row) == row["variant"].startswith("fused")
    assert {verdict["outcome"] for verdict in written["verdicts"]} == {"not measured"}


def test_what_the_budget_leaves_out_is_listed(main, capsys):
    status, written = main("--seconds=1e-9")
    assert status == 1
    assert [row["skipped"] for row in written["results"]] == ["out of time"] * 6
    assert capsys.readouterr().out.split("## Skipped for time")[1].count("\n- ") == 6


def test_a_gpus_verdicts(monkeypatch):
    monkeypatch.syspath_prepend(BENCHMARKS)
    from cases import COPY, FINDING, PRODUCTS, LossCase, PoolCase
    from targets import verdicts

    def timed(ms, gpu_ms, **more):
        return {"ms": ms, "gpu_ms": gpu_ms, "is_exact": True} | more

    loss = {
        "eager, all rows": timed(18, 17, peak_mib=800),
        "fused, Triton": timed(6, 5, peak_mib=101),
        FINDING: timed(8, 7),
        "Liger, all rows": timed(15, 14.5),
        "Liger, masked rows": timed(5.5, 5.5),
        "CCE, masked rows": timed(1, 1, is_exact=False),
        "torch.compile, masked rows": {"cannot_run": "no compiler"},
        PRODUCTS: timed(5, 4.9),
    }
    pooling = {"fused, Triton": timed(3, 1), COPY: timed(1, 0.9)}
    results = {LossCase(8, 8, 8, 0.5, False, True): loss, PoolCase(8, 8, 8, False, True): pooling}
    assert {each.target: each.outcome for each in verdicts(results, on_gpu=True, itemsize=2)} == {
        "speed over Liger, all rows (call)": "missed",
        "speed over Liger, all rows (queued)": "met",
        "speed over Liger, masked rows (call)": "missed",
        "speed over Liger, masked rows (queued)": "met",
        "speed over torch.compile, masked rows (call)": "not measured",
        "speed over torch.compile, masked rows (queued)": "not measured",
        "time over the products alone (call)": "missed",
        "time over the products alone (queued)": "met",
        "memory over that of eager, all rows": "missed",
        "share of a copy's bandwidth (call)": "missed",
        "share of a copy's bandwidth (queued)": "met",
    }
