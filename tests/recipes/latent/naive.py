"""Monet's stage 2 as its description reads: one row at a time, one token at a time, full logits.

It uses stock Transformers for tokens, images and positions, and nothing of the recipe.
"""

import torch
import torch.nn.functional as F
from PIL import Image
from transformers import DynamicCache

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


def process(processor, row, root, block):
    """`block` is the text that follows each auxiliary image."""
    _, question, answer = (turn["content"] for turn in row["data"])
    paths = [item["image"] for item in question + answer if "image" in item]
    text = (
        "<|im_start|>system\nYou are a helpful assistant.<|im_end|>\n<|im_start|>user\n"
        + "".join(item.get("text", IMAGE) for item in question)
        + "<|im_end|>\n<|im_start|>assistant\n"
        + "".join(item.get("text", "") for item in answer).replace(
            "<abs_vis_token></abs_vis_token>", IMAGE + block
        )
        + "<|im_end|>\n"
    )
    return processor(
        text=[text], images=[Image.open(root / path) for path in paths] or None, return_tensors="pt"
    )


def find_spans(tokens):
    """Where the answer starts, and the positions of each auxiliary image and of each block's slots."""
    start = len(tokens) - tokens[::-1].index("<|im_start|>") + 1
    images, blocks = [], []
    for position, token in enumerate(tokens[start:], start):
        if token == "<|vision_start|>":
            images.append([])
            blocks.append([])
        elif token in ("<|image_pad|>", "<abs_vis_token_pad>"):
            (images if token == "<|image_pad|>" else blocks)[-1].append(position)
    return start, images, blocks


def teacher_targets(teacher, processor, row, root, size):
    inputs = process(processor, row, root, "")
    _, images, _ = find_spans(processor.tokenizer.convert_ids_to_tokens(inputs.input_ids[0]))
    with torch.no_grad():
        states = torch.cat(core(teacher)(**inputs, output_hidden_states=True).hidden_states)
    return torch.cat([F.adaptive_avg_pool1d(states[:, image].mT, size).mT for image in images], 1)


def embed(model, inputs):
    """Embeddings, each position's DeepStack additions (zero for text), and M-RoPE positions."""
    embeddings = core(model).get_input_embeddings()(inputs.input_ids)[0]
    additions = embeddings.new_zeros(len(core(model).visual.deepstack_merger_list), *embeddings.shape)
    grids = inputs.get("image_grid_thw")
    if grids is not None:
        features = core(model).get_image_features(inputs.pixel_values, grids)
        is_image = inputs.mm_token_type_ids[0] == 1
        embeddings = embeddings.index_put((is_image,), torch.cat(features.pooler_output))
        additions[:, is_image] = torch.stack([torch.cat(level) for level in features.deepstack_features])
    return (
        embeddings,
        additions,
        core(model).get_rope_index(inputs.input_ids, inputs.mm_token_type_ids, grids)[0],
    )


def decode(model, embeddings, additions, positions, mask, **options):
    return core(model).language_model(
        inputs_embeds=embeddings[None],
        position_ids=positions,
        attention_mask=mask[None, None],
        visual_pos_masks=torch.ones(1, len(embeddings), dtype=torch.bool),
        deepstack_visual_embeds=list(additions),
        **options,
    )


def row_losses(model, teacher, processor, row, root, settings):
    """The weighted CE sum, the weight sum, the alignment, and the alignment's latent-only surrogate."""
    block = "<abs_vis_token>" + "<abs_vis_token_pad>" * settings.size + "</abs_vis_token>"
    inputs = process(processor, row, root, block)
    tokens = processor.tokenizer.convert_ids_to_tokens(inputs.input_ids[0])
    start, images, blocks = find_spans(tokens)
    slots = [slot for block in blocks for slot in block]
    embeddings, additions, positions = embed(model, inputs)

    causal = torch.ones(len(tokens), len(tokens), dtype=torch.bool).tril()
    scoring = causal.clone()
    for image, block in zip(images, blocks, strict=True):
        for query in set(range(len(tokens))) - set(block):
            scoring[query, image] = False
    image_to_slots = {
        p for image, block in zip(images, blocks, strict=True) for p in range(image[0], block[-1] + 1)
    }

    cache, latents, output = DynamicCache(), [], None
    for position in range(max(slots, default=0) + bool(slots)):
        here = slice(position, position + 1)
        fed, added, mask = embeddings[here], additions[:, here], scoring
        if position in slots:
            latents.append(output)
            fed = output
        if position in image_to_slots:
            fed, added, mask = fed.detach(), added.detach(), causal
        step = decode(model, fed, added, positions[..., here], mask[here, : position + 1], cache=cache)
        output = step.last_hidden_state[0]

    if slots:
        latents = torch.cat(latents)
        embeddings = embeddings.index_put((torch.tensor(slots),), latents)
    scored = decode(
        model, embeddings, additions, positions, scoring, output_hidden_states=True, use_cache=False
    )

    weights, observing = torch.zeros(len(tokens)), False
    for position, token in enumerate(tokens[start:], start):
        observing = (observing or token == "<observation>") and token != "</observation>"
        weights[position] = 0 if token in UNSUPERVISED else settings.observation_weight if observing else 1
    logits = model.get_output_embeddings()(scored.last_hidden_state[0, :-1])
    cross_entropy = (F.cross_entropy(logits, inputs.input_ids[0, 1:], reduction="none") * weights[1:]).sum()
    if not slots or not settings.alignment_weight:
        return cross_entropy, weights.sum(), torch.zeros(()), torch.zeros(())

    targets = teacher_targets(teacher, processor, row, root, settings.size)
    alignment = (1 - F.cosine_similarity(torch.cat(scored.hidden_states)[:, slots], targets, dim=-1)).mean()
    (latent_grad,) = torch.autograd.grad(alignment, latents, retain_graph=True)
    return cross_entropy, weights.sum(), alignment, (latent_grad * latents).sum()


def batch_loss(model, teacher, processor, config, draws):
    rows = [
        row_losses(model, teacher, processor, draw.fields, config.data.image_root, config.latent)
        for draw in draws
    ]
    cross_entropy, weight, alignment, surrogate = (sum(column) for column in zip(*rows, strict=True))
    cross_entropy, alignment, factor = (
        cross_entropy / weight,
        alignment / len(rows),
        config.latent.alignment_weight,
    )
    values = {
        "loss": cross_entropy + factor * alignment,
        "cross_entropy": cross_entropy,
        "alignment": alignment,
    }
    return values, cross_entropy + factor * surrogate / len(rows)
