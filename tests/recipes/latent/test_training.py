"""Latent SFT on the real engine, against the naive rollout."""

import functools
import shutil

import numpy as np
import pytest
import torch
from PIL import Image
from safetensors.torch import load_file
from transformers import AutoProcessor, Qwen3VLForConditionalGeneration

from monet_ds.presets.sample_rows import monet_row
from monet_ds.presets.tiny_models import write_qwen3_vl
from monet_ds.recipes.latent.tokens import LATENT_TOKENS
from tests.recipes.latent import naive
from tests.support.checkpoints import TEXTS, write_config
from tests.support.launching import CAN_OFFLOAD, read_metrics, train_scenarios
from tests.support.reference_training import (
    COMMON_SETTINGS,
    NOTHING_GATHERED_AHEAD,
    SMALL_WEIGHTS_STAY_WHOLE,
    assert_matches,
    dealt_to_two_ranks,
    in_training_order,
    load_saved,
    read_notes,
    run_config,
    train_reference,
    weights_of,
)
from tests.support.streams import write_jsonl

pytestmark = pytest.mark.slow

# (question images, latent blocks, extra words) of each row as it is drawn. Lengths decide which rank
# gets a row; a test below checks that the ranks' rows are as uneven as is meant.
SHAPES = [
    *((1, 2), (0, 0), (2, 1), (1, 3)),
    *((1, 1), (0, 0, 40), (0, 2, 10), (0, 0, 40)),
    *((1, 0), (0, 0), (1, 1)),
]
# Their images' headers are whole and their pixels are not.
DAMAGED_ROWS = [2, 3]
EVAL_SHAPES = [(0, 0), (1, 2), (1, 1)]

MODELS = {
    "full": [],
    "lora": ["lora.rank=4", "optimizer.groups.new_tokens.lr=0.01"],
    "tied_lora": ["lora.rank=4", "model.path={folder}/tied", "latent.train_vision=true"],
    "tied_full": [
        "model.path={folder}/tied",
        "latent.teacher={folder}/teacher",
        "latent.train_vision=true",
        "optimizer.groups.vision.lr=0.005",
    ],
    "adapted_head": ["lora.rank=4", "lora.targets=[q_proj, lm_head]", "optimizer.weight_decay=0"],
    "unaligned": ["latent.alignment_weight=0"],
    "damaged": ["lora.rank=4", "data.image_root={folder}/damaged"],
}
LAYOUTS = {
    "1x4": (1, ["train.micro_batch_size=4"]),
    "2x2": (2, ["train.micro_batch_size=2"]),
    "2x1x2": (2, NOTHING_GATHERED_AHEAD),
    "2x2_persistent": (2, ["train.micro_batch_size=2", SMALL_WEIGHTS_STAY_WHOLE]),
    "2x1x2_checkpointed": (2, ["train.activation_checkpointing=true"]),
    "2x1x2_triton": (2, ["kernels=triton"]),
    "2x1x2_zero2": (2, ["deepspeed=zero2"]),
    "2x1x2_offload": (2, ["deepspeed=zero3_offload"]),
    "1_pair": (2, ["train.global_batch_size=2", "train.max_steps=1"]),
    "2_pairs": (2, ["train.global_batch_size=2", "train.max_steps=2"]),
    "2x1x2_bf16": (2, ["train.precision=bf16"]),
}
EXACT = [
    *(
        ("full", layout)
        for layout in ("1x4", "2x2", "2x1x2", "2x1x2_checkpointed", "2x1x2_triton", "2x1x2_zero2")
    ),
    *(("lora", layout) for layout in ("1x4", "2x2", "2x1x2_checkpointed", "2x2_persistent")),
    ("tied_lora", "2x1x2_checkpointed"),
    ("tied_full", "2x1x2"),
    ("adapted_head", "2x1x2"),
    ("unaligned", "2x1x2"),
    ("damaged", "2x1x2"),
    *([("full", "2x1x2_offload")] if CAN_OFFLOAD else []),
]


