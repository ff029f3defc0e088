"""Cutting a long document into rows, at paragraph breaks where it has them."""

from collections.abc import Sequence

import numpy as np


def split_document(
    token_ids: list[int], max_length: int, breaks: Sequence[Sequence[int]], ends: Sequence[int] = ()
) -> list[list[int]]:
    """Again and again at the break nearest the middle, which is dropped. Without one, into fixed chunks.

    `breaks` are the ways in which the tokenizer writes a blank line. `ends` are tokens that join one to
    other text, such as a full stop, and so are kept.
    """
    tokens, pieces, waiting = np.array(token_ids), list[list[int]](), [(0, len(token_ids))]
    while waiting:
        start, end = waiting.pop()
        found = _middle_break(tokens[start:end], breaks, ends) if end - start > max_length else None
        if found:
            waiting += [(start + found[1], end), (start, start + found[0])]
        else:
            pieces += [
                token_ids[first : min(end, first + max_length)] for first in range(start, end, max_length)
            ]
    return pieces


def _middle_break(
    tokens: np.ndarray, breaks: Sequence[Sequence[int]], ends: Sequence[int]
) -> tuple[int, int] | None:
    found = [(np.flatnonzero(np.isin(tokens[:-1], ends)) + 1, 0)]
    for spelling in (each for each in breaks if 0 < len(each) <= len(tokens)):
        windows = np.lib.stride_tricks.sliding_window_view(tokens, len(spelling))
        found.append((np.flatnonzero((windows == spelling).all(1)), len(spelling)))
    spans = ((start, start + size) for starts, size in found for start in starts.tolist())
    return min(spans, key=lambda span: abs(sum(span) - len(tokens)), default=None)
