"""Each stage, target and teacher on two ZeRO-3 ranks with uneven rows, against the naive reference."""

import json

import pytest

from monet_ds.presets.tiny_models import write_qwen3_vl
from tests.recipes.latent.scenarios import load_whole, naive_outcome, write_project, write_trained_teacher
from tests.support.checkpoints import TEXTS
from tests.support.launching import read_metrics, train_scenarios
from tests.support.qwen2_5_vl import write_qwen2_5_vl
from tests.support.ranks import command
from tests.support.reference_training import (
    HPZ,
    SMALL_BUCKETS,
    assert_compiled_once,
    assert_matches,
    load_saved,
    read_notes,
    run_config,
)

pytestmark = pytest.mark.slow

QWEN25 = ["model.path={folder}/qwen25"]
OBSERVATIONS = ["latent.alignment=observations", "latent.average=row"]
STAGE_3 = ["latent.stage=3", "latent.average=row"]
DIALOGUES = ["latent.turns=all", "data={train: {folder}/dialogues.jsonl, overfit: true}", "lora.rank=4"]
EMA = ["latent.teacher_ema=true", "ema.start=0.5", "ema.end=0.5"]
MODELS = {
    "warmup": ["latent.stage=1", "latent.average=row"],
    "plain": ["latent.stage=plain"],
    "stage2": [
        *OBSERVATIONS,
        "latent.teacher={folder}/teacher",
        "latent.teacher_image_budget.row_tokens=9",
        "latent.teacher_cache={folder}/states",
    ],
    "stage3": [*STAGE_3, "latent.teacher={folder}/teacher", "latent.image_budget.row_tokens=12"],
    "latent_ends": [
        *("latent.alignment=latent_ends", "latent.alignment_layers=last", "latent.alignment_gradient=full"),
        *("latent.teacher={folder}/teacher", "latent.teacher_stage=2", "latent.average=token"),
        *("latent.masks.hide_question_images=true", "latent.teacher_masks.hide_slots=true"),
    ],
    "averaged": [
        *(*EMA, *OBSERVATIONS, "latent.train_vision=true", "latent.only_observations=true"),
        *("latent.masks.confine_observations=true", "latent.masks.show_auxiliary_images=true"),
    ],
    "averaged_lora": [*EMA, *STAGE_3, "lora.rank=4"],
    "warmup25": [*QWEN25, "latent.stage=1", "latent.train_vision=true"],
    "stage2_25": [*QWEN25, *OBSERVATIONS, "lora.rank=4", "latent.teacher_image_budget.row_tokens=9"],
    "stage3_25": [*QWEN25, *STAGE_3, "latent.teacher={folder}/teacher25"],
    "experts": ["model.path={folder}/experts", *OBSERVATIONS],
    "experts3": ["model.path={folder}/experts", *STAGE_3, *EMA, "lora.rank=4"],
    "own_teacher": [
        *("model.path={folder}/teacher", "latent.teacher={folder}/teacher", "latent.teacher_stage=2"),
        *("lora.rank=4", "latent.masks.hide_slots=true"),
    ],
    "dialogues": [*DIALOGUES, "latent.image_budget={rule: clear_question, auxiliary_tokens: 9}"],
    "dialogues3": [*DIALOGUES, *STAGE_3, "latent.teacher={folder}/teacher"],
    "bottleneck": [
        *("latent.masks.bottleneck=slots", "latent.blanking.share=0.7", "latent.train_vision=true"),
        # The tower's gradient is small, and at the common rate its update would be lost in rounding.
        *("latent.teacher={folder}/teacher", "optimizer.groups.vision.lr=0.2"),
    ],
    "strict": [
        *(*STAGE_3, "latent.masks.bottleneck=strict", "latent.train_vision=true"),
        *("latent.teacher={folder}/teacher", "latent.teacher_masks.bottleneck=slots"),
    ],
    "lifted": [
        *DIALOGUES,
        "latent.masks.bottleneck=strict",
        "latent.lift_bottleneck_after=0.7",
        "checkpoint.every=2",
    ],
    "pause": [*OBSERVATIONS, "latent.pause_tokens=true", "latent.masks.bottleneck=slots", "lora.rank=4"],
    "pause3": [*STAGE_3, "latent.pause_tokens=true", "latent.alignment_weight=0"],
    "positions": [
        "latent.alignment=observations",
        "latent.cosine=positions",
        "latent.teacher={folder}/teacher",
    ],
}
LAYOUTS = {
    "2x1x2": (2, []),
    "2x2": (2, ["train.micro_batch_size=2"]),
    "2x1x2_checkpointed": (2, ["train.activation_checkpointing=true"]),
    "2x1x2_regathered": (2, ["latent.resident_weights=never"]),
    "2_tokens": (2, ["train.micro_batch_tokens=150", *SMALL_BUCKETS]),
    "2x1x2_in_groups": (2, ["latent.rollout_rows=1"]),
    "2x1x2_regathered_in_groups": (2, ["latent.resident_weights=never", "latent.rollout_rows=1"]),
    "2x1x2_hpz": (2, [f"{HPZ}=2"]),
    "2_compiled": (
        2,
        ["train.compile=true", "train.activation_checkpointing=true", "train.micro_batch_tokens=150"],
    ),
    "2x2_cached": (
        2,
        ["train.micro_batch_size=2", "latent.teacher_cache={folder}/latents", "kernels=triton"],
    ),
}
PAIRS = [
    *((model, "2x1x2") for model in MODELS if model != "stage3"),
    ("positions", "2x2"),
    ("latent_ends", "2x2"),
    ("stage3", "2x1x2_checkpointed"),
    ("stage3", "2x2_cached"),
    ("stage3_25", "2x1x2_regathered"),
    ("experts", "2x1x2_regathered"),
    ("stage2", "2_tokens"),
    ("strict", "2x1x2_regathered"),
    ("latent_ends", "2x1x2_in_groups"),
    ("averaged_lora", "2x1x2_regathered_in_groups"),
    ("averaged", "2x1x2_hpz"),  # the last, since DeepSpeed keeps hpZ's groups for the whole process
]


