import itertools
import json

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from transformers import Qwen2VLImageProcessor

from monet_ds.models.attention.grid import Grid
from monet_ds.models.backbones.families import vision_backbone
from monet_ds.models.checkpoint import Checkpoint
from monet_ds.models.token_spans import TokenSpans
from monet_ds.recipes.latent import tokens
from monet_ds.recipes.latent.batch import stack_roles, token_weights
from monet_ds.recipes.latent.budget import apply_rule, final_sizes
from monet_ds.recipes.latent.config import ImageBudgetSection, LatentSection, MaskSection
from monet_ds.recipes.latent.layout import lay_out
from tests.recipes.latent import naive
from tests.support.checkpoints import REFERENCE

MONET = json.loads((REFERENCE / "monet.json").read_text())
NAMES = [*tokens.LATENT_TOKENS, "<|vision_start|>", "<|image_pad|>", "<|vision_end|>"]
NAMES += ["<|im_start|>", "assistant", "text", "<|im_end|>"]
IDS = tokens.TokenIds(*range(8), answer_header=(8, 9))
EXPANDED = [entry["token"] for entry in MONET["stage2"]]
COMPACT = [NAMES.index(name) for name, _ in itertools.groupby(EXPANDED) if name != tokens.SLOT]


def monet_layout(stage=2):
    return lay_out(COMPACT, [(1, 2)] * 3, IDS, stage, latent_size=2)


def roles_of(layout, **mask_settings):
    return stack_roles([layout], MaskSection(**mask_settings))


def mask_of(rule):
    spans = TokenSpans.up_to(np.array([len(EXPANDED)]), rule)
    return Grid(spans, torch.empty(0), "sdpa").dense_mask()[0]


def test_tokens_labels_and_scoring_mask_match_monets_code():
    layout = monet_layout()
    assert [NAMES[token] for token in layout.token_ids] == EXPANDED
    assert layout.is_supervised.tolist() == [entry["supervised"] for entry in MONET["stage2"]]
    assert (token_weights(layout, LatentSection()) == 4).nonzero().flatten().tolist() == [17, 28]
    mask = mask_of(roles_of(layout).rules()[0])
    assert ["".join(map(str, row.int().tolist())) for row in mask] == [
        entry["sees"] for entry in MONET["stage2"]
    ]


def test_the_rollout_mask_is_causal_from_an_image_through_its_slots():
    roles, length = roles_of(monet_layout()), len(EXPANDED)
    expected = mask_of(roles.rules()[0])
    for query in [*range(9, 15), *range(20, 26)]:
        expected[query] = torch.arange(length) <= query
    assert torch.equal(mask_of(roles.rules()[1]), expected)


def test_fillers_are_hidden_and_never_see_nothing():
    mask = roles_of(monet_layout()).decoding_mask(torch.tensor([[1, -1]]), torch.tensor([[0, -1, 1, -1]]))
    assert mask[0].int().tolist() == [[1, 0, 1, 0], [0, 1, 0, 1]]


def test_stage_1_has_no_blocks_and_stage_3_no_auxiliary_images():
    first, third = ([NAMES[token] for token in monet_layout(stage).token_ids] for stage in (1, 3))
    assert first == [name for name in EXPANDED if "abs_vis" not in name]
    assert third == EXPANDED[:8] + EXPANDED[12:19] + EXPANDED[23:]
    assert roles_of(monet_layout(3)).rules()[0] is None  # so attention takes its fast path


def test_hidden_slots_still_see_each_other():
    mask = mask_of(roles_of(monet_layout(), hide_slots=True).rules()[0])
    assert mask[:, 13].nonzero().flatten().tolist() == [13, 14, 24, 25]


SWITCHES = dict.fromkeys(MaskSection.model_fields, st.booleans()) | {"bottleneck": st.just("none")}
BOTTLENECKS = SWITCHES | dict.fromkeys(["hide_slots", "hide_question_images"], st.just(False))
BOTTLENECKS["bottleneck"] = st.sampled_from(["slots", "strict"])