def make_row(root, number, question_images, blocks, extra_words=0):
    rng = np.random.default_rng(number)

    def picture():
        # 2 to 8 tokens: fewer than the three latents of a block, and more.
        rows, columns = [(1, 2), (2, 2), (3, 1), (1, 5), (2, 4)][rng.integers(5)]
        return Image.fromarray(rng.integers(256, size=(32 * rows, 32 * columns, 3), dtype=np.uint8))

    answer = []
    for block in range(blocks):
        seen = "<observation>red one</observation>" if (number + block) % 3 else "red"
        answer += [
            "I enlarge it." * (block + 1) + "<abs_vis_token></abs_vis_token>",
            picture(),
            f"It is {seen}. ",
        ]
    question = [
        *(picture() for _ in range(question_images)),
        "Which colour is it?" + " one" * (number + extra_words),
    ]
    return monet_row(root, "test", number, question, [*answer, "so \\boxed{red}."])


def load_whole(folder):
    return Qwen3VLForConditionalGeneration.from_pretrained(folder, dtype=torch.float32)


def write_trained_teacher(folder):
    """Another model, which already knows the latent tokens."""
    write_qwen3_vl(folder, TEXTS, width=32, seed=1)
    processor, model = AutoProcessor.from_pretrained(folder), load_whole(folder)
    processor.tokenizer.add_tokens(list(LATENT_TOKENS), special_tokens=True)
    model.get_input_embeddings().weight.data.normal_(std=0.05, generator=torch.Generator().manual_seed(0))
    processor.save_pretrained(folder)
    model.save_pretrained(folder)


@pytest.fixture(scope="module")
def runs(tmp_path_factory, tiny_qwen):
    folder = tmp_path_factory.mktemp("latent")
    write_qwen3_vl(folder / "tied", TEXTS, width=32, tied=True)
    write_trained_teacher(folder / "teacher")
    rows = [make_row(folder, number, *shape) for number, shape in enumerate(SHAPES + EVAL_SHAPES)]
    write_jsonl(folder / "train.jsonl", in_training_order(rows[: len(SHAPES)], seed=42))
    write_jsonl(folder / "eval.jsonl", rows[len(SHAPES) :])
    for image in shutil.copytree(folder / "test", folder / "damaged" / "test").glob("*/*"):
        if int(image.name.split("_")[0]) in DAMAGED_ROWS:
            image.write_bytes(image.read_bytes()[:100])
    settings = {
        "recipe": "latent",
        "model": {"path": tiny_qwen},
        "data": {"train": "train.jsonl", "eval": "eval.jsonl"},
        "latent": {"size": 3},
    }
    config = write_config(folder / "config.yaml", COMMON_SETTINGS | settings)
    train_scenarios(
        config,
        MODELS,
        LAYOUTS,
        [*EXACT, ("lora", "2x1x2_bf16"), ("damaged", "1_pair"), ("damaged", "2_pairs")],
    )
    return folder


@functools.cache
def naive_outcome(run):
    config = run_config(run)
    model = load_saved(run / "initial", load_whole, config)
    if not config.latent.train_vision:
        naive.core(model).visual.requires_grad_(False)
    teacher = (
        load_whole(config.latent.teacher)
        if config.latent.teacher
        else load_saved(run / "initial", load_whole, config)
    )
    processor = AutoProcessor.from_pretrained(run / "initial")
    if config.lora and "lm_head" in config.lora.targets:
        # PEFT cannot train single rows of an adapted layer, so train all of it and mask the gradient.
        head = model.get_output_embeddings().base_layer.weight.requires_grad_()
        new_ids = torch.tensor(processor.tokenizer.convert_tokens_to_ids(list(LATENT_TOKENS)))
        head.register_hook(lambda grad: grad * torch.isin(torch.arange(len(grad)), new_ids)[:, None])

    def batch_loss(draws):
        if config.data.image_root.name == "damaged":
            draws = [draw for draw in draws if draw.fields["metadata"]["sample_id"] not in DAMAGED_ROWS]
        return naive.batch_loss(model, teacher, processor, config, draws)

    return train_reference(
        model,
        config,
        batch_loss,
        lambda name: "vision" if ".visual." in name else "new_tokens" if "trainable_tokens" in name else None,
    )


@pytest.mark.parametrize(("model", "layout"), EXACT)
def test_losses_and_updates_match_the_naive_rollout(runs, model, layout):
    run = runs / f"{model}-{layout}"
    first_layout = next(other for name, other in EXACT if name == model)
    expected = naive_outcome(runs / f"{model}-{first_layout}")
    assert_matches(run, load_saved(run / "final", load_whole, run_config(run)), expected)


