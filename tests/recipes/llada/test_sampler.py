import json
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

from monet_ds.models.llada import load_llada
from monet_ds.recipes.llada import sample
from monet_ds.recipes.llada.config import GenerateSection
from monet_ds.recipes.llada.sampler import Tokens, reveal_counts, unmask
from tests.support.checkpoints import REFERENCE
from tests.support.llada_network import LladaNetwork

FOLDER = REFERENCE / "llada-tiny"
CASES = list(map(json.loads, (FOLDER / "expected_samples.jsonl").read_text().splitlines()))
EOS, EOT, MASK = 2, 3, 4


@pytest.fixture(scope="module")
def model():
    return load_llada(FOLDER)


def options_of(case):
    return {key: case[key] for key in ("length", "steps", "block_length", "guidance")}


@pytest.mark.parametrize("case", CASES)
def test_it_gives_the_authors_samples_alone_and_among_uneven_prompts(model, case):
    prompts = [[5, 6], case["prompt"], list(range(20, 32)), [9]]
    alone = [
        sample(model, torch.tensor([each], dtype=torch.long), **options_of(case))[0].tolist()
        for each in prompts
    ]
    assert alone[1] == case["output"]
    assert sample(model, prompts, **options_of(case)).tolist() == alone
    for side in ("left", "right"):
        rows = [torch.tensor(each, dtype=torch.long) for each in prompts]
        padded = torch.nn.utils.rnn.pad_sequence(rows, True, 126, padding_side=side)
        assert sample(model, padded, attention_mask=padded != 126, **options_of(case)).tolist() == alone


def test_a_model_that_returns_all_its_logits_works_too():
    class Whole(LladaNetwork):
        config = SimpleNamespace(mask_token_id=127, eos_token_id=126)

        def forward(self, input_ids, attention_mask):
            return SimpleNamespace(logits=super().forward(input_ids))

    assert sample(Whole(FOLDER), [CASES[2]["prompt"]], **options_of(CASES[2])).tolist() == [
        CASES[2]["output"]
    ]


def test_draws_follow_the_seed(model):
    def draw(**options):
        return sample(model, [[5]] * 2, 8, temperature=1, **options).tolist()

    assert draw(seed=1) == draw(seed=1) != draw(seed=2) and draw(seed=1)[0] != draw(seed=1)[1]
    torch.manual_seed(0)
    first, second = draw(), draw()
    torch.manual_seed(0)
    assert draw() == first != second


@given(st.integers(1, 40), st.integers(1, 60))
def test_the_first_steps_reveal_one_more(masks, steps):
    counts = reveal_counts(masks, steps)
    assert sum(counts) == masks and counts == sorted(counts, reverse=True) and 0 < counts[-1] >= counts[0] - 1
    assert len(counts) == min(masks, steps)


def history(probabilities, rows=1, **settings):
    """The replies after each step, of a model that gives each column these probabilities."""
    table = torch.tensor(probabilities).log()
    steps = unmask(
        lambda ids, _, columns: table[columns].repeat(len(ids), 1, 1),
        [[]] * rows,
        GenerateSection(length=len(table), **settings),
        Tokens(MASK, [EOS, EOT], known=5),
        list(map(np.random.default_rng, range(rows))),
        torch.device("cpu"),
    )
    return np.stack([replies.numpy().copy() for replies in steps])


# Column 0 is least sure. The last token is a spare row of the head.
TABLE = [(3, 2, 1, 1, 4, 4), (1, 5, 1, 1, 1, 1), (2, 1, 20, 1, 1, 1), (1, 1, 1, 9, 1, 1)]


@pytest.mark.parametrize(
    ("settings", "order", "reply"),
    [
        ({}, [2, 3, 1, 0], [0, 1, EOS, EOT]),
        ({"block_length": 2}, [1, 0, 2, 3], [0, 1, EOS, EOT]),
        ({"eos_last": True}, [1, 0, 2, 3], [0, 1, EOS, EOT]),
        ({"eos_last": True, "temperature": 0.01}, [1, 0, 2, 3], [0, 1, EOS, EOT]),
        ({"ban_eos": True}, [3, 1, 2, 0], [0, 1, 0, EOT]),
    ],
)
def test_the_order_of_revealing(settings, order, reply):
    steps = history(TABLE, **settings)[:, 0]
    assert np.argsort((steps == MASK).sum(0)).tolist() == order and steps[-1].tolist() == reply


def test_temperature_and_random_remasking_have_their_laws():
    steps = history(TABLE, 2000, temperature=2, remasking="random")
    assert stats.chisquare((steps[0] != MASK).sum(0)).pvalue > 1e-3
    shares = np.sqrt(TABLE[2][:4])
    assert stats.chisquare(np.bincount(steps[-1, :, 2]), 2000 * shares / shares.sum()).pvalue > 1e-3


@pytest.mark.parametrize(
    ("prompts", "options", "message"),
    [
        ([[1]], {"length": 8, "block_length": 3}, r"block_length \(3\) must divide length \(8\)"),
        ([[1]], {"length": 8, "block_length": 4, "steps": 3}, r"multiple of the number of blocks \(2\)"),
        ([[1]], {"temperature": -1}, "temperature"),
        ([[1]], {"remasking": "best"}, "low_confidence"),
        ([[1, 128]], {}, "holds 128"),
        (torch.tensor([1, 2]), {}, r"\[B, P\] tensor"),
        ([[1, 2]], {"attention_mask": [[1, 1, 1]]}, "shape of prompt_ids"),
    ],
)
def test_mistakes_are_named(model, prompts, options, message):
    with pytest.raises(ValueError, match=message):
        sample(model, prompts, **options)
