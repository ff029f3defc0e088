"""Bidirectional language models: LLaDA's checkpoints, and Llama or Qwen ones without their causal mask.

LLaDA (Nie et al., 2025, arXiv:2502.09992) is a Llama under other names, so its remote code is never run.
"""

import re
import warnings
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from peft import LoraConfig, PeftModel, set_peft_model_state_dict
from peft.tuners.tuners_utils import check_target_module_exists
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer, LlamaConfig, PreTrainedTokenizerFast

from monet_ds.errors import UserError, some
from monet_ds.files import read_json_object
from monet_ds.models.checkpoint import Checkpoint
from monet_ds.models.llada_names import llada_name, llama_name
from monet_ds.models.loading import Placement, Skeleton, reading
from monet_ds.models.lora import PEFT_PREFIX
from monet_ds.models.new_tokens import NewTokens
from monet_ds.models.weights import ADAPTER_FILE, ADDITIONS_FILE, open_weights

__all__ = ["load_llada"]

MODEL_TYPES = ("llada", "llama", "qwen2", "qwen3")

# LLaDA's chat template ends by opening an answer, even after a finished dialogue.
_STRAY_HEADER = re.compile(
    r"""\{\{-? *(['"])<\|start_header_id\|>assistant<\|end_header_id\|>(\\n|\n)*\1 *-?\}\}\s*$"""
)
_BY_LAYER_NAME = ("rank_pattern", "alpha_pattern")

# LLaDA's config can describe networks that are no Llama. Loading one would give wrong logits.
_LLAMA_SETTINGS = {
    "block_type": "llama",
    "block_group_size": 1,
    "activation_type": "silu",
    "layer_norm_type": "rms",
    "layer_norm_with_affine": True,
    "rope": True,
}
_MUST_BE_OFF = (
    "alibi",
    "attention_layer_norm",
    "bias_for_layer_norm",
    "clip_qkv",
    "embedding_dropout",
    "include_bias",
    "include_qkv_bias",
    "input_emb_norm",
    "multi_query_attention",
    "residual_dropout",
    "scale_logits",
)


def load_llada(path: str | Path, dtype: torch.dtype = torch.float32) -> Any:
    """Load a LLaDA, Llama or Qwen checkpoint as a bidirectional Transformers model, on the CPU.

    `path` may also be a LoRA adapter under Llama's names or LLaDA's, which is then attached to its base.
    `model(input_ids=..., attention_mask=...).logits[:, i]` predicts token i: there is no shift.
    """
    placement, adapter_file = Placement(dtype, torch.device("cpu")), Path(path) / "adapter_config.json"
    if (Path(path) / ADDITIONS_FILE).is_file():
        warnings.warn(f"{path} is a FlexMDM. This loads its backbone, without time or lengths.", stacklevel=2)
    if not adapter_file.is_file():
        return bidirectional_skeleton(Checkpoint(path)).load(placement).eval()

    adapter = read_json_object(adapter_file)
    if not adapter.get("base_model_name_or_path"):
        raise UserError(f"{adapter_file} names no base model. Set base_model_name_or_path there.")
    base, new_tokens = Checkpoint(adapter["base_model_name_or_path"]), None
    if indices := adapter.get("trainable_token_indices"):
        # This grows the tables as training did. The adapter then replaces the tokens' rows.
        ids = next(iter(indices.values())) if isinstance(indices, dict) else indices
        new_tokens = NewTokens(tuple(ids), len(load_tokenizer(base)), seed=0)
    model = bidirectional_skeleton(base, new_tokens).load(placement)
    if new_tokens and getattr(model.config, "mask_token_id", None) is None:
        model.config.mask_token_id = new_tokens.ids[0]
    return _attach(model, Path(path)).eval()


def bidirectional_skeleton(checkpoint: Checkpoint, new_tokens: NewTokens | None = None) -> Skeleton:
    is_llada = checkpoint.require_type(*MODEL_TYPES) == "llada"
    with reading("config", checkpoint):
        if is_llada:
            config = _as_llama_config(checkpoint)
        else:
            config = AutoConfig.from_pretrained(checkpoint.folder, trust_remote_code=False)
    config.is_causal, config.use_cache = False, False
    model_class = AutoModelForCausalLM._model_mapping[type(config)]
    return Skeleton(model_class, config, checkpoint, new_tokens, llama_name)


