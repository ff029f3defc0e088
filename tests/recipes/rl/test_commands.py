"""The commands around a run of reinforcement learning, on the tiny presets."""

import json
import shutil

import pytest

from monet_ds.presets.catalogue import write_preset
from monet_ds.recipes.saved_settings import read_settings
from tests.commands.pipeline.test_pipeline import own_part, planned, summary
from tests.support import faults
from tests.support.launching import read_metrics
from tests.support.pipelines import write_pipeline
from tests.support.ranks import command, failure
from tests.support.twin_fixtures import offline  # noqa: F401
from tests.support.wandb_files import wandb_records

pytestmark = pytest.mark.slow

SMALL = ["train.global_batch_size=2", "data.eval=null"]


@pytest.fixture(scope="module", params=["tiny-latent-rl", "tiny-llada-rl"])
def preset(request, tmp_path_factory):
    return write_preset(request.param, tmp_path_factory.mktemp("preset"))


def test_a_random_model_has_usable_groups_and_its_replies_reach_wandb(preset, tmp_path, offline):  # noqa: F811
    run = tmp_path / "run"
    train = ["train", preset, *SMALL, f"output_dir={run}", "tracking.wandb.project=mine"]
    command(1, *train, hooks=faults.stop_after(1, run), **offline)
    assert read_metrics(run, "train/usable_groups") == [1]
    assert (run / "checkpoints/step-000001/experience.pt").exists()

    (log,) = run.glob("wandb/offline-run-*/*.wandb")
    keys = {item.key or item.nested_key[0] for each in wandb_records(log) for item in each.history.item}
    names = ("reward", "kl", "clipped", "reply_tokens", "seconds", "rollout_seconds")
    assert keys >= {"replies", *(f"train/{name}" for name in names)}
    (table,) = (json.loads(path.read_text()) for path in run.glob("wandb/offline-run-*/**/*.table.json"))
    logged = json.loads((run / "results/rollout-step-1.json").read_text())["rows"]
    assert [row[table["columns"].index("text")] for row in table["data"]] == [row["text"] for row in logged]


def test_plan_counts_every_reply_of_a_group(preset):
    small, large = (
        json.loads(command(1, "plan", preset, *SMALL, "--json", "--gpus=1", f"rl.group_size={size}"))
        for size in (4, 8)
    )
    # A latent group runs its prompt of 36 tokens once, and each reply's 15 tokens.
    factor = 156 / 96 if "recipe: latent" in preset.read_text() else 2
    assert large["memory"]["activations"] == pytest.approx(factor * small["memory"]["activations"])
    assert large["time"]["flops_a_step"] == pytest.approx(factor * small["time"]["flops_a_step"], rel=0.1)


@pytest.mark.example
def test_a_thread_that_a_reward_leaves_hanging_does_not_keep_the_process(tmp_path):
    config = write_preset("tiny-llada-rl", tmp_path)
    config.write_text(config.read_text().replace("accuracy: 1", "reward_functions:waits_for_a_thread: 1"))
    assert "took more than" in failure(1, 1, "train", config, *SMALL, "rl.reward_seconds=1")


def test_it_is_a_stage_of_a_pipeline_and_takes_over_the_mask(tmp_path, tiny_qwen):
    latent = {"stage": 3, "alignment_weight": 0, "masks": {"bottleneck": "slots"}}
    rl = {"rewards": "monet_ds.presets.rewards:letter_share", "group_size": 2, "filter": False}
    stages = {"sft": {"latent": latent}, "rl": {"start": "sft", "rl": rl, "answers": "eval.jsonl"}}
    config = write_pipeline(tmp_path, tiny_qwen, stages)
    commands = planned(config)
    assert summary(commands) == ["train sft", "train rl", "eval rl"]
    for words in commands:
        command(1, *own_part(words))
    assert read_metrics(tmp_path / "runs/rl", "train/trigger_rate") == [1]
    assert read_settings("latent", tmp_path / "runs/rl/final")["masks"]["bottleneck"] == "slots"
    assert planned(config) == []

    shutil.rmtree(tmp_path / "runs/rl/checkpoints")
    changed = ["latent.masks.bottleneck=none", f"data.eval={tmp_path}/eval.jsonl"]
    assert "bottleneck=slots, which is now none" in failure(2, 1, "eval", tmp_path / "runs/rl", *changed)
