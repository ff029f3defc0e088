"""Writes small random models in the formats of the real checkpoints."""

import json
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import torch
import transformers
from safetensors.torch import save_file
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers

from monet_ds.models.backbones.stacking import transpose_stacks
from monet_ds.utils.files import write_json

_QWEN_TOKENS = [
    "<|endoftext|>",
    "<|im_start|>",
    "<|im_end|>",
    "<|vision_start|>",
    "<|vision_end|>",
    "<|image_pad|>",
    "<|video_pad|>",
]
_QWEN_TEMPLATE = (
    "{% for message in messages %}<|im_start|>{{ message.role }}\n"
    "{% if message.content is string %}{{ message.content }}{% else %}{% for item in message.content %}"
    "{{ item.text if item.type == 'text' else '<|vision_start|><|image_pad|><|vision_end|>' }}"
    "{% endfor %}{% endif %}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
_LLADA_TOKENS = [
    "<|startoftext|>",
    "<|endoftext|>",
    "<|mdm_mask|>",
    "<|start_header_id|>",
    "<|end_header_id|>",
    "<|eot_id|>",
]
# Like LLaDA's own template, this one opens an assistant turn even without `add_generation_prompt`.
_LLADA_TEMPLATE = (
    "{{ bos_token }}{% for message in messages %}<|start_header_id|>{{ message.role }}<|end_header_id|>\n\n"
    "{{ message.content | trim }}<|eot_id|>{% endfor %}"
    "{{ '<|start_header_id|>assistant<|end_header_id|>\n\n' }}"
)
UNUSED_VOCAB_ROWS = 16


class Tower(NamedTuple):
    """Holds the width and the scales that let a vision tower learn from scratch.

    Each `spread` is a standard deviation: of the pixels, for normalising images, and of the initial patch and
    position embeddings.
    """

    width: int
    pixel_mean: float
    pixel_spread: float
    patch_spread: float
    position_spread: float


def qwen_tokenizer(texts: Iterable[str]) -> Any:
    """Returns a tokenizer with Qwen's special tokens and chat format, which is trained on `texts`."""
    bpe = json.loads(_train_bpe(texts).to_str())["model"]
    tokenizer = transformers.Qwen2Tokenizer(
        vocab=bpe["vocab"],
        merges=[tuple(pair) for pair in bpe["merges"]],
        chat_template=_QWEN_TEMPLATE,
    )
    tokenizer.add_tokens(_QWEN_TOKENS, special_tokens=True)
    tokenizer.eos_token = "<|im_end|>"
    return tokenizer


def write_qwen3_vl(
    folder: Path,
    texts: Iterable[str],
    *,
    width: int = 64,
    tower: Tower | None = None,
    tied: bool = False,
    experts: int = 0,
    seed: int = 0,
) -> None:
    """Writes a random Qwen3-VL with DeepStack, and a tokenizer that is trained on `texts`.

    As in the real models, the embedding and the LM head each end in identical unused rows.
    """
    tokenizer = qwen_tokenizer(texts)
    token_id = tokenizer.convert_tokens_to_ids
    patch_settings = {"patch_size": 16, "temporal_patch_size": 2}
    head_dim = width // 4
    routing = {"num_experts": experts, "num_experts_per_tok": 2, "moe_intermediate_size": width // 4}
    config = transformers.AutoConfig.for_model(
        "qwen3_vl_moe" if experts else "qwen3_vl",
        text_config={
            **(routing if experts else {}),
            "vocab_size": len(tokenizer) + UNUSED_VOCAB_ROWS,
            "hidden_size": width,
            "intermediate_size": 2 * width,
            "num_hidden_layers": 3,
            "num_attention_heads": 4,
            "num_key_value_heads": 2,
            "head_dim": head_dim,
            "initializer_range": 0.05,
            "rope_parameters": {
                "rope_type": "default",
                "rope_theta": 10_000.0,
                "mrope_section": [head_dim // 4, head_dim // 8, head_dim // 8],
                "mrope_interleaved": True,
            },
        },
        vision_config={
            **patch_settings,
            "depth": 2,
            "hidden_size": tower.width if tower else 32,
            "intermediate_size": 2 * tower.width if tower else 64,
            "num_heads": 2,
            "out_hidden_size": width,
            "num_position_embeddings": 64,
            "deepstack_visual_indexes": [0, 1],
            "initializer_range": 0.05,
        },
        image_token_id=token_id("<|image_pad|>"),
        video_token_id=token_id("<|video_pad|>"),
        vision_start_token_id=token_id("<|vision_start|>"),
        vision_end_token_id=token_id("<|vision_end|>"),
        tie_word_embeddings=tied,
    )
    with torch.random.fork_rng(devices=[]), torch.no_grad():
        torch.manual_seed(seed)
        model = transformers.AutoModelForImageTextToText.from_config(config)
        for table in (model.get_input_embeddings().weight, model.get_output_embeddings().weight):
            table[len(tokenizer) :] = table[: len(tokenizer)].mean(0)
        if tower:
            model.model.visual.patch_embed.proj.weight.normal_(std=tower.patch_spread)
            model.model.visual.pos_embed.weight.normal_(std=tower.position_spread)

    transformers.logging.disable_progress_bar()
    # The published checkpoints hold their experts transposed.
    stored = {
        name: each.contiguous() for name, each in transpose_stacks(model.bfloat16().state_dict().items())
    }
    model.save_pretrained(folder, state_dict=stored, save_original_format=False)
    mean, std = (tower.pixel_mean, tower.pixel_spread) if tower else (0.5, 0.5)
    image_settings = {**patch_settings, "merge_size": 2, "image_mean": [mean] * 3, "image_std": [std] * 3}
    transformers.Qwen3VLProcessor(
        image_processor=transformers.Qwen2VLImageProcessor(
            size={"shortest_edge": 2 * 32**2, "longest_edge": 4096**2}, **image_settings
        ),
        video_processor=transformers.Qwen3VLVideoProcessor(**image_settings),
        tokenizer=tokenizer,
        chat_template=_QWEN_TEMPLATE,
    ).save_pretrained(folder)


def write_llada(
    folder: Path,
    texts: Iterable[str],
    *,
    width: int = 64,
    layers: int = 2,
    rope_theta: float = 500_000.0,
    seed: int = 0,
) -> None:
    """Writes a random checkpoint with LLaDA's config keys and tensor names, but without its remote code."""
    bpe = _train_bpe(texts)
    bpe.add_special_tokens(_LLADA_TOKENS)
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=bpe,
        bos_token="<|startoftext|>",
        eos_token="<|endoftext|>",
        pad_token="<|endoftext|>",
        chat_template=_LLADA_TEMPLATE,
    )
    tokenizer.save_pretrained(folder)

    vocab, mlp_width = len(tokenizer) + UNUSED_VOCAB_ROWS, 2 * width
    tensors = random_tensors(llada_shapes(vocab, width, layers, mlp_width), seed)
    save_file(tensors, folder / "model.safetensors", metadata={"format": "pt"})
    write_json(
        folder / "config.json",
        {
            "model_type": "llada",
            "architectures": ["LLaDAModelLM"],
            "auto_map": {
                "AutoConfig": "configuration_llada.LLaDAConfig",
                "AutoModel": "modeling_llada.LLaDAModelLM",
                "AutoModelForCausalLM": "modeling_llada.LLaDAModelLM",
            },
            "d_model": width,
            "n_layers": layers,
            "n_heads": 4,
            "n_kv_heads": 4,
            "mlp_hidden_size": mlp_width,
            "vocab_size": vocab,
            "embedding_size": vocab,
            "max_sequence_length": 4096,
            "block_type": "llama",
            "activation_type": "silu",
            "layer_norm_type": "rms",
            "rms_norm_eps": 1e-5,
            "rope": True,
            "rope_theta": rope_theta,
            "weight_tying": False,
            "include_bias": False,
            "mask_token_id": tokenizer.convert_tokens_to_ids("<|mdm_mask|>"),
            "eos_token_id": tokenizer.eos_token_id,
            "pad_token_id": tokenizer.eos_token_id,
        },
    )


def random_tensors(shapes: Mapping[str, tuple[int, ...]], seed: int) -> dict[str, torch.Tensor]:
    """Returns random matrices, small random biases and norms of 1, in bf16."""
    generator = torch.Generator().manual_seed(seed)
    return {
        name: (
            torch.ones(shape)
            if len(shape) == 1 and name.endswith("weight")
            else torch.randn(shape, generator=generator) / (shape[1] ** 0.5 if len(shape) == 2 else 10)
        ).bfloat16()
        for name, shape in shapes.items()
    }


def llada_shapes(vocab: int, width: int, layers: int, mlp_width: int) -> dict[str, tuple[int, ...]]:
    """Returns the shape of each tensor of a LLaDA checkpoint, by name."""
    block = dict.fromkeys(["q_proj", "k_proj", "v_proj", "attn_out"], (width, width))
    block |= {"ff_proj": (mlp_width, width), "up_proj": (mlp_width, width), "ff_out": (width, mlp_width)}
    shapes: dict[str, tuple[int, ...]] = {"wte": (vocab, width), "ln_f": (width,), "ff_out": (vocab, width)}
    for layer in range(layers):
        shapes |= {f"blocks.{layer}.{name}": shape for name, shape in block.items()}
        shapes |= {f"blocks.{layer}.{name}": (width,) for name in ("attn_norm", "ff_norm")}
    return {f"model.transformer.{name}.weight": shape for name, shape in shapes.items()}


def _train_bpe(texts: Iterable[str]) -> Any:
    """Trains a BPE tokenizer on `texts`. It is byte-level, so it can encode any other text too."""
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    trainer = trainers.BpeTrainer(
        vocab_size=400, initial_alphabet=pre_tokenizers.ByteLevel.alphabet(), show_progress=False
    )
    tokenizer.train_from_iterator([*texts, "system\nuser\nassistant\nYou are a helpful assistant."], trainer)
    return tokenizer
