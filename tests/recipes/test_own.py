"""Users' own recipes: the manual's example, and what a mistaken one is told."""

import re

import pytest

from tests.support.launching import ROOT, read_metrics
from tests.support.ranks import command, failure
from tests.support.streams import write_jsonl

pytestmark = pytest.mark.slow

CODE, CONFIG = re.findall(r"```\w+\n(.*?)```", (ROOT / "docs" / "recipes.md").read_text(), re.DOTALL)


def write_example(folder, code=CODE):
    (folder / "line.py").write_text(code)
    (folder / "config.yaml").write_text(CONFIG)
    write_jsonl(folder / "points.jsonl", [{"x": x / 10, "y": 2 * x / 10 + 1} for x in range(-12, 13)])
    return "train", "config.yaml"


def test_the_manuals_example_learns(tmp_path):
    command(2, *write_example(tmp_path), cwd=tmp_path)
    first, *_, last = read_metrics(tmp_path / "run", "eval/close")
    assert first < 0.5 and last == 1
    assert "[0." in command(1, "data", "preview", "config.yaml", "--row", "14", cwd=tmp_path)


@pytest.mark.parametrize(
    ("right", "wrong", "message"),
    [
        ("class LineRecipe", "class Other", "cannot import recipe 'line:LineRecipe'"),
        ("LineRecipe(Recipe)", "LineRecipe(Reader)", "is not a subclass of monet_ds.recipes.Recipe"),
        ("def loss", "def lose", "must define loss"),
        ("super().__init__(config)", "pass", "Call super().__init__(config)"),
        ('("close",)', '("close", "loss")', "'loss' needs a name that is not yet in the log"),
        ('metrics={"close"', 'metrics={"near"', "Add it to metric_names"),
        ('counts={"error"', 'counts={"rows"', "gives counts for ['rows'], but term_weights for ['error']"),
        ("Linear(1, 1)", "Linear(1, 1).requires_grad_(False)", "no parameter that requires a gradient"),
        (
            "def build_model",
            "def parameter_groups(self, model): return {'model': [model.bias]}\n    def build_model",
            "That fails for weight",
        ),
    ],
)
def test_a_mistake_in_a_recipe_is_named(tmp_path, right, wrong, message):
    assert right in CODE
    assert message in failure(2, 1, *write_example(tmp_path, CODE.replace(right, wrong)), cwd=tmp_path)


def test_a_save_that_does_not_gather_is_caught(tmp_path):
    careless = """def save(self, model, folder):
        from safetensors.torch import save_file
        save_file(model.state_dict(), folder / "own.safetensors")
    def loss"""
    train = write_example(tmp_path, CODE.replace("def loss", careless))
    sharded = "deepspeed_overrides.zero_optimization.stage3_param_persistence_threshold=0"
    assert "saved empty tensors" in failure(1, 1, *train, sharded, "train.max_steps=1", cwd=tmp_path)
    assert not (tmp_path / "run" / "final").exists()
