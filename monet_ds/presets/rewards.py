"""Provides the reward of the tiny presets, written as for TRL. Even a random model's replies differ in it."""

from typing import Any


def letter_share(completions: list[Any], **unused: Any) -> list[float]:
    """Returns the share of each reply's characters that are English letters."""
    texts = [each if isinstance(each, str) else each[0]["content"] for each in completions]
    return [sum(each.isascii() and each.isalpha() for each in text) / (len(text) + 1) for text in texts]
