"""The shipped rewards, functions written for TRL, and the rows that they get."""

import base64
import io

import datasets
import numpy as np
import pytest
from PIL import Image

from monet_ds.commands.data.check import check_data
from monet_ds.engine.dataloader import open_dataloaders
from monet_ds.recipes.registry import build_recipe
from monet_ds.recipes.rl.experience import Reply
from monet_ds.recipes.rl.rewards import Rewards
from monet_ds.utils.errors import TrainingError, UserError
from tests.support.checkpoints import make_config
from tests.support.streams import write_jsonl

OWN = "tests.outside.reward_functions"
SUM = {"prompt": "3 plus 4?", "answer": "7"}


@pytest.fixture
def rewarded(tmp_path, tiny_llada):
    def run(rewards, texts, rows=(SUM,), overrides=()):
        recipe = build_recipe(make_config(tmp_path, "llada", tiny_llada, f"rl.rewards={rewards}", *overrides))
        replies = [Reply([1, 2, 3], 2, len(text), text, True) for text in texts]
        prompts = [
            recipe.reader.load(row, 0)._replace(location=f"rows.jsonl:{n}") for n, row in enumerate(rows, 1)
        ]
        return Rewards(recipe.collector.policy).of(prompts, [replies] * len(rows), 3, 10)

    return run


def test_monets_reward_counts_tokens_beyond_the_groups_shortest_right_reply(rewarded):
    texts = ["\\boxed{7}", "So \\boxed{7.0}", "\\boxed{8} or so", "8"]
    (result,) = rewarded("{accuracy: 0.9, format: 0.1, length: 0.001}", texts)
    assert result.total == pytest.approx([1, 0.995, 0.094, 0]) and result.accuracy == 0.5
    assert not rewarded("length", ["8", "surely 9"])[0].total.any()


def test_a_reply_is_never_executed(rewarded, tmp_path):
    (result,) = rewarded("accuracy", [f"\\boxed{{open('{tmp_path}/made', 'w') and 7}}", "\\boxed{14/2}"])
    assert result.total[1] == 1 and not (tmp_path / "made").exists()


def test_a_function_gets_trls_arguments_for_a_dialogue(rewarded):
    question = [{"role": "user", "content": "3 plus 4?"}]
    for row in ({"prompt": question, "answer": "7"}, {"messages": question, "answer": "7"}):
        (result,) = rewarded(f"{{{OWN}:chat_length: 0.5}}", ["a", "bcd"], [row])
        assert (result.total.tolist(), result.metrics) == ([0.5, 1.5], [("answer", 7)])
        assert result.columns == {"shouted": ["A", "BCD"]}


def test_none_is_skipped_in_the_sum(rewarded):
    (result,) = rewarded(f"[{OWN}:without_kwargs, {OWN}:with_an_alarm, {OWN}:only_long]", ["7", "eight"])
    assert result.total.tolist() == [2, 6]
    assert np.isnan(rewarded(f"{OWN}:only_long", ["7", "eight"])[0].total).tolist() == [True, False]


def test_a_column_that_a_row_lacks_is_none_and_a_renamed_one_keeps_its_name(rewarded, tmp_path, tiny_llada):
    reward, renaming = f"{OWN}:only_with_tests", "data.columns.answer=ground_truth"
    with_tests, without = rewarded(reward, ["a", "b"], [SUM | {"tests": []}, SUM], [renaming])
    assert with_tests.total.tolist() == [7, 7] and np.isnan(without.total).all()

    rows = write_jsonl(tmp_path / "rows.jsonl", [{"prompt": "3 plus 4?", "ground_truth": "7"}])
    config = make_config(
        tmp_path, "llada", tiny_llada, f"rl.rewards={reward}", renaming, f"data.train={rows}"
    )
    with pytest.raises(
        UserError, match=r"^A reward takes the argument 'tests', but no row has that column.$"
    ):
        open_dataloaders(config, build_recipe(config).reader)


@pytest.mark.parametrize("recipe", ["llada", "latent"])
@pytest.mark.parametrize("answer", [{}, {"answer": "7"}])
def test_a_prompt_that_opens_the_answer_is_continued(tmp_path, tiny_llada, tiny_qwen, recipe, answer):
    model = tiny_llada if recipe == "llada" else tiny_qwen
    reader = build_recipe(make_config(tmp_path, recipe, model, "rl.rewards=format")).reader
    question, opening = (
        {"role": "user", "content": "3 plus 4?"},
        {"role": "assistant", "content": "So <think>"},
    )
    plain, opened = (
        "".join(span.text for span in reader.preview(reader.load({"prompt": prompt} | answer, 0)))
        for prompt in ([question], [question, opening])
    )
    assert opened.rstrip("'") == plain.rstrip("'") + "So <think>"  # The preview quotes line breaks.


