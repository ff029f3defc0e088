"""Decides from a run's evaluations whether its answers bypass the latents, and names the remedies."""

from collections.abc import Mapping, Sequence
from typing import Any

SWAP_METRICS = ("loss_own_latents", "loss_zeroed", "loss_swapped", "swap_gap")
"""These are the swap test's three losses a token, and the last of them minus the first."""
ROW_GAP = "swap_gap_per_row"
"""This is that gap summed over a row's tokens, without weights, so a long answer does not dilute it."""

_MIN_IMPROVEMENT = 0.1
"""Training has made progress once a held-out loss has fallen by this share."""
_NEGLIGIBLE_NATS = 0.2
"""With a smaller gap, a row's answer keeps over four fifths of its probability in the swap."""
_EVALUATIONS_WITHOUT_GAP = 2


def bypass_warnings(settings: Mapping[str, Any], history: Mapping[str, Sequence[float]]) -> list[str]:
    """Returns a warning if training has made progress, yet the last evaluations show no gap.

    Progress is that of the alignment, or of the loss in a run without alignment.
    """
    gaps = history.get(f"eval/{ROW_GAP}", ())[-_EVALUATIONS_WITHOUT_GAP:]
    name = "alignment" if any(history.get("eval/alignment", ())) else "loss"
    progress = history.get(f"eval/{name}", ())
    has_no_gap = len(gaps) == _EVALUATIONS_WITHOUT_GAP and max(gaps) < _NEGLIGIBLE_NATS
    if not (has_no_gap and progress and progress[-1] < (1 - _MIN_IMPROVEMENT) * progress[0]):
        return []
    return [
        f"The latents are bypassed so far. The held-out {name} has improved from {progress[0]:.3g} to "
        f"{progress[-1]:.3g}, but a row's answer is about as likely with the latents of a row whose answer "
        f"differs: the gap is {gaps[-1]:.3f} nats a row. {_remedies(settings)} See docs/bypass.md."
    ]


def _remedies(settings: Mapping[str, Any]) -> str:
    """Names the remedies that the run does not use yet."""
    bottleneck, lifts = (
        settings.get("latent.masks.bottleneck", "none"),
        settings.get("latent.lift_bottleneck_after"),
    )
    if bottleneck == "strict" and not lifts:
        return "Under a strict bottleneck, this means that the model has not yet learnt to use the image."
    if settings.get("latent.masks.hide_slots") or settings.get("latent.masks.hide_question_images"):
        return (
            "To make them matter, replace hide_slots and hide_question_images with latent.masks.bottleneck."
        )
    remedies = {
        "set latent.masks.bottleneck=slots, so that only the slots see the image": bottleneck == "none",
        "set latent.masks.bottleneck=strict, so that only the latents carry it": bottleneck != "strict",
        "if the bottleneck has been lifted, keep it with latent.lift_bottleneck_after=null": lifts,
        "blank the auxiliary image's region with latent.blanking.share in stages 1 and 2": not settings.get(
            "latent.blanking.share"
        ),
    }
    listed = "; or ".join(remedy for remedy, is_open in remedies.items() if is_open)
    return f"To make them matter, {listed}. latent.pause_tokens=true trains the control."
