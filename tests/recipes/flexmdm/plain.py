"""FlexMDM in plain PyTorch, row by row and with full logits. Its modules have the authors' names."""

import math

import numpy as np
import torch
import torch.nn.functional as F
from torch import nn

OUR_NAMES = {"additions.time_mlp": "time_mlp", "additions.length_head": "scalar_length_head"}


class PlainFlex(nn.Module):
    def __init__(self, backbone, width, group_size):
        super().__init__()
        self.backbone, self.width, self.group_size = backbone, width, group_size
        self.time_mlp = nn.Sequential(nn.Linear(width, 4 * width), nn.SiLU(), nn.Linear(4 * width, width))
        head = {"norm": nn.LayerNorm(width), "proj1": nn.Linear(width, width), "proj2": nn.Linear(width, 1)}
        self.scalar_length_head, self.maps = nn.ModuleDict(head), []
        for name, module in list(backbone.named_modules()):
            if name.endswith(("model.norm", "ln_f")):
                module.register_forward_hook(lambda _, __, output: setattr(self, "final", output))
            elif name.rpartition(".")[2].isdigit():
                if int(name.rpartition(".")[2]) % group_size == 0:
                    self.maps.append(nn.Linear(width, 2 * width))
                module.temb_mod = self.maps[-1]
                for norm in (child for own, child in module.named_children() if own.endswith("norm")):
                    norm.register_forward_hook(
                        lambda _, __, y, shared=self.maps[-1]: self.modulate(shared, y)
                    )

    def modulate(self, shared, normed):
        scale, shift = shared(self.embedded).chunk(2)
        return (1 + scale) * normed + shift

    def load_additions(self, tensors):
        for ours, theirs in OUR_NAMES.items():
            getattr(self, theirs).load_state_dict(_under(tensors, ours))
        for number, shared in enumerate(self.maps):
            shared.load_state_dict(_under(tensors, f"additions.modulations.{number}"))
        return self

    def forward(self, ids, time, **options):
        """The logits and the gap of each position of one row."""
        rates = [10_000 ** (-k / (self.width // 2)) for k in range(self.width // 2)]
        self.embedded = self.time_mlp(
            torch.tensor([wave(time * f) for wave in (math.cos, math.sin) for f in rates])
        )
        output, head = self.backbone(input_ids=torch.tensor([ids]), **options), self.scalar_length_head
        gaps = 1024 * F.softplus(head.proj2(F.gelu(head.proj1(head.norm(self.final[0])))))
        return getattr(output, "logits", output)[0], gaps[:, 0]


def _under(tensors, prefix):
    return {name[len(prefix) + 1 :]: each for name, each in tensors.items() if name.startswith(f"{prefix}.")}


def cdf(name, t):
    return t if name == "linear" else math.exp(-(10 ** (1 - t)) * 0.01**t)


def hazard(name, t):
    return (cdf(name, t + 1e-7) - cdf(name, t - 1e-7)) / 2e-7 / (1 - cdf(name, t))


def quantile(name, u):
    return u if name == "linear" else (math.log(10) - math.log(-math.log(u))) / math.log(1000)


def draw_states(settings, length, noised, t, rng):
    """'absent', 'masked' or 'clean' for each token."""
    states, (first, second) = ["clean"] * length, rng.random((2, len(noised)))
    for place, u, v in zip(noised, first, second, strict=True):
        inserted = min(1, max(0, quantile(settings.insertion_schedule, u)))
        passed = cdf(settings.unmasking_schedule, inserted)
        is_masked = cdf(settings.unmasking_schedule, t) < passed + (1 - passed) * v
        states[place] = "absent" if t < inserted else "masked" if is_masked else "clean"
    return states


def unweighted_losses(predict, ids, states, mask_id, pad_id, width=None):
    """Of one row: the sums of the cross-entropies and of the gaps' divergences."""
    shown, gaps, targets = [], [0], {}
    for token, state in zip(ids, states, strict=True):
        if state == "absent":
            gaps[-1] += 1
            continue
        if state == "masked":
            targets[len(shown)] = token
        shown.append(mask_id if state == "masked" else token)
        gaps.append(0)
    logits, predicted = predict(shown + [pad_id] * ((width or len(gaps)) - len(shown)))
    unmasking = sum(
        (-logits[place].log_softmax(0)[token] for place, token in targets.items()), torch.zeros(())
    )
    floored = (max(size, 1e-6) for size in gaps)
    return unmasking, sum(g - c + c * torch.log(c / g) for c, g in zip(floored, predicted, strict=False))


def strata(draws):
    seed, purpose, first_place = draws[0].rng.bit_generator.seed_seq.entropy
    return np.random.default_rng([seed, 4, purpose, first_place]).permutation(len(draws))
