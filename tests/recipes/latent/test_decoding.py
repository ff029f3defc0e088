"""Decoding, against the training rollout and against stock Transformers."""

import json
import shutil
from functools import partial

import huggingface_hub
import numpy as np
import pytest
import torch
import transformers
from safetensors.torch import load_file

from monet_ds.config.stored_runs import CheckpointSelector
from monet_ds.generation.generator import Completion
from monet_ds.models.loading import Placement
from monet_ds.models.multimodal import merge_images
from monet_ds.recipes.latent.batch import stack_sequences
from monet_ds.recipes.latent.decoder import Decoder, Reply, Sampler
from monet_ds.recipes.latent.layout import lay_out
from monet_ds.recipes.latent.rollout import Rollout
from monet_ds.recipes.latent.tokens import LATENT_TOKENS
from monet_ds.recipes.registry import build_recipe, find_schema
from monet_ds.recipes.saved_models import load_for_decoding
from monet_ds.utils.errors import UserError
from tests.recipes.latent import naive
from tests.recipes.latent.scenarios import load_whole, make_row, write_project
from tests.support.checkpoints import TEXTS
from tests.support.numerics import assert_near
from tests.support.qwen2_5_vl import write_qwen2_5_vl
from tests.support.ranks import command, failure
from tests.support.streams import write_jsonl


@pytest.fixture(scope="module")
def released(tmp_path_factory):
    """As Monet's authors published theirs: a folder for each stage."""
    folder = tmp_path_factory.mktemp("Monet-SFT") / "stage3"
    write_qwen2_5_vl(folder, TEXTS, width=32, more_tokens=LATENT_TOKENS)
    return folder


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("questions")


@pytest.fixture(scope="module")
def rows(folder):
    return [make_row(folder, number, images, 0) for number, images in enumerate((1, 0, 2))]


