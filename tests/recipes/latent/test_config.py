import json
import shutil

import pytest

from monet_ds.config.changes import changed_settings
from monet_ds.config.loader import dump_config, load_config
from monet_ds.recipes.registry import build_recipe, find_schema
from monet_ds.utils.errors import UserError
from tests.support.checkpoints import make_config


@pytest.mark.parametrize(
    ("stage", "expected"),
    [
        (1, (2, 0, 2000, 1280)),
        (2, (4, 4, 1500, 1280)),
        (3, (4, 2, 2000, 2000)),
        ("plain", (1, 0, 2000, 1280)),
    ],
)
def test_each_stage_has_monets_defaults_and_is_stored_as_it_is(tmp_path, stage, expected):
    keys = [f"latent.stage={stage}", "latent.teacher=a/b", "latent.image_budget.rule=global"]
    config = make_config(tmp_path, "latent", "a/b", *keys)
    latent, budget = config.latent, config.latent.image_budget
    assert (
        latent.observation_weight,
        latent.alignment_weight,
        budget.row_tokens,
        budget.image_tokens,
    ) == expected
    if stage == 3:  # its teacher sees the images that it was trained on
        assert (latent.teacher_stage, latent.teacher_budget.row_tokens) == (2, 1500)
    (tmp_path / "stored.yaml").write_text(dump_config(config))
    assert load_config(tmp_path / "stored.yaml", [], find_schema).latent == latent


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (["stage=4"], "1, 2, 3 or 'plain'"),
        (["alignment=latent_ends"], "layout of a stage 1 teacher has no latent blocks"),
        (["stage=3", "teacher=a/b", "teacher_stage=1"], "layout of a stage 1 teacher has no latent blocks"),
        (["stage=3"], "latent.teacher must name the stage 2 model"),
        (["stage=1", "alignment_weight=1"], "must be 0 in stage 1"),
        (["stage=1", "masks.hide_slots=true"], "for stages 2 and 3"),
        (["teacher_masks.hide_slots=true"], "need latent.teacher_stage=2"),
        (["teacher_ema=true", "teacher_cache=c"], "follows the student"),
        (["stage=plain", "only_observations=true"], "nothing to learn"),
        (["stage=plain", "masks.bottleneck=slots"], "for stages 2 and 3"),
        (["masks={bottleneck: slots, hide_question_images: true}"], "could not see them"),
        (["masks={bottleneck: strict, hide_slots: true}"], "could not see them"),
        (["lift_bottleneck_after=0.5"], "needs latent.masks.bottleneck"),
        (["masks.bottleneck=strict", "size=1"], "latent.size of 2 or more"),
        (["masks.bottleneck=strict", "pause_tokens=true"], "no pause tokens"),
        (["stage=3", "teacher=a/b", "blanking.share=0.5"], "for stages 1 and 2"),
        (["stage=1", "pause_tokens=true"], "pause_tokens are for stages 2 and 3"),
        (["pause_tokens=true", "alignment_gradient=latents"], "alignment_gradient=full"),
        (["stage=3", "pause_tokens=true", "teacher_ema=true"], "no latents to roll out"),
        (["average=rows"], "'token' or 'row'"),
    ],
)
def test_contradictions_are_config_errors(tmp_path, overrides, message):
    with pytest.raises(UserError, match=message):
        make_config(tmp_path, "latent", "a/b", *(f"latent.{each}" for each in overrides))


def test_a_run_from_before_the_stages_resumes_and_may_gain_a_cache(tmp_path):
    config = make_config(tmp_path, "latent", "a/b", "latent.teacher_cache=c", "generate.top_k=5")
    now = config.model_dump(mode="json")
    latent = {"size": 8, "teacher": None, "alignment_weight": 4.0, "observation_weight": 4.0}
    latent |= {"image_budget": {"row_tokens": 1500, "image_tokens": 1280}, "train_vision": False}
    then = {key: value for key, value in now.items() if key != "generate"} | {"latent": latent}
    assert changed_settings(then, now, config) == {}


@pytest.fixture
def stage_3_with(tmp_path, tiny_qwen):
    def configure(trained, *overrides):
        (tmp_path / "teacher" / "latent_config.json").write_text(json.dumps({"version": 1, **trained}))
        return make_config(
            tmp_path, "latent", tiny_qwen, "latent.stage=3", f"latent.teacher={tmp_path}/teacher", *overrides
        )

    shutil.copytree(tiny_qwen, tmp_path / "teacher")
    return configure


@pytest.mark.parametrize(
    ("trained", "message"),
    [
        ({"size": 5}, "size is 8, but latent.teacher was trained with 5"),
        ({"stage": 1}, "has no latent blocks"),
        ({"stage": 2, "pause_tokens": True}, "trained with pause tokens"),
    ],
)
def test_a_teacher_that_cannot_give_these_latents_is_refused(stage_3_with, trained, message):
    with pytest.raises(UserError, match=message):
        build_recipe(stage_3_with(trained))


def test_a_teacher_reads_as_it_was_trained_unless_told_otherwise(stage_3_with):
    trained = {"stage": 2, "image_budget": {"row_tokens": 9}, "masks": {"hide_slots": True}}
    told = ["latent.teacher_masks={}", "latent.teacher_image_budget.row_tokens=7"]
    for overrides, expected in (([], (9, True)), (told, (7, False))):
        latent = stage_3_with(trained, *overrides).latent
        assert (latent.teacher_budget.row_tokens, latent.teacher_masks.hide_slots) == expected
