"""The boxes that `latent.blanking` reads, and the pixels that it hides."""

import numpy as np
import pytest
from PIL import Image

from monet_ds.data.reader import BatchPosition
from monet_ds.data.rows import BrokenRow
from monet_ds.presets.sample_rows import monet_row
from monet_ds.recipes.registry import build_reader
from tests.support.checkpoints import make_config


@pytest.fixture
def row(tmp_path):
    question = [Image.new("RGB", (128, 64), "red"), "Which?"]
    answer = ["<abs_vis_token></abs_vis_token>", Image.new("RGB", (64, 32), "red"), "red"]
    return monet_row(tmp_path, "test", 0, question, answer)


@pytest.fixture
def reader_with(tmp_path, tiny_qwen):
    return lambda *keys: build_reader(
        make_config(tmp_path, "latent", tiny_qwen, "latent.blanking.share=1", *keys)
    )


def blanked(picture):
    return Image.fromarray(np.array(picture)[..., 0] < 255).getbbox()


@pytest.mark.parametrize(
    ("units", "boxes"),
    [
        ("pixels", {"bbox": [32, 16, 128, 48]}),
        ("pixels", {"bboxs": [[32.6, 16, 70, 47.2], [70, 16, 130, 48]]}),
        ("pixels", {"bbox": None, "box": "[32, 16, 128, 48]"}),
        ("fractions", {"boxes": [[0.25, 0.25, 1, 0.75]]}),
        ("thousandths", {"bbox": [250, 250, 1000, 750]}),
    ],
)
def test_only_the_students_question_loses_the_box(reader_with, row, units, boxes):
    reader = reader_with(f"latent.blanking.units={units}")
    sample = reader.decode(row | boxes, np.random.default_rng(0))
    assert list(map(blanked, [*sample.pictures, *sample.teacher_pictures])) == [
        (32, 16, 128, 48),
        *[None] * 3,
    ]
    assert not reader.measure(row | boxes).notes


def test_a_share_of_the_training_rows_is_blanked_and_no_held_out_one(reader_with, row):
    reader, row = reader_with("latent.blanking.share=0.3"), row | {"bbox": [0, 0, 9, 9]}
    for is_held_out, expected in ((False, 0.3), (True, 0)):
        position = BatchPosition(0, 1, 0, is_held_out)
        samples = [reader.decode_in_batch(row, np.random.default_rng(n), position) for n in range(60)]
        share = np.mean([blanked(sample.pictures[0]) is not None for sample in samples])
        assert share == pytest.approx(expected, rel=0.5)


@pytest.mark.parametrize(
    ("box", "message"),
    [
        ([0.1, 0.1, 0.5, 0.5], "units=fractions"),
        ([100, 100, 900, 900], "outside its image of 128x64"),
        ([60, 30, 20, 20], "not a width and a height"),
        ([1, 2, 3], "four numbers"),
        ([1, 2, 3, float("nan")], "four numbers"),
        ({"x": 1}, "four numbers"),
        ("left", "'bbox'"),
    ],
)
def test_a_box_that_cannot_be_meant_is_refused(reader_with, row, box, message):
    with pytest.raises(BrokenRow, match=message):
        reader_with().measure(row | {"bbox": box})


def test_rows_without_a_box_and_boxes_without_blanking_are_noted(reader_with, row):
    assert "nothing to blank" in str(reader_with().measure(row).notes)
    assert reader_with("latent.blanking.share=0").measure(row | {"bbox": [0, 0, 9, 9]}).notes == {
        "the unread key 'bbox'"
    }
