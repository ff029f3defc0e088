"""The methods' worked examples."""

import math

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from monet_ds.recipes.llada.policy import espo_terms, espo_weights
from monet_ds.recipes.rl.objective import advantages, clipped_surrogate, gaussian_log_probs, k3


@pytest.mark.parametrize(
    ("kind", "expected"),
    [
        ("normalised", [1.4924, -0.4264, -0.4264, -0.6396]),
        ("centred", [0.7, -0.2, -0.2, -0.3]),
        ("leave_one_out", [0.9333, -0.2667, -0.2667, -0.4]),
    ],
)
def test_advantages_leave_out_a_reply_without_a_reward(kind, expected):
    assert advantages(np.array([1, 0.1, 0.1, 0]), kind) == pytest.approx(expected, abs=1e-4)
    assert advantages(np.array([1, 0.1, 0.1, 0, np.nan]), kind) == pytest.approx([*expected, 0], abs=1e-4)
    assert not advantages(np.array([1, np.nan]), kind).any()


def test_vlpos_clip():
    ratios, signs = torch.tensor([1.5, 0.5, 0.5, 1.5, 4]), torch.tensor([1.0, 1, -1, -1, -1])
    losses, is_clipped = clipped_surrogate(ratios.log(), signs, (0.2, 0.3), 3)
    assert losses.tolist() == pytest.approx([-1.3, -0.5, 0.8, 1.5, 3])
    assert is_clipped.tolist() == [True, False, True, False, True]


def test_a_clip_of_zero_keeps_the_gradient_at_the_sampling_weights():
    log_ratios = torch.zeros(2, requires_grad=True)
    clipped_surrogate(log_ratios, torch.tensor([1.0, -1]), (0, 0), None).losses.sum().backward()
    assert log_ratios.grad.tolist() == [-1, 1]


@pytest.mark.parametrize(
    ("mean", "log_prob", "ratio", "gradient"),
    [([0, 0], -0.125, 0.8825, [-0.0265, -0.0353]), ([3, 4], 0, 1, [0, 0])],
)
def test_a_latents_ratio_and_gradient(mean, log_prob, ratio, gradient):
    means = torch.tensor([mean], dtype=torch.float32, requires_grad=True)
    log_probs = gaussian_log_probs(torch.tensor([[3.0, 4]]), means, 10)
    (loss,) = clipped_surrogate(log_probs, torch.ones(1), (0.2, 0.3), 3).losses
    loss.backward()
    assert [log_probs.item(), -loss.item(), *means.grad[0]] == pytest.approx(
        [log_prob, ratio, *gradient], abs=1e-4
    )


def test_k3_and_diffu_grpos_loss():
    current, old = torch.tensor([0.5, 0.25]).log(), torch.tensor([0.25, 0.25]).log()
    assert k3(current, old).tolist() == pytest.approx([0.19315, 0], abs=1e-5)
    losses = clipped_surrogate(current - old, torch.tensor(0.7), (0.5, 0.5), None).losses + 0.04 * k3(
        current, old
    )
    assert losses.mean().item() == pytest.approx(-0.87114, abs=1e-5)


def test_espos_estimate_and_its_expectation():
    log_probs = np.log([0.5, 0.25, 0.5, 0.5])
    estimates = [sum(espo_weights(4, 1, np.random.default_rng(seed))) @ log_probs for seed in range(3000)]
    assert min(abs(each + 4.04336) for each in estimates) < 1e-5
    assert np.mean(estimates) == pytest.approx(-3.46574, abs=0.06)


def test_espos_ratio_and_kl():
    log_ratio, divergence = espo_terms(torch.tensor(-1.0), torch.tensor(-1.4), torch.tensor(-1.4), 4)
    assert (math.exp(log_ratio), float(divergence)) == pytest.approx((1.10517, 0.02), abs=1e-5)


@given(length=st.integers(1, 20), draws=st.integers(1, 3), seed=st.integers(0, 99))
def test_each_draw_masks_every_position_once(length, draws, seed):
    copies = list(espo_weights(length, draws, np.random.default_rng(seed)))
    assert (np.count_nonzero(copies, axis=0) == draws).all()
