"""Every method on two ZeRO-3 ranks, with uneven groups and accumulation, against plain PyTorch."""

import functools
import json
import shutil
import signal

import pytest
from safetensors.torch import load_file, save_file
from transformers import PreTrainedTokenizerFast

from monet_ds.commands.report.page import write_report
from tests.recipes.latent.scenarios import make_row, write_trained_teacher
from tests.recipes.rl import plain
from tests.support import faults
from tests.support.checkpoints import write_config
from tests.support.launching import read_metrics, train_scenarios
from tests.support.numerics import assert_near
from tests.support.ranks import Job, command, failure
from tests.support.reference_training import COMMON_SETTINGS, TOLERANCE, in_training_order, weights_of
from tests.support.streams import write_jsonl
from tests.support.twin_runs import assert_same_run

pytestmark = pytest.mark.slow

# In the order of training. The first batch loses a group, the second all four, and the third is short.
IS_FLAT = [False, True, False, False, *[True] * 4, False, False]
LATENT = [
    "recipe=latent",
    "model.path={folder}/qwen",
    "data.train={folder}/pictures.jsonl",
    "latent.size=2",
    "generate.max_tokens=4",
    "rl.temperature=0.8",
]
LLADA = ["recipe=llada", "model.path={folder}/llada", "data.train={folder}/texts.jsonl", "generate.length=6"]
LORA, GRPO = "lora.rank=4", "rl.method=grpo"
MODELS = {
    "through": [*LATENT, "latent.train_vision=true"],
    "through_strict": [
        *(*LATENT, LORA, "latent.masks.bottleneck=strict"),
        *("rl.batches=3", "rl.passes=1", "generate.force_latents=true"),
    ],
    "sampled": [
        *(*LATENT, LORA, "latent.masks.bottleneck=strict"),
        *("rl.latents=sampled", "rl.latent_noise=1", "rl.latent_weight=0.5"),
    ],
    "vlpo": [*LATENT, "rl.latents=vlpo", "rl.vlpo_sigma=1", "generate.force_latents=true", "rl.kl_weight=0"],
    "vlpo_as_published": [*LATENT, LORA, "rl.latents=vlpo", "rl.vlpo_sigma=5", "rl.vlpo_off_by_one=true"],
    "espo": [*LLADA, LORA, "lora.targets=[all-linear, lm_head]", "generate.steps=3", "rl.clip=[0.02, 0.02]"],
    "grpo": [
        *LLADA,
        GRPO,
        "rl.batches=3",
        "generate={length: 6, block_length: 3, threshold: 0.1, cache: dual}",
    ],
    "espo_blocks": [*LLADA, "model.path={folder}/sdar", "rl.draws=1"],
    "grpo_blocks": [*LLADA, GRPO, LORA, "model.path={folder}/sdar", "generate.threshold=0.5"],
    "espo_shifted": [*LLADA, LORA, "model.path={folder}/dream", "rl.draws=1", "rl.kl_weight=0"],
}
LAYOUTS = {
    "2x1x2": (2, ["checkpoint.every=1", "checkpoint.keep=null"]),
    "2_tokens_zero2": (2, ["train.micro_batch_tokens=4000", "deepspeed=zero2", "generate.batch_size=99"]),
    "2x2_triton": (2, ["train.micro_batch_size=2", "kernels=triton", "train.activation_checkpointing=true"]),
}
RUNS = [*((model, "2x1x2") for model in MODELS), ("through", "2_tokens_zero2"), ("espo", "2x2_triton")]


def favour(folder, embedding, head, logits):
    """Gives the hidden states a constant feature, which raises the logits of some tokens."""
    tensors, tokenizer = (
        load_file(folder / "model.safetensors"),
        PreTrainedTokenizerFast.from_pretrained(folder),
    )
    table, weight = (
        next(each for name, each in tensors.items() if name.endswith(end)) for end in (embedding, head)
    )
    table[:, 0], weight[:, 0] = 12 * table.std(), 0
    for token, value in logits.items():
        weight[tokenizer.convert_tokens_to_ids(token), 0] = value
    save_file(tensors, folder / "model.safetensors", metadata={"format": "pt"})


