"""Starting from safetensors files, or from another run's weights."""

import json
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file

from tests.support import faults
from tests.support.launching import read_metrics
from tests.support.ranks import command, failure
from tests.support.twin_runs import (
    ROWS,
    PlainRun,
    assert_same_run,
    assert_same_weights,
    final_weights,
    score_sets,
)

pytestmark = pytest.mark.slow


def loss_of(weights):
    return pytest.approx(score_sets(weights, near=ROWS["near"], far=ROWS["far"])["loss"], rel=1e-5)


def write_files(folder, *contents):
    folder.mkdir()
    for number, content in enumerate(contents):
        save_file(content, folder / f"model-{number}.safetensors")
    return folder


@pytest.mark.parametrize("deepspeed", ["zero3", "zero2"])
def test_some_tensors_load_into_the_shards_and_the_run_outlives_their_files(
    config, run, plain, tmp_path, deepspeed
):
    given = {
        name: -2 * plain.weights[0][name] for name in ("stem.weight", "context_model.0.weight", "head.bias")
    }
    source = write_files(tmp_path / "source", given, {"decoder.weight": torch.ones(2)})
    overrides = [f"pretrained.path={source}", f"deepspeed={deepspeed}"]
    printed = command(2, "train", config, *overrides, f"output_dir={tmp_path / 'unbroken'}")
    assert "loaded 4 of the model's 14 tensors\n  10 missing: stem.bias, " in printed
    assert "1 unexpected: decoder.weight" in printed
    report = json.loads((tmp_path / "unbroken" / "pretrained.json").read_text())
    assert set(report["loaded"]) == {*given, "target_model.0.weight"}

    command(2, "train", config, *overrides, hooks=faults.stop_after(3, run))
    start = plain.weights[0] | given | {"target_model.0.weight": given["context_model.0.weight"]}
    assert read_metrics(run, "eval/loss")[0] == loss_of(start)
    PlainRun(start=start).assert_followed_by(tmp_path / "unbroken")
    shutil.rmtree(source)
    command(2, "train", config, *overrides)
    assert_same_run(run, tmp_path / "unbroken")
    command(1, "export", run, tmp_path / "out", "--checkpoint", "last")
    assert_same_weights(load_file(tmp_path / "out" / "model.safetensors"), final_weights(run))
    assert torch.equal(final_weights(run)["stem.weight"], given["stem.weight"])

    (kept,) = (run / "checkpoints" / "pretrained").iterdir()
    kept.write_bytes(kept.read_bytes()[:-4] + bytes(4))
    assert "pretrained/model.safetensors does not match its checksum" in failure(2, 1, "eval", run)


@pytest.mark.parametrize(
    ("states", "step", "overrides"),
    [("weights", 6, []), ("averages", 4, ["pretrained.checkpoint=4", "pretrained.ema=true"])],
)
def test_a_weights_only_restart(unbroken, config, run, plain, states, step, overrides):
    command(
        3, "train", config, f"pretrained.path={unbroken}", *overrides, "ema={start: 1}", "train.max_steps=1"
    )
    start = getattr(plain, states)[step]
    assert read_metrics(run, "step") == [0, 1, 1]
    assert read_metrics(run, "eval/loss")[0] == loss_of(start)
    # With a momentum of 1 the target stays what the average started as: the stored target, not the context.
    assert_same_weights(
        *(
            {name: each for name, each in own.items() if "target" in name}
            for own in (final_weights(run), start)
        ),
        1e-5,
    )
    assert json.loads((run / "run.json").read_text()) != json.loads((unbroken / "run.json").read_text())


@pytest.mark.parametrize(
    ("contents", "message"),
    [
        ([{"other": torch.ones(1)}], "No tensor in"),
        ([{"head.bias": torch.ones(4)}], "head.bias has shape [4], but the model's has [3]"),
        ([{"head.bias": torch.ones(3)}] * 2, "both hold head.bias"),
        ([], "holds no run, no model*.safetensors"),
    ],
)
def test_weights_that_cannot_be_meant_are_refused(config, tmp_path, contents, message):
    source = write_files(tmp_path / "source", *contents)
    assert failure(2, 2, "train", config, f"pretrained.path={source}").count(message) == 1
