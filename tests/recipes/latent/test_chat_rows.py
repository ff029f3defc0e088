"""Messages with an `images` list."""

import pytest
from PIL import Image

from monet_ds.data.rows import BrokenRow, DroppedRow
from monet_ds.recipes.latent.cache.rows import identify_row
from monet_ds.recipes.latent.decoding.questions import Questions, right_answers
from monet_ds.recipes.latent.dialogue import parse_dialogue
from monet_ds.recipes.latent.tokens import PLACEHOLDER
from monet_ds.recipes.registry import build_reader
from tests.recipes.diffusion.test_formats import openai, sharegpt
from tests.recipes.latent.test_dialogue import BOXED, IMAGE, row
from tests.support.checkpoints import make_config

TEXT = {"type": "text", "text": "Which?"}
ONE = row(["a.png", "Which?"], ["Red"])


@pytest.mark.parametrize(
    ("chat", "monet"),
    [
        (openai(("user", "<image>Which?"), ("assistant", "Red")) | {"images": ["a.png"]}, ONE),
        (
            openai(("user", "Which?"), ("assistant", "Red")) | {"images": [{"path": "a.png", "bytes": None}]},
            ONE,
        ),
        (
            openai(("user", [{"type": "image", "text": None}, TEXT]), ("assistant", "Red"))
            | {"images": "a.png"},
            ONE,
        ),
        (
            openai(
                ("user", [{"type": "image_url", "image_url": {"url": "file://a.png"}}, TEXT]),
                ("assistant", "Red"),
            ),
            ONE,
        ),
        (sharegpt(("human", "<image>Which?"), ("gpt", "Red"), image="a.png"), ONE),
        ({"instruction": "Which?", "output": "Red", "images": ["a.png"]}, ONE),
        (openai(("user", "Which?"), ("assistant", "Red")) | {"images": []}, row(["Which?"], ["Red"])),
        (
            openai(("user", "<image>Or<image>"), ("assistant", "See <image><observation>red</observation>"))
            | {"images": ["a.png", "b.png", "c.png"]},
            row(["a.png", "Or", "b.png"], [f"See {PLACEHOLDER}", "c.png", "<observation>red</observation>"]),
        ),
    ],
)
def test_a_chat_row_is_its_twin_in_monets_format(chat, monet):
    assert parse_dialogue(chat, str) == parse_dialogue(monet, str)


def test_a_dialogue_is_kept_as_typed_and_its_last_answer_trains(tmp_path, tiny_qwen):
    config = make_config(tmp_path, "latent", tiny_qwen, "latent.stage=1", f"data.image_root={tmp_path}")
    reader = build_reader(config)
    for name in "ab":
        Image.new("RGB", (64, 32)).save(tmp_path / f"{name}.png")
    turns = (
        ("system", "Be brief."),
        ("user", "<image>One"),
        ("assistant", "Two"),
        ("user", "<image>And?" + BOXED),
    )
    chat = openai(*turns, ("assistant", "Red")) | {"images": ["a.png", "b.png"]}
    said = [message["content"] for message in reader.parse(chat)[0].messages]
    assert said == ["Be brief.", f"{IMAGE}One", "Two", f"{IMAGE}And?{BOXED}", "Red"]
    layout = reader.decode(chat, None).student
    assert reader.processor.tokenizer.decode(layout.token_ids[layout.is_supervised]) == "\nRed<|im_end|>\n"
    assert layout.is_question_image.equal(layout.is_image) and not identify_row(chat, reader)[1]

    questions = Questions(config, reader, tmp_path)
    asked = questions.outline(chat).layout.token_ids
    assert asked[:-1].equal(layout.token_ids[~layout.is_supervised]) and right_answers(chat) == ["Red"]
    assert questions.words(chat) == "And?" + BOXED


@pytest.mark.parametrize(
    ("question", "images", "kind", "message"),
    [
        ("<image><image>", ["a.png"], DroppedRow, "different numbers of images"),
        ("<image>", ["a.png", "b.png"], DroppedRow, "different numbers of images"),
        (
            "<image>",
            [{"bytes": b"x", "path": "a.png"}],
            BrokenRow,
            "item 1 of 'images' must name an image's file",
        ),
        ("<image>", ["https://example.org/a.png"], BrokenRow, "on the web, are not read"),
    ],
)
def test_images_that_do_not_fit_are_explained(question, images, kind, message):
    with pytest.raises(kind, match=message):
        parse_dialogue(openai(("user", question), ("assistant", "Red")) | {"images": images}, str)
