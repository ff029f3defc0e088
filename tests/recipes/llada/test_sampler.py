import json
import shutil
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
from monet_ds.recipes.llada.passes import Denoiser, Tokens
from monet_ds.recipes.llada.revealing import dream_counts, reveal_counts
from monet_ds.recipes.llada.sampler import _denoiser_of, unmask
from tests.support.checkpoints import REFERENCE, edit_json
from tests.support.llada_network import LladaNetwork
from tests.support.numerics import DEVICE


def read_cases(file):
    return list(map(json.loads, (REFERENCE / file).read_text().splitlines()))


FOLDER = REFERENCE / "llada-tiny"
CASES = read_cases("llada-tiny/expected_samples.jsonl")
FAST_CASES = read_cases("llada-tiny/expected_fast_samples.jsonl")
DREAM_CASES = read_cases("dream-tiny/expected_samples.jsonl")
EOS, EOT, MASK = 2, 3, 4


@pytest.fixture(scope="module")
def model():
    return load_llada(FOLDER).to(DEVICE)


@pytest.fixture(scope="module")
def dream():
    return load_llada(REFERENCE / "dream-tiny").to(DEVICE)


def options_of(case):
    return {key: value for key, value in case.items() if key in GenerateSection.model_fields}


def assert_batched_as_alone(model, prompt, **options):
    prompts = [[5, 6], prompt, list(range(20, 32))]
    alone = [sample(model, [each], **options)[0].tolist() for each in prompts]
    assert sample(model, prompts, **options).tolist() == alone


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


@pytest.mark.parametrize("case", FAST_CASES)
def test_it_gives_fast_dllms_samples_in_no_more_passes(model, case):
    passes = []
    with model.register_forward_hook(lambda *_: passes.append(None)):
        assert sample(model, [case["prompt"]], **options_of(case)).tolist() == [case["output"]]
    # The authors' cached loops also run a second pass on a block that the first has filled.
    assert 0 <= case["forward_passes"] - len(passes) <= 2 * (case["cache"] != "none")
    assert_batched_as_alone(model, case["prompt"], **options_of(case))


@pytest.mark.parametrize("case", DREAM_CASES)
def test_it_gives_dreams_samples(dream, case):
    assert sample(dream, [case["prompt"]], **options_of(case)).tolist() == [case["output"]]
    assert_batched_as_alone(dream, case["prompt"], **options_of(case))


@pytest.mark.parametrize("cache", ["prefix", "dual"])
def test_a_shifted_models_cache_is_exact_if_each_block_has_one_token(dream, cache):
    """Every pass is then a block's first, which runs the whole row."""
    options = {"length": 6, "block_length": 1}
    assert torch.equal(sample(dream, [[7, 8]], cache=cache, **options), sample(dream, [[7, 8]], **options))
    assert_batched_as_alone(dream, [7, 8, 9], length=8, block_length=4, threshold=0.05, cache=cache)


