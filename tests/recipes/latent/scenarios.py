"""Uneven rows, and what the naive reference makes of a run on them."""

import functools
import json

import numpy as np
import torch
from PIL import Image
from transformers import AutoModelForImageTextToText, AutoProcessor

from monet_ds.presets.sample_rows import monet_row
from monet_ds.presets.tiny_models import write_qwen3_vl
from monet_ds.recipes.latent.tokens import LATENT_TOKENS
from tests.recipes.latent import naive
from tests.support.checkpoints import TEXTS, write_config
from tests.support.reference_training import (
    COMMON_SETTINGS,
    in_training_order,
    load_saved,
    run_config,
    train_reference,
)
from tests.support.streams import write_jsonl

# (question images, latent blocks, extra words) of each row as it is drawn. Lengths decide which rank
# gets a row; test_training.py checks that the ranks' rows are as uneven as is meant.
SHAPES = [
    *((1, 2), (0, 0), (2, 1), (1, 3)),
    *((1, 1), (0, 0, 40), (0, 2, 10), (0, 0, 40)),
    *((1, 0), (0, 0), (1, 1)),
]
EVAL_SHAPES = [(0, 0), (1, 2), (1, 1)]
# In the folder `damaged`, their images' headers are whole and their pixels are not.
DAMAGED_ROWS = [2, 3]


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
    return AutoModelForImageTextToText.from_pretrained(folder, dtype=torch.float32)


def write_trained_teacher(folder, write=write_qwen3_vl):
    """Another model, which already knows the latent tokens."""
    write(folder, TEXTS, width=32, seed=1)
    processor, model = AutoProcessor.from_pretrained(folder), load_whole(folder)
    processor.tokenizer.add_tokens(list(LATENT_TOKENS), special_tokens=True)
    model.get_input_embeddings().weight.data.normal_(std=0.05, generator=torch.Generator().manual_seed(0))
    processor.save_pretrained(folder)
    model.save_pretrained(folder)


def write_project(folder, model):
    rows = [make_row(folder, number, *shape) for number, shape in enumerate(SHAPES + EVAL_SHAPES)]
    rows = [row | {"bbox": [5, 9, 30, 27]} for row in rows]
    rows[-1]["data"][-1]["content"][-1]["text"] = "so \\boxed{one}."  # for the swap test
    write_jsonl(folder / "train.jsonl", in_training_order(rows[: len(SHAPES)], seed=42))
    write_jsonl(folder / "eval.jsonl", rows[len(SHAPES) :])
    # Every other row gets a second exchange, so that a question's image may follow a latent block.
    turns = [each["data"][1:] + rows[n + 1]["data"][1:] * (n % 2 == 0) for n, each in enumerate(rows[:11])]
    text = json.dumps([{"messages": each} for each in turns]).replace("<abs_vis_token></abs_vis_token>", "")
    write_jsonl(folder / "dialogues.jsonl", json.loads(text))
    settings = {
        "recipe": "latent",
        "model": {"path": model},
        "data": {"train": "train.jsonl", "eval": "eval.jsonl"},
        "latent": {"size": 3},
    }
    return write_config(folder / "config.yaml", COMMON_SETTINGS | settings)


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

    # A batch's loss is asked for by the first evaluation, by each of three steps, and by the last evaluation.
    calls = iter([(0, True), (1, False), (2, False), (3, False), (3, True)])

    def batch_loss(draws):
        (step, is_held_out), settings = next(calls), config.latent.model_copy(deep=True)
        if step > 3 * (settings.lift_bottleneck_after or 1):
            settings.masks.bottleneck = "none"
        if config.data.image_root.name == "damaged":
            draws = [draw for draw in draws if draw.fields["metadata"]["sample_id"] not in DAMAGED_ROWS]
        return naive.batch_loss(
            model, teacher, processor, settings, config.data.image_root, draws, is_held_out
        )

    def follow_the_student():
        for own, followed in zip(teacher.parameters(), model.parameters(), strict=True):
            own.data.lerp_(followed.data, 1 - config.ema.start)

    return train_reference(
        model,
        config,
        batch_loss,
        lambda name: "vision" if ".visual." in name else "new_tokens" if "trainable_tokens" in name else None,
        follow_the_student if config.latent.teacher_ema else lambda: None,
    )
