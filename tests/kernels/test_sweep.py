"""The loss with no matrix to train, which sweeps the vocabulary in slabs."""

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st

from monet_kernels import masked_diffusion_loss
from monet_kernels.loss import sweep
from tests.kernels.test_loss import check, problem, reference
from tests.support.numerics import BACKENDS, DEVICE, DTYPES, ROUNDING, assert_near, random_tensor

pytestmark = pytest.mark.parametrize("backend", BACKENDS)


@pytest.fixture
def small_slabs(monkeypatch):
    """Two chunks of rows and three slabs for `problem`."""
    monkeypatch.setattr(sweep, "SLABS", dict.fromkeys(sweep.SLABS, (7, 48)))


def check_frozen(hidden, head, targets, weights, backend, upstream=0.37):
    head = head.detach()
    check(
        [hidden],
        lambda h: masked_diffusion_loss(h, head, targets, weights, backend=backend),
        lambda h: reference(h @ head.double().T, targets, weights),
        upstream,
    )


def with_bias(hidden, head, bias):
    """One more feature, which adds `bias` to every row's logits."""
    hidden = F.pad(hidden.detach(), (0, 1), value=1).requires_grad_()
    return hidden, torch.cat([head.detach(), bias.to(head)[:, None]], 1)


@pytest.mark.parametrize(
    "dtype", [DTYPES[0], *(pytest.param(each, marks=pytest.mark.slow) for each in DTYPES[1:])]
)
def test_values_and_gradients_over_several_slabs(backend, dtype, small_slabs):
    check_frozen(*problem(dtype=dtype), backend)


@pytest.mark.slow
@settings(max_examples=10)
@given(rows=st.integers(2, 40), width=st.integers(2, 70), vocab=st.integers(2, 300), seed=st.integers(0, 99))
def test_any_shape(backend, rows, width, vocab, seed):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(sweep, "SLABS", dict.fromkeys(sweep.SLABS, (16, 128)))
        check_frozen(*problem((rows,), width, vocab, seed=seed), backend)