def load_tokenizer(checkpoint: Checkpoint) -> Any:
    is_llada = checkpoint.require_type(*MODEL_TYPES) == "llada"
    if not any(
        (checkpoint.folder / name).is_file() for name in ("tokenizer.json", "tokenizer.model", "vocab.json")
    ):
        raise UserError(f"{checkpoint.folder} has no tokenizer.json. Copy the model's tokenizer files there.")
    with reading("tokenizer", checkpoint):
        # AutoTokenizer would read LLaDA's config first, and ask to run its code.
        loader = PreTrainedTokenizerFast if is_llada else AutoTokenizer
        tokenizer = loader.from_pretrained(checkpoint.folder, trust_remote_code=False)
    tokenizer.chat_template = _corrected(tokenizer.chat_template)
    return tokenizer


def _corrected(template: Any) -> Any:
    if not isinstance(template, str):
        return template
    return _STRAY_HEADER.sub(
        lambda header: f"{{% if add_generation_prompt %}}{header[0]}{{% endif %}}", template
    )


def _attach(model: Any, folder: Path) -> PeftModel:
    stored = open_weights(folder.glob(ADAPTER_FILE))  # PEFT reads its older format itself
    names = {name: llama_name(name.removeprefix(PEFT_PREFIX)) for name in stored}
    if all(name.endswith(own) for name, own in names.items()):
        return PeftModel.from_pretrained(model, folder)

    config = LoraConfig.from_pretrained(str(folder))
    if used := [key for key in _BY_LAYER_NAME if getattr(config, key)]:
        raise UserError(f"The adapter in {folder} sets {used[0]} under LLaDA's names. Merge it with PEFT.")
    linear = (name for name, layer in model.named_modules() if isinstance(layer, torch.nn.Linear))
    layers = [name for name in linear if check_target_module_exists(config, llada_name(name))]
    endings = tuple(f".{each}" for each in config.modules_to_save or ())
    whole = [name for name, _ in model.named_modules() if f".{llada_name(name)}".endswith(endings)]
    config = replace(
        config,
        target_modules=layers,
        modules_to_save=whole or None,
        layers_to_transform=None,
        layers_pattern=None,
    )
    adapted = PeftModel(model, config)
    tensors = {PEFT_PREFIX + own: stored[name].read() for name, own in names.items()}
    result = set_peft_model_state_dict(adapted, tensors)
    if wrong := [*result.unexpected_keys, *(name for name in result.missing_keys if ".lora_" in name)]:
        raise UserError(f"The adapter in {folder} does not fit its config or its base, at {some(wrong, 3)}.")
    return adapted


def _as_llama_config(checkpoint: Checkpoint) -> LlamaConfig:
    settings, file = checkpoint.settings, checkpoint.folder / "config.json"
    unsupported = [key for key, value in _LLAMA_SETTINGS.items() if settings.get(key, value) != value]
    unsupported += [key for key in _MUST_BE_OFF if settings.get(key)]
    if unsupported:
        found = ", ".join(f"{key}={settings[key]!r}" for key in unsupported)
        raise UserError(f"{file} has {found}. Only the architecture of LLaDA-8B is supported.")
    try:
        return LlamaConfig(
            vocab_size=settings.get("embedding_size") or settings["vocab_size"],
            hidden_size=settings["d_model"],
            intermediate_size=settings.get("mlp_hidden_size") or settings["mlp_ratio"] * settings["d_model"],
            num_hidden_layers=settings["n_layers"],
            num_attention_heads=settings["n_heads"],
            num_key_value_heads=settings.get("n_kv_heads") or settings["n_heads"],
            max_position_embeddings=settings["max_sequence_length"],
            rms_norm_eps=settings["rms_norm_eps"],
            rope_parameters={"rope_type": "default", "rope_theta": settings["rope_theta"]},
            attention_dropout=settings.get("attention_dropout", 0.0),
            tie_word_embeddings=settings["weight_tying"],
            bos_token_id=None,
            eos_token_id=settings["eos_token_id"],
            mask_token_id=settings["mask_token_id"],
        )
    except KeyError as error:
        raise UserError(f"{file} lacks the key {error}.") from error
