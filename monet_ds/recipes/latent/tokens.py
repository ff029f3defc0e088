"""Monet's special tokens, and those of Qwen's chat format that the layout relies on."""

from dataclasses import dataclass
from typing import Any

from monet_ds.errors import UserError

SLOT = "<abs_vis_token_pad>"
BLOCK_START = "<abs_vis_token>"
BLOCK_END = "</abs_vis_token>"
OBSERVATION_START = "<observation>"
OBSERVATION_END = "</observation>"
PLACEHOLDER = BLOCK_START + BLOCK_END
# In Monet's order, so that the ids agree with the authors' checkpoints.
LATENT_TOKENS = (SLOT, BLOCK_START, BLOCK_END, OBSERVATION_START, OBSERVATION_END)

VISION_START = "<|vision_start|>"
IMAGE_PAD = "<|image_pad|>"
VISION_END = "<|vision_end|>"
TURN_START = "<|im_start|>"
END_TOKENS = ("<|im_end|>", "<|endoftext|>")


@dataclass(frozen=True)
class TokenIds:
    slot: int
    block_start: int
    block_end: int
    observation_start: int
    observation_end: int
    vision_start: int
    image_pad: int
    vision_end: int
    answer_header: tuple[int, ...]

    @property
    def image_markup(self) -> tuple[int, ...]:
        return self.vision_start, self.image_pad, self.vision_end

    @property
    def unsupervised(self) -> tuple[int, ...]:
        return *self.image_markup, self.slot, self.block_end, self.observation_start, self.observation_end

    @classmethod
    def of(cls, tokenizer: Any) -> "TokenIds":
        added = tokenizer.get_added_vocab()
        tokens = (*LATENT_TOKENS, VISION_START, IMAGE_PAD, VISION_END)
        if missing := [token for token in (*tokens, TURN_START) if token not in added]:
            raise UserError(
                f"The tokenizer in {tokenizer.name_or_path} lacks {missing[0]}. Use the model's own."
            )
        header = tuple(tokenizer.encode(f"{TURN_START}assistant", add_special_tokens=False))
        return cls(*(added[token] for token in tokens), answer_header=header)  # type: ignore[misc]