@pytest.mark.slow
@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("step", [6, -60, 100])
def test_logits_that_step_up_or_down_between_slabs(backend, dtype, step, small_slabs):
    """Only in some rows, and with an adapter, whose sums must follow the shift too."""
    hidden, head, targets, weights = problem(dtype=dtype)
    hidden, head = with_bias(hidden, head, torch.arange(131) // 48 * step)
    hidden.detach()[:, ::2, -1] = 0
    reduced = random_tensor(2, 9, 5, seed=5, dtype=dtype).requires_grad_()
    expansion = random_tensor(131, 5, seed=6, dtype=dtype)
    check(
        [hidden, reduced],
        lambda h, v: masked_diffusion_loss(h, head, targets, weights, (v, expansion), backend=backend),
        lambda h, v: reference(h @ head.double().T + v @ expansion.double().T, targets, weights),
        rounding=2e-5 if dtype == torch.float32 else None,  # of logits near 200
    )


@pytest.mark.slow
@pytest.mark.parametrize("levels", [(-120, -120, -120), (-30, -30, -30), (-30, 30, 95)])
def test_logits_far_from_zero(backend, levels, small_slabs):
    hidden, head, targets, weights = problem()
    hidden, head = with_bias(hidden, head, torch.tensor(levels).repeat_interleave(48)[:131])
    check(
        [hidden],
        lambda h: masked_diffusion_loss(h, head, targets, weights, backend=backend),
        lambda h: reference(h @ head.double().T, targets, weights),
        rounding=2e-5,
    )


def test_an_infinite_target_logit_gives_no_finite_loss(backend):
    hidden, head, targets, weights = problem((1,))
    hidden, head = hidden.detach().abs(), head.detach()
    head[0, 0] = torch.inf
    assert masked_diffusion_loss(hidden, head, 0 * targets, weights + 1, backend=backend).isnan()


@pytest.mark.slow
@pytest.mark.parametrize("dtype", DTYPES)
def test_a_peak_late_in_a_wide_slab(backend, dtype):
    hidden, head, targets, weights = problem((4,), vocab=9001, dtype=dtype)
    check_frozen(*with_bias(hidden, head, 100 * (torch.arange(9001) == 8500)), targets, weights, backend)


@pytest.mark.slow
def test_fp16_keeps_the_many_terms_far_below_the_peak(backend):
    """Each is 2e-8 of the peak, which is less than half of fp16's smallest number."""
    hidden, head = torch.zeros(1, 2), torch.zeros(9001, 2)
    hidden[0, 0], head[0, 0], head[2:, 1] = 1, 17.75, 1
    hidden, head = (each.to(DEVICE, torch.float16) for each in (hidden, head))
    targets, weights = torch.tensor([1], device=DEVICE), torch.ones(1, device=DEVICE)
    masked_diffusion_loss(hidden.requires_grad_(), head, targets, weights, backend=backend).backward()
    assert hidden.grad[0, 1].item() == pytest.approx(
        (hidden.double() @ head.double().T).softmax(1)[0, 2:].sum().item(), rel=5e-3
    )


@pytest.mark.slow
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_nearly_certain_rows_keep_their_digits(backend, dtype, small_slabs):
    hidden, head, _, weights = problem(dtype=dtype)
    hidden, head = with_bias(hidden, head * 0.1, 20 * (torch.arange(131) == 70))
    targets = torch.full_like(weights, 70, dtype=torch.int64)
    exact = hidden.detach().double().requires_grad_()
    expected = reference(exact @ head.double().T, targets, weights)
    loss = masked_diffusion_loss(hidden, head, targets, weights, backend=backend)
    assert 0 < expected < 1e-4
    assert_near(loss, expected, 3e-5)
    grads = torch.autograd.grad(loss + expected, [hidden, exact])
    assert_near(*grads, max(3e-5, ROUNDING[dtype]))


def test_a_vocabulary_of_one(backend):
    hidden, head, targets, weights = problem(vocab=1)
    loss = masked_diffusion_loss(hidden, head.detach(), targets, weights, backend=backend)
    assert loss == 0
    assert not torch.autograd.grad(loss, hidden)[0].any()


@pytest.mark.slow
def test_a_slab_of_forbidden_words(backend, small_slabs):
    hidden, head, targets, weights = problem()
    forbidden = torch.zeros(131, 1, device=DEVICE).index_fill_(0, torch.arange(50, device=DEVICE), -torch.inf)
    head, targets, ones = head.detach(), targets.clamp(min=50), hidden.new_ones(2, 9, 1)
    check(
        [hidden],
        lambda h: masked_diffusion_loss(h, head, targets, weights, (ones, forbidden), backend=backend),
        lambda h: reference(h @ head.double().T + forbidden.T, targets, weights),
    )


@pytest.mark.slow
def test_only_the_adapter_needs_a_gradient(backend, small_slabs):
    hidden, head, targets, weights = (each.detach() for each in problem())
    reduced, expansion = random_tensor(2, 9, 5, seed=5).requires_grad_(), random_tensor(131, 5, seed=6)
    check(
        [reduced],
        lambda v: masked_diffusion_loss(hidden, head, targets, weights, (v, expansion), backend=backend),
        lambda v: reference(hidden.double() @ head.double().T + v @ expansion.double().T, targets, weights),
    )


@pytest.mark.slow
def test_a_strided_head_and_tiny_fp16_weights(backend, small_slabs):
    hidden, head, targets, weights = problem(dtype=torch.float16)
    check_frozen(hidden, head.T.contiguous().T, targets, weights * 1e-8, backend, upstream=2.0**26)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_a_nan_shows_in_a_weighted_row_and_not_in_a_listed_one_of_weight_zero(backend, small_slabs):
    hidden, head, targets, weights = (each.detach() for each in problem())

    def results(hidden, head, rows):
        loss = masked_diffusion_loss(
            hidden.requires_grad_(), head, targets, weights, rows=rows, backend=backend
        )
        return loss, *torch.autograd.grad(loss, hidden)

    poisoned = hidden.masked_fill((weights == 0)[..., None], torch.nan)
    for found, wanted in zip(
        results(poisoned, head, torch.arange(18)), results(hidden, head, None), strict=True
    ):
        assert_near(found, wanted, 1e-6)
    head[min(set(range(60, 131)) - set(targets.flatten().tolist())), 0] = torch.nan
    assert all(each.isnan().any() for each in results(hidden, head, None))
