"""Decides from a run's evaluations whether its answers bypass the latents, and names the remedies."""

from collections.abc import Mapping, Sequence
from typing import Any

SWAP_METRICS = ("loss_own_latents", "loss_zeroed", "loss_swapped", "swap_gap")
"""These are the swap test's three losses, and the last of them minus the first."""

_MIN_IMPROVEMENT = 0.1
"""Training has made progress once a held-out loss has fallen by this share."""
_NEGLIGIBLE_SHARE, _NEGLIGIBLE_NATS = 0.01, 0.002
"""A gap is near zero if it is below this share of the loss, or below this many nats a token."""
_EVALUATIONS_WITHOUT_GAP = 2


def bypass_warnings(settings: Mapping[str, Any], history: Mapping[str, Sequence[float]]) -> list[str]:
    """Returns a warning if training has made progress, yet the last evaluations show no gap.

    Progress is that of the alignment, or of the loss in a run without alignment.
    """
    gaps, losses = (history.get(f"eval/{name}", ()) for name in ("swap_gap", "loss_own_latents"))
    name = "alignment" if any(history.get("eval/alignment", ())) else "loss"
    progress = history.get(f"eval/{name}", ())
    recent = list(zip(gaps, losses, strict=False))[-_EVALUATIONS_WITHOUT_GAP:]
    if (
        len(recent) < _EVALUATIONS_WITHOUT_GAP
        or any(gap >= max(_NEGLIGIBLE_SHARE * loss, _NEGLIGIBLE_NATS) for gap, loss in recent)
        or not (progress and progress[-1] < (1 - _MIN_IMPROVEMENT) * progress[0])
    ):
        return []
    return [
        f"The latents are bypassed so far. The held-out {name} has improved from {progress[0]:.3g} to "
        f"{progress[-1]:.3g}, but with the latents of a row whose answer differs, the loss changes by only "
        f"{gaps[-1]:+.4f} nats a token. {_remedies(settings)} docs/bypass.md has the details."
    ]


def _remedies(settings: Mapping[str, Any]) -> str:
    """Names the remedies that the run does not use yet."""
    bottleneck = settings.get("latent.masks.bottleneck", "none")
    if bottleneck == "strict" and not settings.get("latent.lift_bottleneck_after"):
        return "Under a strict bottleneck, this means that the model has not yet learnt to use the image."
    remedies = {
        "set latent.masks.bottleneck=slots, so that only the slots see the image": bottleneck == "none",
        "set latent.masks.bottleneck=strict, so that only the latents carry it": bottleneck == "none",
        "set latent.masks.bottleneck=strict, since the slots can still read the image": bottleneck == "slots",
        "keep the bottleneck with latent.lift_bottleneck_after=null": settings.get(
            "latent.lift_bottleneck_after"
        ),
        "blank the auxiliary image's region with latent.blanking.share in stages 1 and 2": not settings.get(
            "latent.blanking.share"
        ),
    }
    listed = "; or ".join(remedy for remedy, is_open in remedies.items() if is_open)
    return f"To make them matter, {listed}. latent.pause_tokens=true trains the control."