def test_the_ranks_get_uneven_rows(runs):
    steps = dealt_to_two_ranks(run_config(runs / "full-2x1x2"), micro_batch_size=1)
    first, second, third = (
        [
            [SHAPES[draw.fields["metadata"]["sample_id"]][:2] for draws in own for draw in draws]
            for own in step
        ]
        for step in steps
    )
    assert first == [[(1, 3), (0, 0)], [(1, 2), (2, 1)]]  # the ranks differ in blocks
    assert second == [[(0, 2), (1, 1)], [(0, 0), (0, 0)]]  # rank 1 has only text
    assert third == [[(1, 1)], [(1, 0), (0, 0)]]  # no rank has a block, and rank 0 has no row left


def test_damaged_rows_are_counted_and_a_step_of_them_changes_no_weight(runs):
    assert read_metrics(runs / "damaged-2x1x2", "data/failed_rows") == [2, 2, 2]
    one, two = (runs / f"damaged-{layout}" for layout in ("1_pair", "2_pairs"))
    assert read_metrics(two, "train/loss") == [*read_metrics(one, "train/loss"), None]
    before, after = (load_file(run / "final" / "adapter_model.safetensors") for run in (one, two))
    assert all(torch.equal(after[name], weight) for name, weight in before.items())


def test_triton_runs_only_when_asked_for(runs):
    assert {"triton_loss", "triton_pool"} <= read_notes(runs / "full-2x1x2_triton").keys()
    assert ("triton_loss" in read_notes(runs / "full-2x1x2")) == torch.cuda.is_available()


def test_bf16_follows_fp32(runs):
    for key, tolerance in (("train/loss", 5e-3), ("train/grad_norm", 5e-2)):
        in_bf16, in_fp32 = (read_metrics(runs / name, key) for name in ("lora-2x1x2_bf16", "lora-2x2"))
        assert in_bf16 == pytest.approx(in_fp32, rel=tolerance)
        assert in_bf16 != pytest.approx(in_fp32, rel=1e-6)


def test_only_the_new_rows_differ_from_the_checkpoint_and_the_tower_stays(runs, tiny_qwen):
    run = runs / "full-2x1x2"
    stored, initial, final = (
        weights_of(load_whole(path)) for path in (tiny_qwen, run / "initial", run / "final")
    )
    new_ids = AutoProcessor.from_pretrained(run / "final").tokenizer.convert_tokens_to_ids(
        list(LATENT_TOKENS)
    )
    for name, weight in stored.items():
        assert torch.equal(final[name], weight) == (".visual." in name), name
        if name.endswith(("embed_tokens.weight", "lm_head.weight")):
            assert len(weight[new_ids].unique(dim=0)) == 1
            assert len(initial[name][new_ids].unique(dim=0)) == 5
            initial[name][new_ids] = weight[new_ids]
        assert torch.equal(initial[name], weight), name


def test_lora_trains_the_new_rows_in_both_tables_and_leaves_the_tower(runs):
    initial, final = (
        load_file(runs / "lora-2x2" / part / "adapter_model.safetensors") for part in ("initial", "final")
    )
    assert not [name for name in final if "visual" in name]
    embedding, head = (
        next(name for name in final if f"{table}.token_adapter" in name)
        for table in ("embed_tokens", "lm_head")
    )
    decay_alone = 0.01 * 0.1 * 2.5 * initial[embedding].abs().max()
    # The slot's embedding is always overwritten, so only the other four have a gradient.
    assert ((final[embedding] - initial[embedding]).abs().amax(1) > 2 * decay_alone).tolist() == [
        False,
        *[True] * 4,
    ]
    assert ((final[head] - initial[head]).abs().amax(1) > 2 * decay_alone).all()


def test_loading_holds_one_whole_tensor_at_a_time(runs):
    notes = read_notes(runs / "full-2x1x2")
    assert 0 < notes["whole_in_loading"] <= notes["largest_tensor"]


def test_backward_releases_each_layer(runs):
    """With two passes in one graph, DeepSpeed would keep all three layers gathered."""
    layer = naive.core(load_whole(runs / "full-2x1x2" / "final")).language_model.layers[0]
    assert read_notes(runs / "full-2x1x2")["whole_in_backward"] < 2 * sum(
        map(torch.numel, layer.parameters())
    )
