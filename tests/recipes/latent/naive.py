"""Monet's stages as their description reads: one row at a time, one token at a time, full logits.

It uses stock Transformers for tokens, pixels and positions. Of the recipe it takes only the images' sizes,
which test_layout.py compares with Monet's own.
"""

import re
from types import SimpleNamespace

import torch
import torch.nn.functional as F
from PIL import Image
from transformers import DynamicCache

from monet_ds.recipes.latent.budget import final_sizes

IMAGE = "<|vision_start|><|image_pad|><|vision_end|>"
UNSUPERVISED = {
    "<|vision_start|>",
    "<|image_pad|>",
    "<|vision_end|>",
    "<observation>",
    "</observation>",
    "<abs_vis_token_pad>",
    "</abs_vis_token>",
}


def core(model):
    return (model.get_base_model() if hasattr(model, "peft_config") else model).model


def read(processor, row, root, stage, size, budget, is_blanked=False):
    """The processor's inputs in a stage's layout, and where each part of the row stands."""
    block = "<abs_vis_token>" + "<abs_vis_token_pad>" * size + "</abs_vis_token>"
    in_place = {"plain": "", 1: IMAGE, 2: IMAGE + block, 3: block}[stage]
    text, pictures, is_auxiliary = "<|im_start|>system\nYou are a helpful assistant.<|im_end|>\n", [], []
    for turn in row["messages"] if "messages" in row else row["data"][1:]:
        items, is_answer = turn["content"], turn["role"] == "assistant"
        words = "".join(item.get("text", in_place if is_answer else IMAGE) for item in items)
        words = words.replace("<abs_vis_token></abs_vis_token>", "")
        if is_answer and stage == "plain":
            words, items = words.replace("<observation>", "").replace("</observation>", ""), []
        text += f"<|im_start|>{turn['role']}\n{words}<|im_end|>\n"
        pictures += (own := [Image.open(root / item["image"]) for item in items if "image" in item])
        is_auxiliary += [is_answer] * len(own)
    if is_blanked and is_auxiliary[:2] == [False, True]:
        pictures[0].paste((128, 128, 128), row["bbox"])
    sizes = final_sizes([each.size for each in pictures], is_auxiliary, budget, processor.image_processor)
    pictures = [
        each.resize(own, Image.Resampling.BICUBIC)
        for each, own, is_hidden in zip(pictures, sizes, is_auxiliary, strict=True)
        if not (is_hidden and stage == 3)
    ]
    inputs = processor(text=[text], images=pictures or None, return_tensors="pt")
    return inputs, find_parts(processor.tokenizer.convert_ids_to_tokens(inputs.input_ids[0]))


def find_parts(tokens):
    answers, is_answer = [], False
    for position, token in enumerate(tokens):
        is_answer &= token != "<|im_start|>"
        answers += [position] * is_answer
        is_answer |= tokens[position - 1 : position + 1] == ["<|im_start|>", "assistant"]
    images, blocks, observed, observing = [], [], [], False
    for position, token in ((position, tokens[position]) for position in answers):
        if token in ("<|vision_start|>", "<abs_vis_token>"):
            (images if token == "<|vision_start|>" else blocks).append([])
        elif token in ("<|image_pad|>", "<abs_vis_token_pad>"):
            (images if token == "<|image_pad|>" else blocks)[-1].append(position)
        observing = (observing or token == "<observation>") and token != "</observation>"
        observed += [position] * observing
    slots = [slot for block in blocks for slot in block]
    return SimpleNamespace(
        tokens=tokens,
        answers=answers,
        question_images=[
            p for p, token in enumerate(tokens) if token == "<|image_pad|>" and p not in answers
        ],
        images=images,
        blocks=blocks,
        slots=slots,
        observed=observed,
        aligned={"observations": observed, "latent_ends": [block[-1] + 1 for block in blocks if block]},
        # From each auxiliary image through its slots.
        lead_in={
            p for image, block in zip(images, blocks, strict=False) for p in range(image[0], block[-1] + 1)
        },
    )