@pytest.fixture(scope="module")
def project(tmp_path_factory, tiny_llada, tiny_families):
    folder = tmp_path_factory.mktemp("rl")
    write_trained_teacher(folder / "qwen")
    favour(
        folder / "qwen",
        "embed_tokens.weight",
        "lm_head.weight",
        {"<abs_vis_token>": 0.85, "<|im_end|>": 0.75},
    )
    favour(
        shutil.copytree(tiny_llada, folder / "llada"),
        "wte.weight",
        "transformer.ff_out.weight",
        {"<|endoftext|>": 1.2},
    )
    for family in ("sdar", "dream"):
        (folder / family).symlink_to(tiny_families / family)
    pictures = [make_row(folder, number, (1, 2, 0)[number % 3], 0) for number in range(len(IS_FLAT))]
    texts = [{"prompt": "Which is it?" + " one" * number} for number in range(len(IS_FLAT))]
    for name, rows in (("pictures", pictures), ("texts", texts)):
        marked = [row | {"flat": IS_FLAT[n], "fails": n == 9, "answer": n} for n, row in enumerate(rows)]
        write_jsonl(folder / f"{name}.jsonl", in_training_order(marked, seed=42))
    settings = {
        "rl": {
            "rewards": "tests.outside.reward_functions:by_tokens",
            "group_size": 3,
            "passes": 2,
            "kl_weight": 0.5,
        },
        "optimizer": {"lr": 0.01, "eps": 1e-3, "weight_decay": 0},
        "schedule": {"decay": "constant"},
    }
    return write_config(folder / "config.yaml", COMMON_SETTINGS | settings | {"recipe": "latent"})


@pytest.fixture(scope="module")
def runs(project):
    train_scenarios(project, MODELS, LAYOUTS, RUNS)
    return project.parent


@pytest.mark.parametrize(("model", "layout"), RUNS)
def test_rewards_losses_and_updates_match_plain_pytorch(runs, model, layout):
    run, (family, expected, _) = runs / f"{model}-{layout}", plain.outcome(runs / f"{model}-2x1x2")
    for key, values in expected.metrics.items():
        # A first pass's loss is a sum of advantages, which cancel.
        assert read_metrics(run, key) == pytest.approx(values, rel=TOLERANCE, abs=2e-6), key
    assert read_metrics(run, "step") == [*range(1, 1 + len(values))]
    assert read_metrics(run, "train/skipped_batches")[-1] == 1
    final = weights_of(family.load(run / "final"))
    for name, start in expected.initial.items():
        assert_near(final[name] - start, expected.final[name] - start, 5 * TOLERANCE, name)


def test_the_replies_are_as_uneven_as_is_meant_and_the_clips_act(runs):
    family, _, replies = plain.outcome(runs / "through-2x1x2")
    assert {min(2, reply.tokens.count(family.opens)) for reply in replies} == {0, 1, 2}
    assert len({len(reply.chosen) for reply in replies}) > 1
    assert len({len(reply.ids) for reply in plain.outcome(runs / "grpo-2x1x2")[2]}) > 2
    for model in ("through", "sampled", "vlpo", "espo"):
        assert 0 < max(plain.outcome(runs / f"{model}-2x1x2")[1].metrics["train/clipped"]) < 1


def test_the_trigger_rate_the_swap_gap_and_the_replies_are_the_same_on_any_layout(runs):
    first, second = (runs / f"through-{layout}" for layout in ("2x1x2", "2_tokens_zero2"))
    family, _, replies = plain.outcome(first)
    share = sum(family.opens in reply.tokens for reply in replies[:12]) / 12
    assert read_metrics(first, "train/trigger_rate")[0] == pytest.approx(share)
    gaps = read_metrics(first, "train/swap_gap")
    assert gaps[0] and gaps == pytest.approx(read_metrics(second, "train/swap_gap"), abs=1e-5)
    logged = [
        json.loads((run / "results/rollout-step-1.json").read_text())["rows"] for run in (first, second)
    ]
    assert logged[0] == logged[1] and len(logged[0]) == 6
    page = write_report([first], None).read_text()
    assert all(
        each in page for each in ("<h2>Rewards", "train/swap_gap", "train/rollout_seconds", ">Reward<")
    )


