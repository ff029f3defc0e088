import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from monet_kernels import token_log_probs
from monet_kernels.loss import sweep, whole_rows
from tests.support.numerics import (
    BACKENDS,
    DEVICE,
    DTYPES,
    ROUNDING,
    as_float64_leaf,
    assert_near,
    random_tensor,
)

pytestmark = pytest.mark.parametrize("backend", BACKENDS)


def check(backend, shape, vocab, trained, temperature, suppressed, dtype=torch.float32):
    """`trained` indexes the hidden states, the head, and the adapter's two factors."""
    shapes = [(*shape, 24), (vocab, 24), (*shape, 3), (vocab, 3)]
    leaves = [random_tensor(*each, seed=n, dtype=dtype, scale=0.5) for n, each in enumerate(shapes)]
    hidden, head, v, b = doubles = [as_float64_leaf(leaf) for leaf in leaves]
    allowed = torch.tensor(sorted(set(range(vocab)) - set(suppressed)))
    targets = allowed[torch.randint(len(allowed), shape, generator=torch.Generator().manual_seed(0))].to(
        DEVICE
    )
    logits = (hidden @ head.T + v @ b.T) / temperature
    logits[..., list(suppressed)] = -torch.inf
    expected = logits.log_softmax(-1).gather(-1, targets[..., None])[..., 0]

    wanted = [leaves[number].requires_grad_() for number in trained]
    found = token_log_probs(
        *leaves[:2], targets, leaves[2:], backend, temperature=temperature, suppressed=suppressed
    )
    assert found.dtype == torch.float32
    assert_near(found, expected, 2e-6)
    upstream = random_tensor(*shape, seed=9) * (torch.arange(shape[-1], device=DEVICE) != 1)
    exact = torch.autograd.grad(expected, [doubles[number] for number in trained], upstream.double())
    for grad, right in zip(torch.autograd.grad(found, wanted, upstream), exact, strict=True):
        assert_near(grad, right, max(1.5 * ROUNDING[dtype], 3e-6))


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("trained", [[0, 2], [0, 1], [2, 3]])
def test_values_and_gradients_over_several_chunks_and_slabs(backend, dtype, trained, monkeypatch):
    monkeypatch.setattr(whole_rows, "CHUNK_BYTES", dict.fromkeys(whole_rows.CHUNK_BYTES, 3 * 4 * 150))
    monkeypatch.setattr(sweep, "SLABS", dict.fromkeys(sweep.SLABS, (3, 64)))
    check(backend, (2, 4), 150, trained, 0.7, [*range(64), 70, 149], dtype)  # The first slab holds nothing.


@pytest.mark.slow
@given(
    rows=st.integers(1, 9),
    vocab=st.integers(20, 200),
    trains_head=st.booleans(),
    temperature=st.floats(0.3, 2),
    suppressed=st.sets(st.integers(0, 19), max_size=9),
)
def test_any_shape_and_sampling(backend, rows, vocab, trains_head, temperature, suppressed):
    check(backend, (rows,), vocab, [0, 1 + trains_head], temperature, suppressed)


def test_no_rows_give_zero_gradients(backend):
    hidden, head = (random_tensor(rows, 8, seed=0).requires_grad_() for rows in (0, 20))
    token_log_probs(
        hidden, head, torch.zeros(0, dtype=torch.long, device=DEVICE), backend=backend
    ).sum().backward()
    assert hidden.grad.shape == (0, 8) and not head.grad.any()


@pytest.mark.parametrize("options", [{"temperature": 0}, {"suppressed": [20]}])
def test_impossible_sampling_is_refused(backend, options):
    targets = torch.zeros(1, dtype=torch.long, device=DEVICE)
    with pytest.raises(ValueError, match=next(iter(options))):
        token_log_probs(
            random_tensor(1, 8, seed=0), random_tensor(20, 8, seed=0), targets, backend=backend, **options
        )