def masks(parts, mask_settings):
    """For scoring, and for the rollout."""
    length = len(parts.tokens)
    rollout = torch.ones(length, length, dtype=torch.bool).tril()
    question_text = set(range(length)) - set(parts.answers) - set(parts.question_images)
    for query in range(length):
        if mask_settings.hide_slots and query not in parts.slots:
            rollout[query, parts.slots] = False
        if mask_settings.hide_question_images and query not in parts.question_images:
            rollout[query, parts.question_images] = False
        if mask_settings.confine_observations and query in parts.observed:
            rollout[query, list(set(range(length)) - question_text - set(parts.slots))] = False
        if mask_settings.bottleneck != "none" and query not in parts.question_images + parts.slots:
            rollout[query, parts.question_images] = False
    scoring = rollout.clone()
    if mask_settings.bottleneck == "strict":
        hidden = [] if mask_settings.show_auxiliary_images else [p for image in parts.images for p in image]
        for query in parts.slots:
            scoring[query, parts.question_images + hidden] = False
    for image, block in zip(
        [] if mask_settings.show_auxiliary_images else parts.images, parts.blocks, strict=False
    ):
        for query in set(range(length)) - set(block):
            scoring[query, image] = False
            if query not in parts.lead_in:
                rollout[query, image] = False
    return scoring, rollout


def embed(model, inputs):
    """Embeddings, each position's DeepStack additions (zero for text), and M-RoPE positions."""
    embeddings = core(model).get_input_embeddings()(inputs.input_ids)[0]
    levels = len(getattr(core(model).visual, "deepstack_merger_list", ()))
    additions = embeddings.new_zeros(levels, *embeddings.shape)
    grids, is_image = inputs.get("image_grid_thw"), inputs.input_ids[0] == core(model).config.image_token_id
    if grids is not None:
        features = core(model).get_image_features(inputs.pixel_values, grids)
        embeddings = embeddings.index_put((is_image,), torch.cat(features.pooler_output))
        if levels:
            additions[:, is_image] = torch.stack([torch.cat(level) for level in features.deepstack_features])
    return embeddings, additions, core(model).get_rope_index(inputs.input_ids, is_image[None].int(), grids)[0]


def decode(model, embeddings, additions, positions, mask, **options):
    if len(additions):
        everywhere = torch.ones(1, len(embeddings), dtype=torch.bool)
        options |= {"visual_pos_masks": everywhere, "deepstack_visual_embeds": list(additions)}
    return core(model).language_model(
        inputs_embeds=embeddings[None], position_ids=positions, attention_mask=mask[None, None], **options
    )


def roll_out(model, embedded, parts, mask, length):
    """The latents, each with its graph, and every layer's state at the first `length` positions."""
    (embeddings, additions, positions), cache, latents, states = embedded, DynamicCache(), [], []
    # The first question goes in at once, as in any decoder, and every token after it on its own.
    for start, position in zip(
        [0, *range(parts.answers[0], length)], range(parts.answers[0] - 1, length), strict=True
    ):
        here = slice(start, position + 1)
        fed, added = embeddings[here], additions[:, here]
        if position in parts.slots:
            latents.append(fed := states[-1][-1, -1:])
        if position in parts.slots or position in parts.lead_in:
            fed, added = fed.detach(), added.detach()
        visible = mask[here, : position + 1]
        step = decode(
            model, fed, added, positions[..., here], visible, cache=cache, output_hidden_states=True
        )
        states.append(torch.cat(step.hidden_states))
    return latents, torch.cat(states, 1)


@torch.no_grad()
def teacher_targets(teacher, processor, row, root, settings):
    budget = settings.teacher_image_budget or settings.image_budget
    inputs, parts = read(processor, row, root, settings.teacher_stage, settings.size, budget)
    aligned = parts.aligned.get(settings.alignment, parts.slots)
    if settings.teacher_stage == 1:
        states = torch.cat(core(teacher)(**inputs, output_hidden_states=True).hidden_states)
    else:
        mask = masks(parts, settings.teacher_masks)[1]
        _, states = roll_out(teacher, embed(teacher, inputs), parts, mask, max(aligned) + 1)
    if settings.alignment == "pooled":
        return torch.cat(
            [F.adaptive_avg_pool1d(states[:, image].mT, settings.size).mT for image in parts.images], 1
        )
    return states[:, aligned]