def overrides(runs, model, out):
    return [
        *(each.replace("{folder}", str(runs)) for each in MODELS[model]),
        "checkpoint.every=1",
        f"output_dir={out}",
    ]


@pytest.mark.parametrize("model", ["sampled", "grpo"])
def test_a_run_killed_between_two_passes_resumes_exactly(runs, tmp_path, model):
    train = ["train", runs / "config.yaml", *overrides(runs, model, tmp_path / "run")]
    kill = functools.partial(faults.send, signal.SIGKILL)
    assert Job(2, *train, hooks=[faults.InStep(2, kill, rank) for rank in range(2)]).wait().codes == [-9] * 2
    shutil.copytree(tmp_path / "run", tmp_path / "moved")
    assert "Continuing from step 1" in command(2, *train)
    assert_same_run(tmp_path / "run", runs / f"{model}-2x1x2")
    if model == "sampled":  # The stored latents and scores are those of fp32.
        changed = [f"output_dir={tmp_path}/moved", "train.precision=bf16", "checkpoint.allow_changes=true"]
        assert "dropped for a new rollout" in command(1, *train, *changed, "train.max_steps=2")
    else:
        command(1, *train, f"output_dir={tmp_path}/moved", "train.micro_batch_size=4")
        losses = read_metrics(tmp_path / "run", "train/loss")
        assert read_metrics(tmp_path / "moved", "train/loss") == pytest.approx(losses, abs=1e-5)


def test_a_failing_reward_ends_all_ranks_with_the_run_saved(runs, tmp_path):
    train = ["train", runs / "config.yaml", *overrides(runs, "espo", tmp_path), "checkpoint.every=null"]
    train.append("rl.rewards={reward_functions:by_tokens: 1, reward_functions:fails_on_a_mark: 1}")
    output = failure(1, 2, *train)
    line = 1 + [json.loads(row)["fails"] for row in (runs / "texts.jsonl").read_text().splitlines()].index(
        True
    )
    assert f"texts.jsonl:{line}: the reward reward_functions:fails_on_a_mark raised KeyError" in output
    assert "The run is saved" in output
    assert "Continuing from step 2" in command(2, *train, MENDED="1")
    assert read_metrics(tmp_path, "step") == [1, 2, 3, 4]


def test_a_run_without_usable_groups_says_why_and_ends(runs, tmp_path):
    train = ["train", runs / "config.yaml", *overrides(runs, "espo", tmp_path), "train.max_steps=5"]
    output = failure(1, 1, *train, "rl.rewards=format", "rl.max_skipped_batches=3")
    assert "4 batches in a row had no usable group" in output and "reward/format 0" in output
    output = failure(1, 1, *train, "rl.rewards=format", "train.max_steps=null", "train.epochs=1")
    assert "All of the run's batches had no usable group" in output and not (tmp_path / "final").exists()


def test_batches_that_are_skipped_at_the_end_are_counted_and_stay_skipped(runs, tmp_path):
    train = ["train", runs / "config.yaml", *overrides(runs, "espo", tmp_path), "data.max_samples=8"]
    assert "In all, 1 batches were skipped" in command(1, *train)
    assert "Continuing" not in command(1, *train)
    assert read_metrics(tmp_path, "step") == [1, 2] and not (tmp_path / "final-earlier").exists()


def test_a_reward_that_fails_in_an_evaluation_loses_no_step(runs, tmp_path):
    train = ["train", runs / "config.yaml", *overrides(runs, "espo", tmp_path), "checkpoint.every=null"]
    train.append("rl.rewards={reward_functions:by_tokens: 1, reward_functions:fails_after_training: 1}")
    output = failure(1, 1, *train, f"data.eval={runs}/texts.jsonl", "train.max_steps=2")
    assert "raised ConnectionError" in output and f"saved in {tmp_path}/checkpoints/step-000002" in output


def test_a_stop_does_not_wait_for_the_rollouts_end(runs, tmp_path):
    train = ["train", runs / "config.yaml", *overrides(runs, "espo", tmp_path), "generate.batch_size=3"]
    stop = functools.partial(faults.stop_in_rollout, tmp_path)
    assert "Stopping after step 0, for STOP" in command(2, *train, hooks=[stop])
    command(2, *train)
    assert_same_run(tmp_path, runs / "espo-2x1x2")
