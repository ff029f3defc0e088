"""What is logged, and where it goes. W&B is the real client, offline."""

import json
import signal
from functools import partial

import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from monet_ds.engine.performance import known_peak_tflops
from tests.support import faults
from tests.support.launching import read_metrics
from tests.support.ranks import Job, command, failure
from tests.support.twin_runs import BATCH, ROWS, records
from tests.support.wandb_files import wandb_records

slow = pytest.mark.slow


@slow
def test_one_wandb_run_from_one_rank_across_a_requeue(config, run, offline):
    command(2, "train", config, "tracking.wandb.project=mine", hooks=faults.stop_after(3, run), **offline)
    command(2, "train", config, "tracking.wandb.project=mine", **offline)
    parts = [list(wandb_records(path)) for path in sorted(run.glob("wandb/offline-run-*/*.wandb"))]
    first, second = (next(each.run for each in part if each.HasField("run")) for part in parts)
    manifest = json.loads((run / "checkpoints" / "step-000006" / "checkpoint.json").read_text())
    assert first.run_id == second.run_id == manifest["run_id"]
    assert first.project == "mine"
    assert ["optimizer" in {item.key for item in each.config.update} for each in (first, second)] == [
        True,
        False,
    ]

    history = [
        {item.key or item.nested_key[0]: json.loads(item.value_json) for item in each.history.item}
        for part in parts
        for each in part
        if each.HasField("history")
    ]
    assert [{key: value for key, value in line.items() if key[0] != "_"} for line in history] == records(run)


@slow
def test_wandb_that_cannot_start_is_reported_before_weights_load(config, offline):
    printed = failure(2, 2, "train", config, "tracking.wandb.project=a/b", **offline)
    assert "Weights & Biases did not start" in printed
    assert "parameters:" not in printed


@slow
def test_tensorboard_shows_each_step_once_after_a_crash(config, run):
    hooks = [faults.InStep(4, partial(faults.send, signal.SIGKILL))]
    Job(2, "train", config, "tracking.tensorboard=true", hooks=[faults.flush_tensorboard, *hooks]).wait()
    assert len(EventAccumulator(str(run / "tensorboard")).Reload().Scalars("train/loss")) == 3
    command(2, "train", config, "tracking.tensorboard=true")
    events = EventAccumulator(str(run / "tensorboard")).Reload().Scalars("train/loss")
    assert [event.step for event in events] == [1, 2, 3, 4, 5, 6]
    assert [event.value for event in events] == pytest.approx(read_metrics(run, "train/loss"))


@slow
def test_speed_memory_and_traces(config, run, unbroken):
    command(2, "train", config, "tracking.peak_tflops=0.5", "tracking.profile_steps=[2, 5]")
    first = records(run)[1]
    tokens = sum(4 + row["y"] for row in ROWS["train"][:BATCH])
    assert first["train/tokens_per_second"] * first["train/seconds"] == pytest.approx(tokens)
    assert first["train/mfu"] * first["train/seconds"] == pytest.approx(1e6 * tokens / (2 * 0.5e12))
    assert first["train/peak_memory_gib"] > 0
    assert not read_metrics(unbroken, "train/mfu")

    assert sorted(path.name for path in (run / "traces").iterdir()) == ["step-2.json", "step-5.json"]
    names = [
        event["name"] for event in json.loads((run / "traces" / "step-2.json").read_text())["traceEvents"]
    ]
    assert names.count("aten::cross_entropy_loss") == 3  # one step's micro-batches


@pytest.mark.parametrize(
    ("name", "peak"),
    [
        ("NVIDIA H100 80GB HBM3", 989),
        ("NVIDIA H100 PCIe", 756),
        ("NVIDIA A100-SXM4-80GB", 312),
        ("NVIDIA A100-SXM4-80GB MIG 1g.10gb", None),
        ("NVIDIA RTX A1000", None),
    ],
)
def test_a_peak_is_known_only_for_the_device_that_has_it(name, peak):
    assert known_peak_tflops(name) == peak