class Decoding:
    def __init__(self, model, folder, *overrides, eagerness=0):
        """`eagerness` is added to the logit of the token that opens a block."""
        self.config, _ = load_for_decoding(
            CheckpointSelector(model), ["generate.max_tokens=8", *overrides], find_schema
        )
        recipe = build_recipe(self.config)
        self.row_tokenizer, self.generator = recipe.reader.row_tokenizer, recipe.build_generator(folder)
        self.model = recipe.build_model(Placement(torch.float32, torch.device("cpu"))).student
        self.ids = self.row_tokenizer.ids
        head = self.model.pretrained.lm_head
        head.bias = torch.nn.Parameter(
            eagerness * (torch.arange(head.out_features) == self.ids.block_start).float()
        )

    def reply(self, rows, substitutes=None, first=0):
        replies = [Reply(np.random.default_rng(first + number), substitutes) for number in range(len(rows))]
        layouts, images = self.generator.collate(list(map(self.generator.load, rows)))
        decoder = Decoder(self.model, self.row_tokenizer, self.config, self.config.latent.masks)
        decoder.continue_prompts(layouts, images, replies)
        return replies

    @torch.no_grad()
    def training_latents(self, row, reply, size):
        """With the reply as a stage 3 row's answer."""
        (asked, pictures), ids = self.generator.load(row), self.ids
        prompt = asked.token_ids.tolist()
        compact = [
            token
            for before, token in zip([0, *prompt], prompt, strict=False)
            if not before == token == ids.image_pad
        ]
        factor = self.row_tokenizer.image_rules[0]
        grids = [(each.height // factor, each.width // factor) for each in pictures]
        layout = lay_out(compact + reply.token_ids, grids, ids, 3, size)
        sequences, pretrained = (
            stack_sequences([layout], self.config.latent.masks),
            self.model.pretrained,
        )
        features = self.model.plan.backbone.encode_images(
            self.model.tower, self.row_tokenizer.pixels([pictures])
        )
        inputs = merge_images(
            self.model.embed(sequences.token_ids), sequences.positions, sequences.is_image, features
        )
        return Rollout(pretrained.model.language_model, inputs, sequences, self.config, lockstep=False).fill()


@pytest.mark.parametrize(
    ("family", "masks"),
    [
        ("tiny_qwen", "{}"),
        ("released", "{}"),
        ("tiny_qwen", "{hide_slots: true, hide_question_images: true}"),
        ("tiny_qwen", "{bottleneck: slots}"),
        ("tiny_qwen", "{bottleneck: strict}"),
    ],
)
@pytest.mark.slow
def test_a_batchs_latents_are_those_of_the_training_rollout(folder, rows, family, masks, request):
    options = ["generate.latent_size=3", "generate.temperature=1", f"latent.masks={masks}"]
    decoding = Decoding(request.getfixturevalue(family), folder, *options, eagerness=5.5)
    replies, ids = decoding.reply(rows), decoding.ids
    blocks = [reply.token_ids.count(ids.block_start) for reply in replies]
    assert max(blocks) > 1 and len(set(blocks)) > 1, "the rows should part ways"
    for number, (row, reply) in enumerate(zip(rows, replies, strict=True)):
        following = [
            reply.token_ids[place + 1]
            for place, token in enumerate(reply.token_ids)
            if token == ids.block_start
        ]
        assert following == [ids.block_end] * reply.token_ids.count(ids.block_end)
        assert decoding.reply([row], first=number)[0].token_ids == reply.token_ids
        if reply.latents:
            assert_near(torch.stack(reply.latents), decoding.training_latents(row, reply, 3), 1e-5)


@pytest.mark.parametrize("mode", ["masks.bottleneck=slots", "masks.bottleneck=strict", "pause_tokens=true"])
@pytest.mark.slow
def test_a_batchs_logits_are_those_of_the_naive_scoring_pass(folder, rows, tiny_qwen, mode):
    decoding = Decoding(
        tiny_qwen, folder, "latent.size=3", "generate.temperature=1", f"latent.{mode}", eagerness=5.5
    )
    model, settings, ids = decoding.model.pretrained, decoding.config.latent, decoding.ids
    processor = transformers.AutoProcessor.from_pretrained(tiny_qwen)
    processor.tokenizer.add_tokens(list(LATENT_TOKENS), special_tokens=True)
    chosen_from = []
    model.lm_head.register_forward_pre_hook(lambda _, inputs: chosen_from.extend(inputs[0]))
    replies = decoding.reply(rows)
    assert max(reply.token_ids.count(ids.block_start) for reply in replies) > 1
    for row, reply in zip(rows, replies, strict=True):
        inputs, parts = naive.read(processor, row, folder, 3, 3, settings.image_budget)
        tokens = inputs.input_ids[0, : parts.answers[0] + 1].tolist()
        predictors = [len(tokens) - 1]
        for token in reply.token_ids[: -2 if reply.token_ids[-1] == ids.block_end else -1]:
            tokens += [token] + [ids.slot] * 3 * (token == ids.block_start)
            predictors += [len(tokens) - 1] * (token != ids.block_start)
        inputs["input_ids"] = torch.tensor([tokens])
        parts = naive.find_parts(processor.tokenizer.convert_ids_to_tokens(tokens))
        with torch.no_grad():
            embeddings, *others = naive.embed(model, inputs)
            if not settings.pause_tokens:
                embeddings[parts.slots] = torch.stack(reply.latents)[: len(parts.slots)]
            expected = naive.decode(model, embeddings, *others, naive.masks(parts, settings.masks)[0])
        errors = expected.last_hidden_state[0, predictors, None] - torch.stack(chosen_from)
        assert errors.abs().amax(2).amin(1).max() < 1e-4


@pytest.mark.parametrize("family", ["tiny_qwen", "released"])
def test_without_latents_it_writes_what_transformers_writes(folder, rows, family, request):
    path = request.getfixturevalue(family)
    decoding = Decoding(path, folder, "generate.repetition_penalty=1.3", eagerness=-99)
    model, processor = load_whole(path), transformers.AutoProcessor.from_pretrained(path)
    never = [*decoding.ids.unsupervised, decoding.ids.block_start]
    never += range(len(decoding.row_tokenizer.text.tokenizer), model.lm_head.out_features)
    for row, reply in zip(rows, decoding.reply(rows), strict=True):
        inputs, parts = naive.read(processor, row, folder, 1, 0, decoding.config.latent.image_budget)
        prompt = {
            key: value[:, : parts.answers[0] + 1] if "ids" in key or "mask" in key else value
            for key, value in inputs.items()
        }
        written = model.generate(**prompt, max_new_tokens=8, repetition_penalty=1.3, suppress_tokens=never)
        assert reply.token_ids == written[0, parts.answers[0] + 1 :].tolist()
        assert not reply.is_finished


def test_a_forced_block_opens_the_reply_and_substitutes_are_what_is_fed(folder, rows, tiny_qwen):
    decoding = Decoding(tiny_qwen, folder, "generate.force_latents=true", "latent.size=2", eagerness=-99)
    (own,), (zeroed,) = decoding.reply(rows[:1]), decoding.reply(rows[:1], torch.zeros(1, 2, 32))
    assert own.token_ids[:2] == [decoding.ids.block_start, decoding.ids.block_end]
    assert len(own.token_ids) == 2 + 8
    assert not torch.stack(zeroed.latents).any()
    assert zeroed.token_ids != own.token_ids
    assert decoding.reply(rows[:1], torch.stack(own.latents)[None])[0].token_ids == own.token_ids


@pytest.mark.parametrize(
    ("options", "shares"),
    [
        (["generate.temperature=1"], [0.5, 0.3, 0.2]),
        (["generate.temperature=0.5"], [25 / 38, 9 / 38, 4 / 38]),
        (["generate.temperature=1", "generate.top_k=2"], [5 / 8, 3 / 8, 0]),
        (["generate.temperature=1", "generate.top_p=0.45"], [1, 0, 0]),
        (["generate.temperature=1e-40"], [1, 0, 0]),
    ],
)
def test_sampling_options_give_their_distributions(folder, tiny_qwen, options, shares):
    decoding = Decoding(tiny_qwen, folder, *options)
    sampler = Sampler(decoding.config.generate, decoding.row_tokenizer.text.tokenizer, decoding.ids)
    logits = torch.full((200, decoding.model.head.weight.shape[0]), -99.0)
    logits[:, 5:8] = torch.tensor([0.5, 0.3, 0.2]).log()
    logits[:, [-1, decoding.ids.block_end, decoding.ids.slot]] = 9  # a spare row, and what is never a target
    chosen = sampler.choose(logits, torch.zeros(200, 1).long(), ((np.arange(200) + 0.5) / 200).tolist())
    assert [chosen.count(token) / 200 for token in (5, 6, 7)] == pytest.approx(shares, abs=0.005)


def test_replies_without_latents_get_a_notice_with_the_likely_causes(folder, tiny_qwen):
    generator = Decoding(tiny_qwen, folder).generator
    cut, without, with_block = (
        Completion("", is_finished, 0, torch.empty(blocks, 8, 32))
        for blocks, is_finished in ((0, False), (0, True), (1, True))
    )
    assert not generator.closing_notes([without, with_block])
    (notice,), (cut_notice,) = generator.closing_notes([without]), generator.closing_notes([cut])
    assert "auxiliary image" in notice and "max_tokens" not in notice and "max_tokens" in cut_notice


def test_under_a_bottleneck_any_reply_without_a_block_gets_a_notice(folder, tiny_qwen):
    generator = Decoding(tiny_qwen, folder, "latent.masks.bottleneck=slots").generator
    without, with_block = (Completion("", True, 0, torch.empty(blocks, 8, 32)) for blocks in (0, 1))
    assert "1 of 2 replies have no latent block" in generator.closing_notes([without, with_block])[0]
    assert not generator.closing_notes([with_block])


def test_a_folder_of_stages_names_one(released):
    with pytest.raises(UserError, match=f"such as {released}"):
        load_for_decoding(CheckpointSelector(released.parent), [], find_schema)


@pytest.mark.slow
def test_a_lora_run_its_adapter_and_its_merged_export_reply_alike_on_any_ranks(tmp_path, tiny_qwen):
    run, config = tmp_path / "run", write_project(tmp_path, tiny_qwen)
    training = [
        "latent.stage=3",
        "latent.teacher_ema=true",
        "lora.rank=4",
        "train.max_steps=1",
        "data.eval=null",
    ]
    command(1, "train", config, *training, f"output_dir={run}")
    command(1, "export", run, tmp_path / "merged", "--merge")
    options = ["--input", tmp_path / "eval.jsonl", "generate.max_tokens=5", "generate.force_latents=true"]
    found = []
    for ranks, model in ((2, run), (1, run / "final"), (1, tmp_path / "merged")):
        report, latents = tmp_path / "out" / "report.json", tmp_path / "latents.safetensors"
        command(
            ranks,
            "generate",
            model,
            *options,
            "generate.temperature=1",
            "--output",
            report,
            "--latents",
            latents,
        )
        texts = [row["text"] for row in json.loads(report.read_text())["rows"]]
        found.append((texts, torch.cat(list(load_file(latents).values()))))
    assert found[0][1].shape[1:] == (3, 32)  # the size that it was trained with
    assert all(text.startswith("<abs_vis_token></abs_vis_token>") for text in found[0][0])
    for texts, latents in found[1:]:
        assert texts == found[0][0]
        assert_near(latents, found[0][1], 1e-5)


@pytest.mark.slow
def test_eval_scores_a_users_file_with_the_latents_zeroed_and_swapped(folder, rows, released):
    picture, file = folder / "test/images/0_0.png", folder / "mine.jsonl"
    (folder / "torn.png").write_bytes(picture.read_bytes()[:100])
    options = ["generate.max_tokens=12", "generate.force_latents=true", "generate.latent_size=2"]
    said = command(1, "generate", released, *options, "--prompt", "Which?", "--image", picture).splitlines()[
        -1
    ]
    question = {"question": "Which?", "image": "test/images/0_0.png"}
    right = {**question, "answer": ["no", said.removeprefix("<abs_vis_token></abs_vis_token>")], "id": "a"}
    right["category"] = "colour"
    write_jsonl(file, [right, {**question, "image": "torn.png", "answer": 1}, *rows])

    scoring = ["eval", released, "--answers", file, *options, "--json"]
    output = command(2, *scoring)
    report = json.loads(output[output.index('{\n  "version"') :])
    scored, metrics = report["rows"], report["metrics"]
    assert "torn.png cannot be read" in output
    assert (report["left_out"], scored[0]["id"], scored[1]["expected"]) == (1, "a", ["red"])
    assert (metrics["accuracy"], metrics["trigger_rate"], metrics["accuracy_zeroed"]) == (0.25, 1, 0)
    assert [(name, each["accuracy"], each["rows"]) for name, each in report["categories"].items()] == [
        ("colour", 1, 1)
    ]
    assert not report["notes"]
    for name in ("zeroed", "swapped"):
        assert (
            0
            < metrics[f"changed_{name}"]
            == np.mean([row[name]["answer"] != row["answer"] for row in scored])
        )
    assert [row["zeroed"] for row in scored] != [row["swapped"] for row in scored]
    assert metrics["latent_rank"] > 1

    write_jsonl(file, [right, question])
    assert "mine.jsonl:2: the row needs an 'answer'" in failure(2, 1, *scoring)
    assert "is named twice" in failure(2, 1, *scoring, "--output", file)


@pytest.mark.slow
def test_a_folder_inside_a_hub_model_loads_by_name(released, tmp_path):
    """From the Hub client's own cache, as after a download."""
    repository, commit = tmp_path / "models--lab--Monet-SFT", "0" * 40
    shutil.copytree(released, repository / "snapshots" / commit / "stage3")
    (repository / "refs").mkdir()
    (repository / "refs/main").write_text(commit)
    asking = ["--prompt", "Which?", "generate.max_tokens=4"]
    hooks = [partial(keep_hub_files_in, tmp_path)]
    by_name, by_path = (
        command(1, "generate", model, *asking, hooks=hooks) for model in ("lab/Monet-SFT/stage3", released)
    )
    assert "stage3 does not say how it was trained" in by_name
    assert by_name.splitlines()[1:] == by_path.splitlines()[1:]


@pytest.mark.slow
def test_a_run_and_its_adapter_record_the_commit_of_a_revision(tiny_qwen, tmp_path):
    repository, commit = tmp_path / "models--lab--qwen", "1" * 40
    shutil.copytree(tiny_qwen, repository / "snapshots" / commit)
    (repository / "refs").mkdir()
    (repository / "refs/v1").write_text(commit)
    run, hooks = tmp_path / "run", [partial(keep_hub_files_in, tmp_path)]
    model = ["model={path: lab/qwen, revision: v1}", "latent.teacher=lab/qwen", "lora.rank=1"]
    short = ["train.max_steps=1", "data.eval=null", f"output_dir={run}"]
    output = command(1, "train", write_project(tmp_path, tiny_qwen), *model, *short, hooks=hooks)
    assert f"model.path is at commit {commit}" in output
    (start,) = json.loads((run / "run.json").read_text())["starts"]
    assert start["commits"] == {"model.path": commit, "latent.teacher": commit}
    # The cache has no `main`, so the adapter's base loads only by its commit.
    command(1, "generate", run / "final", "--prompt", "Which?", "generate.max_tokens=1", hooks=hooks)


def keep_hub_files_in(folder):
    huggingface_hub.constants.HF_HUB_CACHE = str(folder)