@pytest.mark.parametrize("family", ["llada-tiny", "dream-tiny", "llada2-tiny"])
@pytest.mark.parametrize("options", [{}, {"cache": "dual", "guidance": 1.0}])
@torch.no_grad()
def test_a_prompts_replies_share_the_first_pass_and_are_as_if_alone(family, options):
    model = load_llada(REFERENCE / family, torch.float32, 4 if family == "llada2-tiny" else None).to(DEVICE)
    model.config.mask_token_id, rows = 127, []
    model.get_input_embeddings().register_forward_hook(lambda _, __, out: rows.append(len(out)))
    settings = GenerateSection(length=8, steps=4, temperature=1, **options)

    def replies(prompts, seeds):
        *_, last = unmask(_denoiser_of(model), prompts, settings, list(map(np.random.default_rng, seeds)))
        return last.tolist()

    prompts = [[5, 6, 7, 8, 9], [8]]
    together = replies(prompts, range(6))
    assert (rows[0], rows[-1]) == (2, 6) and together[0] != together[1]
    assert together == [replies([prompts[seed // 3]], [seed])[0] for seed in range(6)]


@pytest.mark.parametrize("family", ["llada-tiny", "dream-tiny", "llada2-tiny"])
@pytest.mark.parametrize(
    "options",
    [
        {"cache": "dual", "guidance": 1.0},
        {"alg": "origin"},
        {"alg": "entropy", "temperature": 1, "top_p": 0.9},
    ],
)
@pytest.mark.slow
def test_without_a_threshold_no_step_waits_for_the_device(family, options):
    """A tensor on the meta device has no values, so reading one raises an error."""
    model = load_llada(REFERENCE / family, torch.bfloat16, 4 if family == "llada2-tiny" else None).to("meta")
    model.config.mask_token_id = 127
    settings = GenerateSection(length=4, steps=2, **options)
    rngs = list(map(np.random.default_rng, range(2)))
    with torch.no_grad():
        *_, replies = unmask(_denoiser_of(model), [[5, 6, 7], [8]], settings, rngs)
    assert replies.is_meta and replies.shape == (2, 4)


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


def test_dreams_worked_counts():
    assert dream_counts(16, 6) == [2, 2, 2, 3, 3, 4]
    assert dream_counts(16, 16) == [1] * 14 + [2]  # The authors' first step reveals nothing.


def history(probabilities, rows=1, **settings):
    """The replies after each step, of a model that gives each column these probabilities."""
    table = torch.tensor(probabilities).log()
    model = Denoiser(
        lambda ids, _, columns: table[columns].repeat(len(ids), 1, 1),
        Tokens(MASK, [EOS, EOT], known=5),
        torch.device("cpu"),
    )
    rngs = list(map(np.random.default_rng, range(rows)))
    steps = unmask(model, [[]] * rows, GenerateSection(length=len(table), **settings), rngs)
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


@pytest.mark.parametrize(("threshold", "revealed"), [(0.89, [0, 2]), (0.99, [0])])
def test_the_worked_threshold(threshold, revealed):
    table = [(sure, *[(1 - sure) / 5] * 5) for sure in (0.95, 0.6, 0.9, 0.3)]
    assert np.flatnonzero(history(table, threshold=threshold)[0, 0] != MASK).tolist() == revealed


def test_a_model_that_is_sure_of_the_mask_token_still_finishes():
    assert history([(2, 1, 1, 1, 999, 1)] * 3, threshold=0.9)[-1].tolist() == [[0, 0, 0]]
    assert history([(2, 1, 1, 1, 999, 1)] * 3, temperature=1, top_k=1)[-1].tolist() == [[0, 0, 0]]


def test_a_reply_that_has_ended_does_not_hold_up_the_others():
    sure, ends, unsure = (99, 1, 1, 1, 1), (1, 1, 99, 1, 1), (2, 1, 1, 1, 1)
    table = torch.tensor([[sure] * 8, [sure, ends, *[unsure] * 6]]).log()
    model = Denoiser(lambda _, __, columns: table[:, columns], Tokens(MASK, [EOS]), torch.device("cpu"))
    settings, rngs = GenerateSection(length=8, block_length=4, threshold=0.9), [np.random.default_rng(0)] * 2
    whole, to_end = (
        list(unmask(model, [[], []], settings, rngs, only_to_end)) for only_to_end in (False, True)
    )
    assert (len(whole), len(to_end)) == (7, 2)
    assert torch.equal(to_end[-1][0], whole[-1][0]) and to_end[-1][1, :2].tolist() == [0, EOS]


def test_ends_that_only_the_tokenizer_names_can_be_banned(tiny_families, tmp_path):
    folder = shutil.copytree(tiny_families / "llada2", tmp_path / "model")
    eos = load_llada(folder).config.eos_token_id
    edit_json(folder / "config.json", eos_token_id=None)
    model = load_llada(folder, block_length=4)
    model.lm_head.register_forward_hook(lambda *call: call[2].index_fill(-1, torch.tensor(eos), 99))
    assert (sample(model, [[5]], 3) == eos).all() and (sample(model, [[5]], 3, ban_eos=True) != eos).all()


@pytest.mark.parametrize("temperature", [0, 1])
@pytest.mark.parametrize(("top_k", "first"), [(None, 0), (2, 1)])
def test_dream_ranks_by_the_probabilities_that_top_k_leaves(top_k, first, temperature):
    table = [(60, 35, 1, 1, 1, 1), (20, 8, 7, 7, 7, 7), (9, 8, 7, 7, 7, 7)]
    steps = history(table, 20, alg="topk_margin", steps=2, temperature=temperature, top_k=top_k)
    assert ((steps[0] != MASK) == (np.arange(3) == first)).all()
    assert steps[-1].max() == temperature * (3 if top_k is None else 1)


def test_dreams_random_rules_have_their_laws():
    kept = history(TABLE, 2000, alg="origin", steps=4)[0] != MASK
    assert stats.binomtest(int(kept.sum()), kept.size, 0.999 / 4).pvalue > 1e-3
    first = history(TABLE, 2000, alg="maskgit_plus", alg_temp=0.5)[0] != MASK
    shares = np.exp(np.array([3 / 15, 5 / 10, 20 / 26, 9 / 14]) / 0.5)
    assert stats.chisquare(first.sum(0), 2000 * shares / shares.sum()).pvalue > 1e-3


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
        ([[1]], {"cache": "exact"}, "prefix"),
        ([[1]], {"threshold": 0.9, "alg": "entropy"}, "threshold and alg both choose"),
        ([[1, 128]], {}, "holds 128"),
        (torch.tensor([1, 2]), {}, r"\[B, P\] tensor"),
        ([[1, 2]], {"attention_mask": [[1, 1, 1]]}, "shape of prompt_ids"),
    ],
)
def test_mistakes_are_named(model, prompts, options, message):
    with pytest.raises(ValueError, match=message):
        sample(model, prompts, **options)
