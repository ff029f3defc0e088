from contextlib import suppress

import psutil
import pytest

from monet_ds.benchmarks.gpu_check import Part, run_parts
from tests.support.ranks import wait_for

PASSES, FAILS = ["-c", "print('fine')"], ["-c", "raise SystemExit(3)"]


@pytest.mark.parametrize(
    ("last", "ending", "is_well"),
    [
        (Part("last", PASSES), "passed", True),
        (Part("last", FAILS), "failed", False),
        (Part("last", FAILS, needs_seconds=1), "failed", False),
        (Part("last", FAILS, needs_seconds=600), "not run, for lack of time", True),
    ],
)
def test_only_a_comparison_may_be_left_out(tmp_path, last, ending, is_well):
    assert run_parts([Part("first", PASSES), last], tmp_path, seconds=300) == is_well
    assert (tmp_path / "first.log").read_text() == "fine\n"
    assert f"last: {ending} (" in (tmp_path / "summary.txt").read_text()


@pytest.mark.slow
def test_a_part_that_outlasts_the_budget_is_ended_with_its_ranks(tmp_path):
    hang = "import subprocess as s; p = s.Popen(['sleep', '600']); print(p.pid, flush=True); p.wait()"
    assert not run_parts([Part("hangs", ["-c", hang])], tmp_path, seconds=2)
    rank = int((tmp_path / "hangs.log").read_text())
    with suppress(psutil.NoSuchProcess):  # a killed process takes a moment to end
        wait_for(lambda: psutil.Process(rank).status() == psutil.STATUS_ZOMBIE, timeout=10)
