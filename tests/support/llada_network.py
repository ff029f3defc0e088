"""A plain network with LLaDA's module names, from its description. It stands for the authors' class."""

import json

import torch
import torch.nn.functional as F
from safetensors.torch import load_file
from torch import nn


class Block(nn.Module):
    def __init__(self, config):
        super().__init__()
        width, inner, self.config = config["d_model"], config["mlp_hidden_size"], config
        self.attn_norm, self.ff_norm = (nn.RMSNorm(width, config["rms_norm_eps"]) for _ in range(2))
        self.q_proj, self.k_proj, self.v_proj, self.attn_out = (
            nn.Linear(width, width, False) for _ in range(4)
        )
        self.ff_proj, self.up_proj = (nn.Linear(width, inner, False) for _ in range(2))
        self.ff_out = nn.Linear(inner, width, False)

    def forward(self, x):
        normed = self.attn_norm(x)
        q, k, v = (
            layer(normed).unflatten(-1, (self.config["n_heads"], -1)).transpose(1, 2)
            for layer in (self.q_proj, self.k_proj, self.v_proj)
        )
        x = x + self.attn_out(
            F.scaled_dot_product_attention(self.turn(q), self.turn(k), v).transpose(1, 2).flatten(2)
        )
        normed = self.ff_norm(x)
        return x + self.ff_out(F.silu(self.ff_proj(normed)) * self.up_proj(normed))

    def turn(self, x):
        (a, b), half = x.chunk(2, -1), x.shape[-1] // 2
        angle = torch.arange(x.shape[2])[:, None] * self.config["rope_theta"] ** -(torch.arange(half) / half)
        return torch.cat([a * angle.cos() - b * angle.sin(), b * angle.cos() + a * angle.sin()], -1)


class LladaNetwork(nn.Module):
    def __init__(self, folder):
        """It loads strictly, by LLaDA's config keys and tensor names."""
        super().__init__()
        config = json.loads((folder / "config.json").read_text())
        width, vocab = config["d_model"], config["embedding_size"]
        parts = {
            "wte": nn.Embedding(vocab, width),
            "blocks": nn.ModuleList(Block(config) for _ in range(config["n_layers"])),
            "ln_f": nn.RMSNorm(width, config["rms_norm_eps"]),
        }
        if not config["weight_tying"]:
            parts["ff_out"] = nn.Linear(width, vocab, False)
        self.model = nn.ModuleDict({"transformer": nn.ModuleDict(parts)})
        self.load_state_dict(load_file(folder / "model.safetensors"))

    def forward(self, input_ids):
        parts = self.model.transformer
        x = parts.wte(input_ids)
        for block in parts.blocks:
            x = block(x)
        return parts.ff_out(parts.ln_f(x)) if "ff_out" in parts else parts.ln_f(x) @ parts.wte.weight.T