@pytest.mark.parametrize(
    ("code", "problem"), [("def f(:", "SyntaxError.*line 1"), ("{}['KEY']", "KeyError.*py:1")]
)
def test_a_module_that_cannot_be_imported_is_named_with_the_cause(
    rewarded, tmp_path, monkeypatch, code, problem
):
    (tmp_path / "faulty.py").write_text(code)
    monkeypatch.syspath_prepend(tmp_path)
    with pytest.raises(UserError, match=f"Importing the reward faulty:f raised {problem}"):
        rewarded("faulty:f", ["a"])


def test_async_functions_wait_together(rewarded):
    results = rewarded(f"{OWN}:judged", ["a", "bc"], [SUM, SUM], ["rl.reward_seconds=5"])
    assert [each.total.tolist() for each in results] == [[1, 2]] * 2


@pytest.mark.parametrize(
    ("name", "problem"),
    [
        ("raises", r"raised ZeroDivisionError.*reward_functions.py:\d+"),
        ("exits", "raised SystemExit"),
        ("too_few", "returned 1 values for 2 replies"),
        ("not_a_number", "returned nan"),
        ("words", "returned '1'"),
        *(
            pytest.param(name, "took more than rl.reward_seconds", marks=pytest.mark.slow)
            for name in ("retries_for_ever", "swallows_everything", "backtracks", "never_returns")
        ),
    ],
)
def test_a_failure_names_the_reward_and_the_row(rewarded, name, problem):
    with pytest.raises(TrainingError, match=f"rows.jsonl:1: the reward {OWN}:{name} {problem}"):
        rewarded(f"{OWN}:{name}", ["a", "b"], overrides=["rl.reward_seconds=1"])


@pytest.mark.parametrize(
    ("recipe", "overrides", "message"),
    [
        ("flexmdm", ["rl={}"], "neither scores FlexMDM's insertions"),
        ("llada", ["rl.rewards=acuracy"], "Did you mean 'accuracy'"),
        ("llada", ["rl.rewards=nowhere:f"], "cannot import the reward 'nowhere:f'"),
        ("llada", ["rl.rewards=math:pi"], "must be a function"),
        ("llada", ["rl.rewards={accuracy: 0}"], "all weights are 0"),
        ("llada", ["rl.format=("], "no regular expression"),
        ("llada", ["rl.beta=0.1"], "TRL's 'beta' is called rl.kl_weight"),
        ("llada", ["rl.max_accuracy=0.1"], "would keep no group"),
        ("llada", ["rl.group_size=1"], "greater than or equal to 2"),
        ("llada", ["rl={}", "lora.dropout=0.1"], "lora.dropout=0"),
        ("llada", ["rl={}", "pretrained.path=adapter"], "export --merge"),
        ("latent", ["rl={}", "latent.stage=2"], "shows no auxiliary images"),
        ("latent", ["rl.latents=vlpo", "latent.pause_tokens=true"], "needs latents"),
    ],
)
def test_mistakes_surface_before_the_weights_load(tmp_path, tiny_llada, recipe, overrides, message):
    with pytest.raises(UserError, match=message):
        build_recipe(make_config(tmp_path, recipe, tiny_llada, *overrides))


def test_the_starting_models_latent_settings_are_the_defaults(tmp_path):
    (tmp_path / "model").mkdir()
    (tmp_path / "model/latent_config.json").write_text(
        '{"version": 1, "size": 3, "masks": {"bottleneck": "slots"}}'
    )
    inherited, told = (
        make_config(tmp_path, "latent", "model", "rl={}", *keys).latent for keys in ([], ["latent.size=10"])
    )
    assert (inherited.size, inherited.masks.bottleneck, inherited.stage, told.size) == (3, "slots", 3, 10)


@pytest.mark.slow
def test_thyme_rls_and_easyr1s_rows_give_the_same_prompt(tmp_path, tiny_qwen):
    Image.new("RGB", (64, 32), "red").save(file := io.BytesIO(), "PNG")
    tables = {
        "thyme": {
            "images": [base64.b64encode(file.getvalue()).decode()],
            "question": "Which?",
            "solution": "<answer>B</answer>",
        },
        "easyr1": {
            "images": [{"bytes": file.getvalue(), "path": None}],
            "problem": "<image>Which?",
            "answer": "B",
        },
    }
    for name, row in tables.items():
        datasets.Dataset.from_list([row]).to_parquet(tmp_path / f"{name}.parquet")
        config = make_config(
            tmp_path, "latent", tiny_qwen, f"data.train={tmp_path}/{name}.parquet", "rl.prompt_suffix= Think."
        )
        recipe = build_recipe(config)
        report, prompt = check_data(config, recipe.reader), recipe.reader.load(row, 0)
        assert (report["kept"], report["notes"], report["undecodable"]) == (1, [], [])
        text = recipe.collector.policy.generator._row_tokenizer.text.tokenizer.decode(
            prompt.inputs[0].token_ids
        )
        assert "user\n<|vision_start|><|image_pad|><|image_pad|><|vision_end|>Which? Think.<|im_end|>" in text
        replies = [Reply([], 0, 1, f"\\boxed{{{letter}}}", True) for letter in "AB"]
        assert Rewards(recipe.collector.policy).of([prompt], [replies], 0, 1)[0].total.tolist() == [0, 1]