def row_losses(model, teacher, processor, row, root, settings, is_blanked):
    """Each term's sum and count, the alignment's part of the objective, the latents, and a rescoring."""
    inputs, parts = read(
        processor, row, root, settings.stage, settings.size, settings.image_budget, is_blanked
    )
    embeddings, additions, positions = embedded = embed(model, inputs)
    (scoring, rollout), latents = masks(parts, settings.masks), embeddings[:0]
    if parts.slots and not settings.pause_tokens:
        latents = torch.cat(roll_out(model, embedded, parts, rollout, parts.slots[-1] + 1)[0])

    weights = torch.zeros(len(parts.tokens))
    for position in parts.answers:
        weight = settings.observation_weight if position in parts.observed else not settings.only_observations
        weights[position] = 0 if parts.tokens[position] in UNSUPERVISED else weight
    tokens = float(weights.sum())
    if settings.average.cross_entropy == "row":
        weights, tokens = weights / max(1, tokens), 1

    def score(fed):
        filled = embeddings.index_put((torch.tensor(parts.slots),), fed) if len(fed) else embeddings
        output = decode(
            model, filled, additions, positions, scoring, output_hidden_states=True, use_cache=False
        )
        logits = model.get_output_embeddings()(output.last_hidden_state[0, :-1])
        return output, F.cross_entropy(logits, inputs.input_ids[0, 1:], reduction="none") * weights[1:]

    def after_first_slot(fed):
        """The weighted loss, its weight, and the unweighted loss."""
        first = parts.slots[0]
        losses, own_weights = score(fed)[1][first:], weights[first + 1 :]
        return torch.stack([losses.sum(), own_weights.sum(), (losses / own_weights).nansum()])

    scored, token_losses = score(latents)

    aligned = parts.aligned.get(settings.alignment, parts.slots)
    count = 1 if settings.average.alignment == "row" else len(aligned)
    alignment = objective = torch.zeros(())
    if aligned and settings.alignment_weight:
        layers = slice(-1, None) if settings.alignment_layers == "last" else slice(None)
        states = torch.cat(scored.hidden_states)[layers, aligned]
        targets = teacher_targets(teacher, processor, row, root, settings)[layers]
        cosine = F.cosine_similarity(states, targets, dim=2 if settings.cosine == "features" else 1)
        alignment = objective = (1 - cosine).mean() * count
        if settings.alignment_gradient == "latents":
            objective = (torch.autograd.grad(alignment, latents, retain_graph=True)[0] * latents).sum()
    return token_losses.sum(), tokens, alignment, count, objective, latents.detach(), after_first_slot


@torch.no_grad()
def swap_test(draws, latents, rescorings):
    """The rows must leave no choice of donor."""
    answers = [re.findall(r"boxed\{(\w+)", str(draw.fields))[-1] for draw in draws]
    with_blocks, totals = [row for row, own in enumerate(latents) if len(own)], torch.zeros(3, 3)
    tested = 0
    for row in with_blocks:
        if donors := [latents[other] for other in with_blocks if answers[other] != answers[row]]:
            (donated,), own = donors, latents[row]
            variants = own, 0 * own, donated.repeat(len(own), 1)[: len(own)]
            tested += 1
            totals += torch.stack(list(map(rescorings[row], variants)))
    return dict(
        zip(("loss_own_latents", "loss_zeroed", "loss_swapped"), totals[:, 0] / totals[:, 1], strict=True)
    ) | {"swap_gap_per_row": (totals[2, 2] - totals[0, 2]) / tested}


def batch_loss(model, teacher, processor, settings, root, draws, is_held_out):
    share = 0 if is_held_out else settings.blanking.share
    rows = [
        row_losses(model, teacher, processor, draw.fields, root, settings, draw.rng.random() < share)
        for draw in draws
    ]
    *columns, latents, rescorings = zip(*rows, strict=True)
    cross_entropy, tokens, alignment, count, objective = map(sum, columns)
    cross_entropy, alignment, objective = (
        cross_entropy / (tokens or 1),
        alignment / (count or 1),
        objective / (count or 1),
    )
    values = {
        "loss": cross_entropy + settings.alignment_weight * alignment,
        "cross_entropy": cross_entropy,
        "alignment": alignment,
    }
    if is_held_out and settings.stage in (2, 3) and not settings.pause_tokens:
        values |= swap_test(draws, latents, rescorings)
    return values | diversity(
        torch.cat(latents), settings.size
    ), cross_entropy + settings.alignment_weight * objective


def diversity(latents, size):
    if len(latents) < 2 * size:
        return {}
    units, slot = F.normalize(latents.double()), torch.arange(len(latents)) % size
    shares = (singular := torch.linalg.svdvals(units)) / singular.sum()
    cosines, others = units @ units.T, ~torch.eye(len(units), dtype=torch.bool)
    return {
        "latent_rank": (-(shares * shares.log()).sum()).exp(),
        "latent_cosine": cosines[others].mean(),
        "latent_slot_cosine": cosines[others & (slot[:, None] == slot)].mean(),
    }
