"""Under a bottleneck, the question's image reaches the answer through the slots and by no other way."""

import shutil
from dataclasses import replace

import numpy as np
import pytest
import torch

from monet_ds.recipes.latent.decoder import Decoder, Reply
from monet_ds.recipes.latent.objective import replayed_spans
from tests.recipes.latent.scenarios import make_row, write_project
from tests.support.launching import read_metrics
from tests.support.ranks import command, failure
from tests.support.recipes import build, step_gradient

pytestmark = pytest.mark.slow


def set_up(folder, model, bottleneck, stage=3):
    keys = [
        f"stage={stage}",
        f"masks.bottleneck={bottleneck}",
        "size=3",
        "alignment_weight=0",
        "train_vision=true",
    ]
    decoding = ["generate.max_tokens=4", "generate.force_latents=true"]
    return build(folder, "latent", model, *(f"latent.{key}" for key in keys), *decoding)


def at_keys_and_values(model, change):
    for layer in model.decoder.layers:
        for projection in (layer.self_attn.k_proj, layer.self_attn.v_proj):
            projection.register_forward_hook(lambda module, inputs, output: change(output))


def image_gradient(folder, model, bottleneck, stage, detaches):
    """Of the question's pixels, which reach the decoder's input and each DeepStack level."""
    recipe, model = set_up(folder, model, bottleneck, stage)
    assert len(model.tower.deepstack_merger_list) == 2
    batch = recipe.reader.collate([recipe.reader.decode(make_row(folder, 0, 1, 2), None)])
    patches = batch.images.patches.requires_grad_()
    (layout,), replayed = batch.layouts, replayed_spans(batch)
    is_slot = torch.cat([layout.block, layout.block[replayed.columns]])[None, :, None] > 0

    def detached_at_slots(output):
        is_main_pass = output.shape[1] == is_slot.shape[1]
        return torch.where(is_slot, output.detach(), output) if is_main_pass else output

    if "attention" in detaches:
        at_keys_and_values(model, detached_at_slots)
    if "outputs" in detaches:
        model.decoder.norm.register_forward_hook(lambda module, inputs, output: detached_at_slots(output))
    step_gradient(recipe, model, [batch])
    return patches.grad[: int(batch.images.grids[0].prod())].abs().max()


@pytest.mark.parametrize("stage", [2, 3])
@pytest.mark.parametrize(
    ("bottleneck", "detaches", "has_gradient"),
    [
        ("none", ["attention", "outputs"], True),
        ("slots", ["attention", "outputs"], False),
        ("slots", ["outputs"], True),
        ("strict", [], True),
        ("strict", ["attention", "outputs"], False),
    ],
)
def test_with_the_slots_detached_the_image_gets_no_gradient(
    tmp_path, tiny_qwen, stage, bottleneck, detaches, has_gradient
):
    assert (image_gradient(tmp_path, tiny_qwen, bottleneck, stage, detaches) > 0) == has_gradient


@pytest.mark.parametrize(
    ("bottleneck", "cuts_slots", "is_blind"),
    [("none", True, False), ("slots", False, False), ("slots", True, True), ("strict", False, True)],
)
def test_with_given_latents_nothing_of_the_image_is_left_in_decoding(
    tmp_path, tiny_qwen, bottleneck, cuts_slots, is_blind
):
    recipe, model = set_up(tmp_path, tiny_qwen, bottleneck)
    generator, student, fed, logits = recipe.build_generator(tmp_path), model.student, [], []
    layouts, images = generator.collate([generator.load(make_row(tmp_path, 0, 1, 0))])
    model.decoder.embed_tokens.register_forward_pre_hook(lambda module, inputs: fed.append(inputs[0]))
    student.pretrained.lm_head.register_forward_hook(
        lambda module, inputs, output: logits.append(output.clone())
    )
    if cuts_slots:
        at_keys_and_values(
            model, lambda output: output * (fed[-1] != recipe.reader.row_tokenizer.ids.slot).all()
        )
    for patches in (images.patches, -images.patches):
        reply = Reply(np.random.default_rng(0), torch.ones(1, 3, 32))
        decoder = Decoder(student, recipe.reader.row_tokenizer, recipe.config, recipe.reader.masks)
        decoder.continue_prompts(layouts, replace(images, patches=patches), [reply])
    assert torch.equal(torch.cat(logits[:4]), torch.cat(logits[4:])) == is_blind


def test_the_rollouts_cache_leaves_the_first_latent_blind(tmp_path, tiny_qwen):
    recipe, model = set_up(tmp_path, tiny_qwen, "slots")
    batch = recipe.reader.collate([recipe.reader.decode(make_row(tmp_path, 0, 2, 1), None)])
    other = replace(batch, images=replace(batch.images, patches=-batch.images.patches))
    first, second = (recipe.prepare_step(model, [each], None)[0].latents for each in (batch, other))
    assert (first == second).all(1).tolist() == [True, False, False]


@pytest.mark.parametrize(
    ("images", "blocks", "opening", "noted"),
    [(1, 1, "", []), (0, 1, "I see.", []), (1, 0, "", ["a question's"]), (1, 1, "I see.", ["text before"])],
)
def test_what_cannot_see_the_image_is_noted(tmp_path, tiny_qwen, images, blocks, opening, noted):
    row = make_row(tmp_path, 0, images, blocks)
    first = row["data"][-1]["content"][0]
    first["text"] = first["text"].replace("I enlarge it.", opening)
    notes = set_up(tmp_path, tiny_qwen, "slots")[0].reader.measure(row).notes
    assert [" ".join(note.split()[:2]) for note in notes if "bottleneck" in note] == noted


def test_no_command_moves_or_drops_the_mask_in_silence(tmp_path, tiny_qwen):
    config, run = write_project(tmp_path, tiny_qwen), tmp_path / "run"
    plain = ["latent.alignment_weight=0", "lora.rank=2", "schedule.decay=constant", "train.eval_every=1"]
    train = ["train", config, *plain, "latent.masks.bottleneck=slots", "optimizer.lr=0", "eval.patience=1"]
    lifted = [*train, f"output_dir={run}", "latent.lift_bottleneck_after=0.5"]
    # No score improves, yet patience and the best step count only from the lift on.
    assert "lifted from step 3" in command(1, *lifted, "train.max_steps=4")
    assert read_metrics(run, "best/step") == [3, 3]
    assert "reshapes its schedule" in failure(2, 1, *lifted, "train.max_steps=12")

    kept = tmp_path / "kept"
    command(1, *train, f"output_dir={kept}", "train.max_steps=1", "data.eval=null", "eval.patience=null")
    export = ["export", config, tmp_path / "out", *plain, f"output_dir={kept}"]
    assert "latent.masks.bottleneck was" in failure(2, 1, *export)
    restart = ["train", config, *plain, "train.max_steps=1", "data.eval=null", f"pretrained.path={kept}"]
    assert "bottleneck=slots, which is now none" in command(1, *restart, f"output_dir={tmp_path}/next")
    shutil.rmtree(kept / "checkpoints")
    assert "bottleneck=slots, which is now none" in failure(2, 1, *export)
