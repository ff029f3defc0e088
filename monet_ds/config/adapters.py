"""What a PEFT adapter's config says about the layers that it stores whole."""

from collections.abc import Mapping
from typing import Any

_TOKEN_TABLES = ("embed_tokens", "lm_head", "wte", "transformer.ff_out")


def apart_from_base(adapter: Mapping[str, Any]) -> list[str]:
    """The endings of modules of which PEFT has trained a copy of their own."""
    endings = adapter.get("modules_to_save") or []
    return [each for each in endings if not (adapter.get("ensure_weight_tying") and is_token_table(each))]


def is_token_table(ending: str) -> bool:
    return ending.endswith(_TOKEN_TABLES)
