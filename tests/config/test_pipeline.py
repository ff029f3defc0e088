import pytest

from monet_ds.config.pipeline import load_pipeline, load_run_config
from monet_ds.presets.catalogue import PRESETS, write_preset
from monet_ds.recipes.registry import find_schema
from monet_ds.utils.errors import UserError


@pytest.fixture
def paper(tmp_path):
    return write_preset("monet-qwen3-vl-8b", tmp_path)


@pytest.mark.parametrize("preset", [name for name in PRESETS if name.startswith("monet-qwen")])
def test_the_papers_settings(tmp_path, preset):
    pipeline = load_pipeline(write_preset(preset, tmp_path), [], find_schema)
    first, second, third = configs = list(map(pipeline.config, pipeline.links))
    assert first.model.path.lower() == f"qwen/{preset.removeprefix('monet-')}-instruct"
    assert second.model.path == third.model.path == second.latent.teacher == str(first.output_dir / "final")
    assert third.latent.teacher == str(tmp_path / "runs/stage2/final")
    assert [
        (each.train.max_steps, each.latent.observation_weight, each.latent.alignment_weight)
        for each in configs
    ] == [(3885, 2, 0), (1000, 4, 4), (1000, 4, 2)]
    for each in configs:
        assert (each.train.global_batch_size, each.optimizer.lr, each.latent.size) == (128, 1e-5, 8)
        assert each.latent.average.cross_entropy == each.latent.average.alignment == "row"
    # A teacher reads its rows as it did in its own training.
    assert (second.latent.teacher_stage, second.latent.teacher_budget) == (1, first.latent.image_budget)
    assert (third.latent.teacher_stage, third.latent.teacher_budget) == (2, second.latent.image_budget)


def test_overrides_reach_all_stages_or_one_and_the_links_hold(paper, tmp_path):
    overrides = ["stages.stage3.train.max_steps=7", "train.max_steps=5", "model.path=a/b", "lora={}"]
    overrides += [
        f"output_dir={tmp_path}/other",
        "stages.stage2.cache=false",
        "stages.stage2.latent.masks.hide_slots=true",
    ]
    pipeline = load_pipeline(paper, overrides, find_schema)
    first, second, third = configs = list(map(pipeline.config, pipeline.links))
    assert [each.train.max_steps for each in configs] == [5, 5, 7]
    assert (first.model.path, third.model.path) == ("a/b", f"{tmp_path}/other/warmup/final/merged")
    assert (second.latent.teacher_cache, third.latent.teacher_cache) == (
        None,
        third.output_dir / "teacher-cache",
    )
    assert (third.latent.masks.hide_slots, third.latent.teacher_masks.hide_slots) == (False, True)


def test_a_named_cache_wins_and_shared_pretrained_weights_do_not_undo_a_start(paper):
    overrides = ["stages.stage2.latent.teacher_cache=null", "stages.stage3.latent.teacher_cache=/disk"]
    pipeline = load_pipeline(paper, [*overrides, "pretrained.path=/weights"], find_schema)
    configs = list(map(pipeline.config, pipeline.links))
    assert [str(each.latent.teacher_cache) for each in configs] == ["None", "None", "/disk"]
    assert [bool(each.pretrained) for each in configs] == [True, False, False]


def test_one_stage_is_a_run_config_once_the_models_before_it_exist(paper, tmp_path):
    with pytest.raises(UserError, match="choose one with stage=NAME: warmup, stage2, stage3"):
        load_run_config(paper, [], find_schema)
    with pytest.raises(UserError, match="needs the model of stage warmup"):
        load_run_config(paper, ["stage=stage3"], find_schema)
    rehearsal = load_run_config(paper, ["stage=stage3"], find_schema, stand_ins=True)
    assert rehearsal.model.path == rehearsal.latent.teacher == "Qwen/Qwen3-VL-8B-Instruct"
    (tmp_path / "runs/warmup/final").mkdir(parents=True)
    assert load_run_config(paper, ["stage=stage2"], find_schema).output_dir == tmp_path / "runs/stage2"


@pytest.mark.parametrize(
    ("old", "new", "overrides", "message"),
    [
        (
            "teacher: stage2",
            "teacher: stage3",
            [],
            r"config.yaml:\d+: .*'stage3', which is not an earlier stage",
        ),
        (
            "alignment: latents",
            "alignmnt: latents",
            [],
            r"(?s)stage stage3.*yaml:\d\d: unknown key 'latent.alignmnt'",
        ),
        ("  stage3:", "  ../up:", [], "needs a name of letters"),
        (
            "cache: true",
            "cache: maybe",
            [],
            r"yaml:\d+: stages.stage2.cache: Input should be a valid boolean",
        ),
        ("", "", ["stages.stage4.seed=1"], "Did you mean 'stage3'"),
        ("", "", ["stages.stage3.model.path=a/b"], "both `start` and model.path"),
        ("", "", ["latent.teacher=a/b"], "both `teacher` and latent.teacher"),
        ("", "", ["stages.stage3.output_dir=x"], "no output_dir of its own"),
    ],
)
def test_mistakes_name_their_place(paper, old, new, overrides, message):
    paper.write_text(paper.read_text().replace(old, new))
    with pytest.raises(UserError, match=message):
        load_pipeline(paper, overrides, find_schema).config("stage3")
