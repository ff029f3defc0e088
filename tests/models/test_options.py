"""`train.liger` and `train.attention`."""

import inspect

import pytest
import torch

from monet_ds.errors import UserError
from monet_ds.models import options
from monet_ds.models.loading import Placement
from monet_ds.models.resident import resident_twin
from monet_ds.recipes.registry import build_recipe
from tests.models.test_trainable import disturb
from tests.support.checkpoints import make_config
from tests.support.liger import liger_in_the_interpreter
from tests.support.numerics import DEVICE, assert_near, random_tensor

GPU = torch.device("cuda")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("recipe", "family"), [("llada", "tiny_llada"), ("latent", "tiny_qwen"), ("latent", "tiny_qwen25")]
)
def test_ligers_kernels_change_only_rounding_and_only_their_own_model(tmp_path, recipe, family, request):
    rope = pytest.importorskip("liger_kernel.transformers").liger_rotary_pos_emb
    checkpoint = request.getfixturevalue(family)

    def run(*overrides):
        torch.manual_seed(0)
        config = make_config(tmp_path, recipe, checkpoint, "lora={}", *overrides)
        model = build_recipe(config).build_model(Placement(torch.float32, DEVICE))
        disturb(model)
        decoder = getattr(model, "student", model).pretrained.get_decoder()
        inputs = random_tensor(2, 5, 32, seed=0).requires_grad_()
        states = decoder(inputs_embeds=inputs).last_hidden_state
        assert torch.equal(resident_twin(decoder)(inputs_embeds=inputs).last_hidden_state, states)
        leaves = [inputs, *(each for each in decoder.parameters() if each.requires_grad)]
        grads = torch.autograd.grad(states, leaves, random_tensor(*states.shape, seed=1))
        rotation = inspect.unwrap(decoder.layers[0].self_attn.forward).__globals__["apply_rotary_pos_emb"]
        return states, torch.cat([grad.flatten() for grad in grads]), rotation

    with liger_in_the_interpreter():
        fused, plain = run("train.liger=true"), run()
    assert_near(fused[0], plain[0], 1e-5)
    assert_near(fused[1], plain[1], 1e-5)
    assert "Liger" in fused[0].grad_fn.name()
    assert fused[2] is rope and plain[2] is not rope


def test_a_cpu_says_which_options_it_leaves_unused(tmp_path, tiny_qwen):
    config = make_config(tmp_path, "latent", tiny_qwen, "train.attention=flex", "train.liger=true")
    notes = options.unused_options(config, torch.device("cpu"))
    assert [note.split()[0] for note in notes] == ["train.attention=flex", "train.liger"]
    assert options.unused_options(config, GPU) == []


def test_options_that_cannot_work_are_refused(tmp_path, tiny_llada, monkeypatch):
    with pytest.raises(UserError, match="flex is for the masks of recipe: latent"):
        make_config(tmp_path, "llada", tiny_llada, "train.attention=flex")
    flash = make_config(tmp_path, "llada", tiny_llada, "train.attention=flash")
    with pytest.raises(UserError, match=r"needs train\.precision=bf16"):
        options.check_options(flash, GPU, torch.float32)
    monkeypatch.setattr(options, "find_spec", lambda name: None)
    with pytest.raises(UserError, match=r"monet-ds\[liger\]"):
        options.check_options(
            make_config(tmp_path, "llada", tiny_llada, "train.liger=true"), GPU, torch.bfloat16
        )
