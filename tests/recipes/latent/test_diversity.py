import pytest
import torch

from monet_ds.recipes.latent import diversity
from monet_ds.recipes.latent.diversity import CollapseWatch, measure_diversity

ORTHOGONAL = torch.eye(12, 16).view(4, 3, 16)
ALL_ALIKE = torch.ones(9, 3, 16)
ALIKE_IN_EVERY_ROW = ORTHOGONAL[:1].expand(4, 3, 16)


@pytest.mark.parametrize(
    ("latents", "expected", "has_collapsed"),
    [
        (5 * ORTHOGONAL, (12, 0, 0), False),
        (ALL_ALIKE, (1, 1, 1), True),
        (ALIKE_IN_EVERY_ROW, (3, 3 / 11, 1), True),
    ],
)
def test_rank_and_cosines(latents, expected, has_collapsed):
    measured = measure_diversity(latents)
    assert measured == pytest.approx(expected, abs=1e-4)
    assert measured.has_collapsed == has_collapsed


def test_one_block_or_latents_that_are_not_finite_have_none():
    assert measure_diversity(ORTHOGONAL[:1]) is None
    assert measure_diversity(ORTHOGONAL / 0) is None


def test_the_warning_comes_once_for_each_stretch_of_collapse(monkeypatch):
    said, watch, counts = [], CollapseWatch(), []
    monkeypatch.setattr(diversity, "say", said.append)
    for latents, steps in (
        (ALL_ALIKE, 9),
        (ORTHOGONAL, 1),
        (ALL_ALIKE, 25),
        (ORTHOGONAL, 1),
        (ALL_ALIKE, 10),
    ):
        for _ in range(steps):
            watch.note(measure_diversity(latents))
        counts.append(len(said))
    assert counts == [0, 0, 1, 1, 2]
    assert "effective rank 1.0, pairwise cosine 1.000" in said[0]