@given(mask_settings=st.fixed_dictionaries(SWITCHES) | st.fixed_dictionaries(BOTTLENECKS))
def test_any_switches_give_the_naive_masks_and_no_query_sees_nothing(mask_settings):
    roles, length = roles_of(monet_layout(), **mask_settings), len(EXPANDED)
    expected = naive.masks(naive.find_parts(EXPANDED), MaskSection(**mask_settings))
    columns = torch.arange(length)[None]
    for in_rollout, (rule, wanted) in enumerate(zip(roles.rules(), expected, strict=True)):
        assert torch.equal(roles.decoding_mask(columns, columns, bool(in_rollout))[0], wanted)
        assert torch.equal(mask_of(rule), wanted)
        assert wanted.any(1).all()


def test_an_image_advances_the_position_by_its_longer_side():
    layout = lay_out([8, 9, 5, 6, 7, 1, 2], [(2, 3)], IDS, 2, 2)
    assert layout.positions[3:9].tolist() == [[3, row, column] for row in (3, 4) for column in (3, 4, 5)]
    assert layout.positions[9:].tolist() == [[position] * 3 for position in range(6, 11)]


@pytest.mark.parametrize("case", MONET["image_budgets"])
def test_budgets_match_monets_code(case):
    budget = ImageBudgetSection(rule=case["rule"], row_tokens=2000)
    resized = apply_rule(list(map(tuple, case["sizes"])), 1, case["factor"], budget)
    assert list(map(list, resized)) == case["resized"]


@pytest.fixture(scope="module")
def image_processor(tiny_qwen):
    return vision_backbone(Checkpoint(tiny_qwen)).load_processor().image_processor


@given(sizes=st.lists(st.tuples(st.integers(1, 4000), st.integers(1, 4000)), max_size=4))
def test_the_processor_would_keep_the_final_sizes(image_processor, sizes):
    for width, height in final_sizes(sizes, [False] * len(sizes), ImageBudgetSection(), image_processor):
        assert width % 32 == height % 32 == 0
        assert 2 <= width * height / 32**2 <= 1500
        assert image_processor.get_number_of_image_patches(height, width) == width * height / 16**2


@pytest.mark.parametrize(
    ("size", "grid"),
    [((40, 20), (3, 2)), ((80, 20), (4, 1)), ((20, 20), (2, 2)), ((300, 10), (11, 1)), ((70, 60), (2, 2))],
)
def test_a_small_crop_gets_monets_grid_under_qwen2_5_vl(size, grid):
    processor = Qwen2VLImageProcessor(size={"shortest_edge": 3136, "longest_edge": 12845056})
    assert final_sizes([size], [True], ImageBudgetSection(), processor) == [(28 * grid[0], 28 * grid[1])]


def test_min_tokens_enlarges_a_small_image(image_processor):
    assert final_sizes([(64, 64)], [False], ImageBudgetSection(min_tokens=16), image_processor) == [
        (128, 128)
    ]


@given(parts=st.lists(st.lists(st.sampled_from(["text", "look"]), max_size=3), min_size=1, max_size=4))
def test_all_layouts_have_the_same_observed_tokens_wherever_the_images_stand(parts):
    look = [*IDS.image_markup, IDS.block_start, IDS.block_end]
    compact = list(IDS.answer_header)
    for number, words in enumerate(parts):
        tokens = [token for word in words for token in (look if word == "look" else [NAMES.index("text")])]
        compact += tokens if number % 2 else [IDS.observation_start, *tokens, IDS.observation_end]
    images = compact.count(IDS.image_pad)
    layouts = [lay_out(compact, [(stage, 2)] * images, IDS, stage, 3) for stage in (1, 2, 3)]
    first, second, third = (each.token_ids[each.aligned("observations")].tolist() for each in layouts)
    assert first == second == third
    assert len(first) == sum(1 + words.count("text") for words in parts[::2])
