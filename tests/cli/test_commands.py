"""The commands as a user types them."""

import json
import shutil
import subprocess

import pytest

from monet_ds.presets.catalogue import write_preset
from tests.support.launching import BIN, read_metrics, run
from tests.support.ranks import command, failure

pytestmark = [pytest.mark.slow, pytest.mark.example]

PRESETS = ["tiny-latent", "tiny-llada"]


def monet_ds(*arguments):
    return run([BIN / "monet-ds", *arguments], TRITON_INTERPRET=None, DS_ACCELERATOR=None)


@pytest.fixture(scope="module")
def projects(tmp_path_factory):
    """Holds a folder for each preset, whose `run` has trained three steps on two ranks."""
    out = tmp_path_factory.mktemp("projects")
    for preset in PRESETS:
        command(2, "train", write_preset(preset, out / preset), "train.max_steps=3")
    return out


@pytest.mark.example
def test_the_demo_learns_and_says_where_the_results_are(tmp_path):
    result = monet_ds("demo", "--out", tmp_path)
    printed = result.stdout
    assert result.returncode == 0, printed
    # The toy reads its answers from the question's image, and nothing else deserves a warning.
    assert printed.lower().count("warning") == printed.count("Warning: The latents are bypassed") > 0, printed
    assert printed.endswith(f"{tmp_path}/report.html\n")
    page = (tmp_path / "report.html").read_text()
    assert all(each in page for each in ("train/latent_rank", "train/alignment", "eval/noise", "What is"))
    for preset in PRESETS:
        run_folder = tmp_path / preset / "run"
        before, *_, after = read_metrics(run_folder, "eval/loss")
        assert after < 0.5 * before
        assert f"{preset}: held-out loss {before:.4f} -> {after:.4f}\n  results in {run_folder}" in printed
        assert list((run_folder / "final").glob("*.safetensors")) and f"{preset}/run <span" in page


@pytest.mark.parametrize("preset", PRESETS)
@pytest.mark.example
def test_one_process_through_triton_gives_the_losses_of_two_ranks(projects, preset, tmp_path):
    folder = projects / preset
    arguments = ["train", folder / "config.yaml", "kernels=triton", "train.max_steps=3", "data.eval=null"]
    if preset == "tiny-llada":  # Only a new process shows that the command turns on Triton's interpreter.
        result = monet_ds(*arguments, f"output_dir={tmp_path}")
        assert result.returncode == 0, result.stdout
    else:
        command(1, *arguments, f"output_dir={tmp_path}")
    expected = read_metrics(folder / "run", "train/loss")
    assert read_metrics(tmp_path, "train/loss") == pytest.approx(expected, rel=1e-4)


@pytest.mark.parametrize("damage", ["missing", "truncated"])
def test_a_bad_image_on_one_rank_stops_both_with_one_message(projects, tmp_path, damage):
    """A missing file is found before weights load. A truncated one shows only when it is decoded."""
    folder = shutil.copytree(
        projects / "tiny-latent", tmp_path / "copy", ignore=shutil.ignore_patterns("run")
    )
    image = folder / "data" / "colours" / "images" / "101_1.png"
    if damage == "missing":
        image.unlink()
    else:
        image.write_bytes(image.read_bytes()[:60])
    printed = failure(2, 2, "train", folder / "config.yaml", "data.max_failed_rows=0")
    assert printed.count("eval.jsonl:6: image ") == 1
    assert (folder / "run").exists() == (damage == "truncated")


def test_data_check_prints_only_json_and_then_its_error(projects, tmp_path):
    folder, rows = projects / "tiny-latent", tmp_path / "rows.jsonl"
    rows.write_text((folder / "data" / "train.jsonl").read_text() + "{\n")
    argv = [BIN / "monet-ds", "data", "check", folder / "config.yaml", "--json", f"data.train={rows}"]
    result = subprocess.run(argv, capture_output=True, text=True, check=False)
    report = json.loads(result.stdout)
    assert (result.returncode, report["kept"], report["dropped"]) == (2, 96, 1)
    assert result.stderr.startswith(f"error: {rows}:97: invalid JSON")


@pytest.mark.parametrize(
    ("steps", "message"), [(5, "look at its rows"), (1, "Step 1: The held-out loss is not finite")]
)
def test_a_diverging_run_stops_and_saves_nothing(projects, tmp_path, steps, message):
    config = projects / "tiny-llada" / "config.yaml"
    overrides = ["optimizer.lr=1e30", f"train.max_steps={steps}", f"output_dir={tmp_path}"]
    assert message in failure(1, 1, "train", config, *overrides)
    assert not (tmp_path / "final").exists()
    assert not (tmp_path / "checkpoints").exists()
    assert "NaN" not in (tmp_path / "metrics.jsonl").read_text()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["train", "{out}/tiny-llada/config.yaml", "train.max_step=1"], "Did you mean 'train.max_steps'?"),
        (["train", "{out}/absent.yaml"], "Cannot read"),
        (["init", "tiny-lada", "{out}/new"], "Did you mean 'tiny-llada'?"),
        (["init", "tiny-llada", "{out}/tiny-llada"], "already exists"),
    ],
)
def test_mistakes_exit_with_one_line_and_code_2(projects, arguments, message):
    result = monet_ds(*(argument.format(out=projects) for argument in arguments))
    assert result.returncode == 2
    assert message in result.stdout
    assert len(result.stdout.splitlines()) == 1


def test_eval_prints_only_json(projects):
    run_folder = projects / "tiny-latent" / "run"
    result = subprocess.run([BIN / "monet-ds", "eval", run_folder, "--json"], capture_output=True, check=True)
    assert json.loads(result.stdout)["eval/loss"] == pytest.approx(
        min(read_metrics(run_folder, "eval/loss")), rel=1e-5
    )
