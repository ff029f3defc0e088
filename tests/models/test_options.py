"""`train.liger` and `train.attention`."""

import inspect
import json
from contextlib import suppress
from importlib.util import find_spec

import numpy as np
import pytest
import torch

from monet_ds.config.loader import load_config
from monet_ds.data.tensors import to_device
from monet_ds.engine.recipe import Backprop
from monet_ds.errors import UserError
from monet_ds.models import options
from monet_ds.models.loading import Placement
from monet_ds.models.resident import resident_twin
from monet_ds.presets.catalogue import write_preset
from monet_ds.recipes.registry import build_recipe, find_schema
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
        with resident_twin(decoder) as twin:
            assert torch.equal(twin(inputs_embeds=inputs).last_hidden_state, states)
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


@pytest.mark.slow
@pytest.mark.parametrize(
    ("preset", "option"),
    [
        ("tiny-latent", "train.liger=true"),
        ("tiny-latent", "train.attention=flex"),
        *((preset, "train.attention=flash") for preset in ("tiny-latent", "tiny-llada", "tiny-flexmdm")),
    ],
)
def test_an_option_changes_a_recipes_gradients_only_by_rounding(tmp_path, preset, option):
    is_flash = "flash" in option
    if "attention" in option and DEVICE.type != "cuda":
        pytest.skip("it needs a GPU")
    if not find_spec("liger_kernel") if "liger" in option else is_flash and not has_flash():
        pytest.skip("its package is not installed")
    path = write_preset(preset, tmp_path)
    rows = list(map(json.loads, (tmp_path / "data" / "train.jsonl").read_text().splitlines()))
    rows.sort(key=lambda row: len(str(row)))
    rows = [rows[0], rows[-1]] if DEVICE.type == "cuda" else rows[:1]  # the interpreter is slow

    def gradients(*overrides):
        torch.manual_seed(0)
        shorter = ["latent.size=1", "latent.alignment_weight=0"] * (preset == "tiny-latent")
        recipe = build_recipe(load_config(path, [*shorter, *overrides], find_schema))
        dtype = torch.bfloat16 if is_flash else torch.float32
        model = recipe.build_model(Placement(dtype, DEVICE)).to(dtype).train()
        samples = [recipe.reader.decode(row, np.random.default_rng(0)) for row in rows]
        batch = to_device(recipe.reader.collate(samples), DEVICE)
        loss = recipe.loss(model, batch, Backprop(recipe.term_weights, None, 1, 1))
        (sum(loss.sums.values()) if loss.objective is None else loss.objective).backward()
        return torch.cat([each.grad.flatten() for each in model.parameters() if each.grad is not None])

    with liger_in_the_interpreter():
        assert_near(gradients(option), gradients(), 5e-2 if is_flash else 1e-4)


def has_flash():
    with suppress(UserError):
        return bool(options.flash_implementation())
    return False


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
        options.check_options(flash, None, GPU, torch.float32)
    monkeypatch.setattr(options, "find_spec", lambda name: None)
    with pytest.raises(UserError, match=r"monet-ds\[liger\]"):
        options.check_options(
            make_config(tmp_path, "llada", tiny_llada, "train.liger=true"), None, GPU, torch.bfloat16
        )
