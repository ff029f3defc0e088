import subprocess
import sys
from pathlib import Path

import pytest
import yaml
from hypothesis import given
from hypothesis import strategies as st

from monet_ds.config.loader import dump_config, load_config
from monet_ds.config.pipeline import load_run_config
from monet_ds.presets import catalogue
from monet_ds.recipes.registry import find_schema
from monet_ds.utils.errors import UserError

MINIMAL = "recipe: llada\noutput_dir: run\nmodel:\n  path: model\ndata:\n  train: rows.jsonl\n"


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("config")


def load(folder, text, *overrides):
    (folder / "run.yaml").write_bytes(text.encode())
    return load_config(folder / "run.yaml", overrides, find_schema)


def test_paths_start_at_the_file_and_overrides_at_the_working_directory(folder, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    config = load(
        folder, MINIMAL + "deepspeed: mine.json\n", "data.eval=[a.jsonl, ~/b.jsonl]", "output_dir=007"
    )
    assert config.data.train["train"].path == [str(folder / "rows.jsonl")]
    assert (config.model.path, config.deepspeed) == (str(folder / "model"), str(folder / "mine.json"))
    assert config.data.eval["train"].path == [str(tmp_path / "a.jsonl"), str(Path.home() / "b.jsonl")]
    assert config.output_dir == tmp_path / "007"
    assert load(folder, MINIMAL, "recipe=latent").data.image_root == folder


def test_a_hub_name_stays_unless_it_is_a_folder(folder):
    text = MINIMAL.replace("path: model", "path: org/name")
    assert load(folder, text).model.path == "org/name"
    (folder / "org" / "name").mkdir(parents=True)
    assert load(folder, text).model.path == str(folder / "org" / "name")


@pytest.mark.parametrize(
    "train",
    [
        "[a.jsonl, 'b/*.gz']",
        "{path: org/name, split: test}",
        "{a: a.jsonl, 7: {path: [b, c], weight: 2, modality: image}}",
    ],
)
def test_sources_survive_the_run_folders_copy_of_the_config(folder, train):
    config = load(folder, MINIMAL.replace("rows.jsonl", train))
    assert load(folder, dump_config(config)) == config


def test_bare_paths_are_stored_as_a_list(folder):
    data = yaml.safe_load(dump_config(load(folder, MINIMAL)))["data"]
    assert (data["train"], data["eval"]) == ([str(folder / "rows.jsonl")], [])


def test_a_dataset_name_stays_unless_it_could_be_a_path(folder):
    (folder / "here").mkdir()
    config = load(folder, MINIMAL.replace("rows.jsonl", "[hub/name, hub/rows.JSONL, here/trian]"))
    assert config.data.train["train"].path == ["hub/name", f"{folder}/hub/rows.JSONL", f"{folder}/here/trian"]


def test_yaml_as_people_type_it(folder):
    text = "\ufeff" + (MINIMAL + "optimizer:\n  lr: 3e-4\nlora: ~\n").replace("\n", "\r\n")
    assert load(folder, text).optimizer.lr == 3e-4


def test_overrides_open_and_close_sections(folder):
    config = load(
        folder, MINIMAL, "lora.rank=4", "train.activation_checkpointing=false", "lora.targets=q_proj"
    )
    assert (config.lora.rank, config.lora.targets, config.optimizer.lr) == (4, ["q_proj"], 1e-4)
    assert config.train.activation_checkpointing is False
    config = load(folder, MINIMAL + "lora: {}\n", "lora=null")
    assert (config.lora, config.optimizer.lr) == (None, 1e-5)


@given(
    steps=st.integers(1, 10**9),
    rate=st.floats(0, 10),
    column=st.text(st.characters(codec="utf-8", categories=["L", "N", "P", "Zs"]), min_size=1).map(
        "c{}".format
    ),
)
def test_overrides_survive_saving_and_loading(folder, steps, rate, column):
    config = load(
        folder, MINIMAL, f"train.max_steps={steps}", f"optimizer.lr={rate}", f"data.text_column={column}"
    )
    assert (config.train.max_steps, config.optimizer.lr, config.data.text_column) == (steps, rate, column)
    assert load(folder, dump_config(config)) == config


@pytest.mark.parametrize(
    ("extra", "overrides", "message"),
    [
        (
            "train:\n  max_step: 3\n",
            [],
            r"run.yaml:8: unknown key 'train.max_step'. Did you mean 'train.max_steps'\?",
        ),
        ("", ["train.lr=1"], r"override 'train.lr=1': unknown key 'train.lr'. Did you mean 'optimizer.lr'\?"),
        ("", ["trian.epochs=1"], r"override 'trian.epochs=1': unknown key 'trian'. Did you mean 'train'\?"),
        ("", ["optimizer.groups.lora.lrr=1"], "Did you mean 'optimizer.groups.lora.lr'"),
        ("", ["model.zzz=1"], "The keys here are: path"),
        ("latent:\n  size: 4\n", [], "unknown key 'latent'"),
        ("seed: 1\nseed: 2\n", [], "run.yaml:8: 'seed' is already set at .*run.yaml:7"),
        ("train:\n\tepochs: 1\n", [], "run.yaml:8: .*spaces, not tabs"),
        ("train:\n  epochs: yes\n", [], "run.yaml:8: train.epochs: .*not a true or false"),
        ("lora:\n  # rank: 4\n", [], "run.yaml:7: 'lora' is empty"),
        ("train: 3\n", [], "'train' must be a section"),
        ("version: 2\n", [], "Upgrade monet-ds"),
        ("", ["recipe=lada"], r"unknown recipe 'lada'. Did you mean 'llada'\?"),
        ("", ["train.max_steps=0"], "train.max_steps: .*greater than 0"),
        ("", ["optimizer.lr=nan"], "finite"),
        ("", ["kernels=cuda"], "'auto', 'torch' or 'triton', got 'cuda'"),
        ("", ["train.max_steps"], "key=value"),
        ("", ["recipe.x=1"], "'recipe' is a value, not a section"),
        ("", ["data.train=[a"], "not valid YAML"),
        ("", ["data.train=null"], "data.train: .*at least 1"),
        ("", ["data.train={a: {path: a, wieght: 1}}"], "Did you mean 'data.train.a.weight'"),
        ("", ["data.train={a: {path: a, weight: -1}}"], "data.train.a.weight: .*greater than or equal to 0"),
        ("", ["data.train={a: {weight: 1}}"], "'data.train.a.path' is missing"),
        ("", ["data.train=[3]"], "data.train: expected a path"),
        ("", ["data.file_list=a.tsv"], "both name the rows"),
        ("", ["data.weight_list=a.tsv"], "needs data.file_list"),
        ("", ["data.holdout=0.1", "data.eval=a"], "both name held-out rows"),
        ("", ["data.holdout=1.5"], "a share below 1, or a whole number"),
        ("", ["data.eval={a: {path: a, weight: 1}}"], "takes no weights"),
        ("", ["data.buckets.length_range=[0, 9]"], "needs by_length"),
        ("", ["data.buckets={by_length: 2, length_range: [9, 1]}"], "shortest, longest"),
        ("", ["llada.pad_to_length=5000"], "above data.max_length"),
    ],
)
def test_mistakes_name_their_place_and_remedy(folder, extra, overrides, message):
    with pytest.raises(UserError, match=message):
        load(folder, MINIMAL + extra, *overrides)


@pytest.mark.parametrize(
    ("text", "message"), [("", "key: value"), ("recipe: llada", "'output_dir' is missing")]
)
def test_incomplete_files(folder, text, message):
    with pytest.raises(UserError, match=message):
        load(folder, text)


@pytest.mark.parametrize("name", catalogue.PRESETS)
def test_presets_are_valid(folder, name):
    (path := folder / "preset.yaml").write_text(catalogue.settings_of(name))
    stages = yaml.safe_load(path.read_text()).get("stages", ())
    for overrides in [[f"stage={stage}"] for stage in stages] or [[]]:
        assert load_run_config(path, overrides, find_schema, stand_ins=True).deepspeed == "zero3"


def test_help_and_config_errors_need_no_torch(tmp_path):
    program = "import sys; sys.modules['torch'] = None; from monet_ds.cli.main import main; main()"
    (path := tmp_path / "run.yaml").write_text(MINIMAL + "trian: {}\n")
    for arguments, code in ((["--help"], 0), (["train", path], 2)):
        assert subprocess.run([sys.executable, "-c", program, *arguments], check=False).returncode == code


@pytest.mark.parametrize(
    ("written", "overrides", "expected"),
    [
        ("{}", [], (1, None)),
        ("{micro_batch_size: 4}", [], (4, None)),
        ("{micro_batch_tokens: 900}", [], (None, 900)),
        ("{micro_batch_size: 4, micro_batch_tokens: 900}", [], (4, 900)),
        ("{micro_batch_size: 4}", ["tokens=900"], (None, 900)),
        ("{micro_batch_tokens: 900}", ["size=2"], (2, None)),
        ("{micro_batch_size: 4}", ["tokens=900", "size=2"], (2, 900)),
        ("{micro_batch_size: 4, micro_batch_tokens: 900}", ["tokens=null"], (4, None)),
    ],
)
def test_an_override_of_a_micro_batchs_limit_replaces_the_files(tmp_path, written, overrides, expected):
    path = tmp_path / "config.yaml"
    path.write_text(f"{MINIMAL}train: {written}\n")
    config = load_config(path, [f"train.micro_batch_{each}" for each in overrides], find_schema)
    path.write_text(dump_config(config))
    for each in (config, load_config(path, [], find_schema)):
        assert (each.train.micro_batch_size, each.train.micro_batch_tokens) == expected


def nested_aliases(template):
    lines = (template.format(n=n, items=", ".join([f"*a{n - 1}"] * 9)) for n in range(1, 12))
    return "a0: &a0 {x: y}\n" + "\n".join(lines)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (nested_aliases("a{n}: &a{n} [{items}]"), "aliases repeat more than the limit"),
        (nested_aliases("a{n}: &a{n} {{<<: [{items}]}}"), "aliases repeat more than the limit"),
        ("seed: &a [*a]", "aliases repeat more than the limit"),
        ("seed: " + "[" * 900, "nested too deeply"),
        (f"seed: [&a {'x' * 999}{', *a' * 200}]", "seed: Input should be a valid integer"),
        ("".join(f"key{n}: 1\n" for n in range(99)), "There are 79 more mistakes"),
        ("#" * 2**22, "limit of 4 MiB"),
    ],
    ids=range(7),
)
def test_a_config_that_would_blow_up_gets_a_short_refusal(folder, text, message):
    with pytest.raises(UserError, match=message) as refusal:
        load(folder, MINIMAL + text)
    assert len(str(refusal.value)) < 9000


def test_an_override_has_the_same_limit_and_ordinary_aliases_work(folder):
    with pytest.raises(UserError, match="aliases are too large"):
        load(folder, MINIMAL, "deepspeed_overrides=" + nested_aliases("a{n}: &a{n} [{items}]"))
    assert load(folder, MINIMAL + "seed: &n 7\ntrain: {max_steps: *n}").train.max_steps == 7
