"""The swap test's pairs, its figures on any layout, and the warning that it gives."""

import json

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from monet_ds.commands.report.page import write_report
from monet_ds.recipes.latent.bypass import SWAP_METRICS, bypass_warnings
from monet_ds.recipes.latent.swapping import choose_donors
from tests.recipes.latent.scenarios import make_row, write_project
from tests.support.launching import read_metrics
from tests.support.ranks import command
from tests.support.streams import write_jsonl


@given(st.lists(st.tuples(st.lists(st.sampled_from("abc"), max_size=2), st.integers(0, 3)), max_size=8))
def test_a_row_has_a_donor_exactly_if_another_question_has_other_answers(rows):
    donors = choose_donors([each for each, _ in rows], [each for _, each in rows], np.random.default_rng(0))
    for row, (answers, question) in enumerate(rows):
        fitting = [
            n for n, (others, asked) in enumerate(rows) if asked != question and not {*answers} & {*others}
        ]
        assert donors.get(row) in (fitting or [None])


def test_answers_that_are_only_spelled_differently_do_not_differ():
    assert choose_donors([["1,000"], ["$1000.0"]], range(2), np.random.default_rng(0)) == {}


GAP = "eval/swap_gap_per_row"
BYPASSED = {"eval/alignment": [1, 0.6, 0.4], GAP: [0, 0.1, -0.01]}


@pytest.mark.parametrize(
    ("changes", "warns"),
    [
        ({}, True),
        ({GAP: [5, 0.1, 0.01]}, True),
        ({GAP: [0, 0, 0.3]}, False),
        ({GAP: [0, 0.3, 0]}, False),
        ({GAP: []}, False),
        ({"eval/alignment": [1, 1, 0.95]}, False),
        ({"eval/alignment": [0, 0, 0], "eval/loss": [3, 1, 1]}, True),
    ],
)
def test_it_warns_if_training_advances_and_the_gap_stays_near_zero(changes, warns):
    assert bool(bypass_warnings({}, BYPASSED | changes)) == warns


def test_the_warning_names_only_remedies_that_are_not_in_use():
    (plain,), (narrowed,) = (
        bypass_warnings(settings, BYPASSED)
        for settings in ({}, {"latent.masks.bottleneck": "slots", "latent.blanking.share": 0.5})
    )
    assert all(
        each in plain for each in ("bottleneck=slots", "bottleneck=strict", "blanking", "pause_tokens")
    )
    assert "bottleneck=strict" in narrowed and "=slots" not in narrowed and "blanking" not in narrowed


@pytest.mark.slow
def test_the_figures_are_the_same_on_any_layout_and_a_bypass_is_reported(tmp_path, tiny_qwen):
    config, run = write_project(tmp_path, tiny_qwen), tmp_path / "run"
    rows = [make_row(tmp_path, 20 + number, 1, number % 3) for number in range(13)]
    # The second global batch has only one answer, and takes its donors from the first.
    for row, answer in zip(rows, "abcabbbbcabca", strict=True):
        row["data"][-1]["content"][-1]["text"] += f" No, \\boxed{{{answer}}}."
    write_jsonl(tmp_path / "eval.jsonl", rows)
    short = ["lora.rank=4", "train.max_steps=6", "train.eval_every=3", f"output_dir={run}"]
    output = command(1, "train", config, *short, "latent.alignment_gradient=full")
    own, _, swapped, gap = figures = [read_metrics(run, f"eval/{name}")[-1] for name in SWAP_METRICS]
    assert gap == pytest.approx(swapped - own, abs=1e-5) and abs(gap) > 1e-4

    layout = ["train.micro_batch_size=2", "eval.save_rows=true"]
    again = command(2, "eval", run, "--checkpoint", "last", "--json", *layout)
    scores = json.loads(again[again.index('{\n  "version"') :])
    assert [scores[f"eval/{name}"] for name in SWAP_METRICS] == pytest.approx(figures, abs=1e-5)
    by_row = json.loads((run / "results" / "eval-command-1.json").read_text())["rows"]
    assert [row["swap_gap"] is not None for row in by_row] == [number % 3 > 0 for number in range(13)]

    row_gaps = [row["swap_gap_per_row"] for row in by_row if row["swap_gap"] is not None]
    assert read_metrics(run, GAP)[-1] == pytest.approx(np.mean(row_gaps), abs=1e-4)

    page = write_report([run], None).read_text()
    assert "Swap test" in page and 'data-key="eval/swap_gap"' in page
    assert "The latents are bypassed" in output and "The latents are bypassed" in page