@pytest.fixture(scope="module")
def project(tmp_path_factory, tiny_qwen, tiny_qwen25):
    folder = tmp_path_factory.mktemp("stages")
    (folder / "qwen25").symlink_to(tiny_qwen25)
    write_qwen3_vl(folder / "experts", TEXTS, width=32, experts=16)
    write_trained_teacher(folder / "teacher")
    write_trained_teacher(folder / "teacher25", write_qwen2_5_vl)
    return write_project(folder, tiny_qwen)


@pytest.fixture(scope="module")
def runs(project):
    train_scenarios(project, MODELS, LAYOUTS, PAIRS)
    return project.parent


@pytest.mark.parametrize(("model", "layout"), PAIRS)
def test_losses_and_updates_match_the_naive_reference(runs, model, layout):
    run = runs / f"{model}-{layout}"
    first_layout = next(other for name, other in PAIRS if name == model)
    expected = naive_outcome(runs / f"{model}-{first_layout}")
    assert_matches(run, load_saved(run / "final", load_whole, run_config(run)), expected)


@pytest.mark.compiled
def test_compiled_layers_and_rounds_match_the_naive_reference(project):
    train_scenarios(project, MODELS, LAYOUTS, [("own_teacher", "2_compiled")])
    run = project.parent / "own_teacher-2_compiled"
    assert_matches(run, load_saved(run / "final", load_whole, run_config(run)), naive_outcome(run))
    assert_compiled_once(run)


def test_a_saved_model_records_the_mask_that_its_weights_need(runs, tmp_path):
    def bottleneck_of(folder):
        return json.loads((folder / "latent_config.json").read_text())["masks"]["bottleneck"]

    saved = [bottleneck_of(runs / f"{name}-2x1x2" / "final") for name in ("bottleneck", "strict", "lifted")]
    assert saved == ["slots", "strict", "none"]
    for step, needs_mask in ((2, True), (3, False)):
        out = tmp_path / str(step)
        said = command(1, "export", runs / "lifted-2x1x2", out, "--checkpoint", step)
        assert bottleneck_of(out) == ("strict" if needs_mask else "none")
        for text in (said, (out / "README.md").read_text()):
            assert ("needs its bottleneck mask" in text) == needs_mask


def test_a_cached_teacher_gives_the_online_ones_loss_and_is_never_loaded(runs):
    online, cached = runs / "stage3-2x1x2_checkpointed", runs / "stage3-2x2_cached"
    assert read_metrics(cached, "train/loss") == pytest.approx(read_metrics(online, "train/loss"), rel=1e-6)
    assert read_notes(cached)["elements"] == read_notes(runs / "plain-2x1x2")["elements"]
    assert read_notes(online)["elements"] > 1.5 * read_notes(cached)["elements"]


def test_under_lora_the_base_as_teacher_costs_nothing_and_an_average_only_its_adapters(runs):
    for name, copies in (("stage2_25", 1), ("averaged_lora", 2)):
        run = runs / f"{name}-2x1x2"
        model = load_saved(run / "final", load_whole, run_config(run))
        trained = sum(each.numel() for each in model.parameters() if each.requires_grad)
        base = sum(each.numel() for each in load_whole(run_config(run).model.path).parameters())
        assert read_notes(run)["elements"] - base == pytest.approx(copies * trained, abs=5 * 32)
