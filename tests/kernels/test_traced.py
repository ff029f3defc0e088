"""The ops under torch.compile."""

import pytest
import torch
from torch._dynamo.testing import CompileCounterWithBackend

from monet_kernels import adaptive_latent_pool, latent_alignment_loss, masked_diffusion_loss
from monet_kernels.align.traced import traced_alignment
from monet_kernels.loss.traced import traced_loss
from monet_kernels.pool.traced import traced_pool
from tests.kernels.test_loss import problem
from tests.support.numerics import BACKENDS, assert_near, random_tensor

pytestmark = pytest.mark.slow


@pytest.fixture(autouse=True)
def fresh_compiler():
    torch.compiler.reset()


def compare(function, compiled, *arguments):
    leaves = [each for each in torch.utils._pytree.tree_leaves(arguments) if each.requires_grad]
    values = function(*arguments), compiled(*arguments)
    eager, traced = ([value, *torch.autograd.grad(value * 0.37, leaves)] for value in values)
    for found, wanted in zip(traced, eager, strict=True):
        assert found.dtype == wanted.dtype
        assert_near(found, wanted, 1e-6 if found.dtype == torch.float32 else 2**-7)


def all_three(backend):
    def objective(layers, head, targets, weights, index, offsets, wanted):
        pooled = adaptive_latent_pool(layers, index, offsets, 2, backend)
        aligned = latent_alignment_loss(layers, index, wanted, wanted[0, :, 0].abs(), backend)
        loss = masked_diffusion_loss(layers[-1], head, targets, weights, backend=backend)
        return pooled.square().sum() + 7 * aligned + loss

    return objective


def arguments_for(tokens, aligned, stacked=False):
    _, head, targets, weights = problem((tokens,), seed=tokens)
    layers = random_tensor(3, tokens, 24, seed=3)
    layers = (
        layers.requires_grad_()
        if stacked
        else [each.clone().requires_grad_(number > 0) for number, each in enumerate(layers)]
    )
    index, offsets = torch.arange(aligned).flip(0) + 1, torch.tensor([0, 1, aligned])
    return layers, head.detach(), targets, weights, index, offsets, random_tensor(3, aligned, 24, seed=4)


@pytest.mark.parametrize(("backend", "stacked"), [("torch", True), ("triton", False)])
def test_one_graph_serves_every_length_and_mask(backend, stacked):
    objective, counter = all_three(backend), CompileCounterWithBackend("aot_eager")
    compiled = torch.compile(objective, fullgraph=True, dynamic=True, backend=counter)
    for tokens, aligned in ((11, 5), (17, 8)):
        compare(objective, compiled, *arguments_for(tokens, aligned, stacked))
    assert counter.frame_count == 1


@pytest.mark.parametrize("backend", BACKENDS)
def test_a_trained_head_an_adapter_and_given_rows(backend):
    def objective(hidden, head, targets, weights, lora, rows):
        return masked_diffusion_loss(hidden, head, targets, weights, lora, rows, backend)

    hidden, head, targets, weights = problem(dtype=torch.bfloat16)
    lora = tuple(
        random_tensor(*shape, 5, seed=5, dtype=head.dtype).requires_grad_() for shape in ((2, 9), (131,))
    )
    compiled = torch.compile(objective, fullgraph=True, backend="aot_eager")
    rows = weights.flatten().nonzero().flatten()
    compare(objective, compiled, hidden, head, targets, weights.requires_grad_(), lora, rows)


def test_values_are_checked_when_the_graph_runs():
    compiled = torch.compile(all_three("torch"), fullgraph=True, backend="eager")
    layers, head, targets, weights, index, offsets, wanted = arguments_for(11, 5)
    for changed, message in (
        ((targets + 131, weights, index, offsets), "outside the vocabulary"),
        ((targets, weights, index * 0, offsets), "must be distinct"),
        ((targets, weights, index, offsets + 1), "offsets must run from 0"),
    ):
        with pytest.raises(ValueError, match=message):
            compiled(layers, head, *changed, wanted)


@pytest.mark.parametrize("backend", BACKENDS)
def test_the_fakes_describe_the_real_results(backend):
    layers, head, targets, weights, index, offsets, wanted = arguments_for(11, 5)
    for op, arguments in (
        (traced_pool, (layers, index, offsets, 2)),
        (traced_alignment, (layers, index, wanted, weights[:5])),
        (traced_loss, ([layers[1], head], targets, weights, None, [True, False])),
        (traced_loss, ([layers[1], head], targets, weights, None, [True, True])),
        (traced_loss, ([layers[1], head], targets, weights * 0, None, [True, True])),
    ):
        checks = ("test_schema", "test_faketensor")
        assert set(torch.library.opcheck(op, (*arguments, backend), test_utils=checks).values()) == {
            "SUCCESS"
        }


def test_each_positions_own_loss_is_traced_too():
    arguments, (eager, traced) = problem(), random_tensor(2, 18, seed=0).clone()
    masked_diffusion_loss(*arguments, token_losses=eager)
    torch.compile(masked_diffusion_loss, backend="aot_eager", fullgraph=True)(*arguments, token_losses=traced)
    assert traced.equal(eager) and eager[0] == 0
