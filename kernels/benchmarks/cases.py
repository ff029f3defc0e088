"""Each op beside its peers, and beside the least work that it could be."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial

import torch
import torch.nn.functional as F
from peers import LOSS_PEERS, Loss, eager_loss
from torch import Tensor

from monet_kernels import adaptive_latent_pool, latent_alignment_loss, masked_diffusion_loss

Call = Callable[[], Sequence[Tensor]]
OURS = "fused"


@dataclass(frozen=True)
class Case:
    name: str
    shape: str
    expected: Call
    """The value and any gradients, in fp32."""
    variants: dict[str, Call]
    """The first is the baseline."""
    floor: tuple[str, Callable[[], object]]


def loss_case(
    rows: int, width: int, vocab: int, mask_rate: float, train_head: bool, peers: bool, like: Tensor
) -> Case:
    """Forward and backward."""
    hidden = like.new_empty(rows, width).normal_().requires_grad_()
    head = like.new_empty(vocab, width).normal_(std=width**-0.5).requires_grad_(train_head)
    targets = torch.randint(vocab, (rows,), device=like.device)
    is_masked = torch.randperm(rows, device=like.device) < max(1, round(rows * mask_rate))
    weights = (torch.rand(rows, device=like.device) + 0.5) * is_masked
    # Like ours, a peer is told the rows, so that neither waits for the device.
    masked, ignoring = is_masked.nonzero().flatten(), targets.masked_fill(~is_masked, -100)

    def on_all_rows(loss: Loss) -> Tensor:
        return loss(hidden, head, ignoring, weights)

    def on_masked_rows(loss: Loss) -> Tensor:
        return loss(hidden[masked], head, targets[masked], weights[masked])

    def in_fp32() -> Tensor:
        return eager_loss(hidden[masked].float(), head.float(), targets[masked], weights[masked])

    forwards: dict[str, Callable[[], Tensor]] = {}
    for name, loss in ({"eager": eager_loss} | (LOSS_PEERS if peers else {})).items():
        forwards[f"{name}, all rows"] = partial(on_all_rows, loss)
        forwards[f"{name}, masked rows"] = partial(on_masked_rows, loss)
    ours = partial(masked_diffusion_loss, hidden, head, targets, weights)
    forwards[f"{OURS}, PyTorch"] = partial(ours, rows=masked, backend="torch")
    if like.is_cuda:
        forwards[f"{OURS}, Triton"] = partial(ours, rows=masked, backend="triton")
        forwards[f"{OURS}, Triton, finding the rows"] = partial(ours, backend="triton")

    def with_gradients(forward: Callable[[], Tensor]) -> Sequence[Tensor]:
        loss = forward()
        return loss.detach(), *torch.autograd.grad(loss, [hidden, head] if train_head else [hidden])

    return Case(
        f"loss, {'trained' if train_head else 'frozen'} head",
        f"N={rows} H={width} V={vocab}, {mask_rate:.0%} masked",
        partial(with_gradients, in_fp32),
        {name: partial(with_gradients, forward) for name, forward in forwards.items()},
        ("the products alone", partial(_products, hidden.detach()[masked], head.detach(), train_head)),
    )


def _products(hidden: Tensor, head: Tensor, train_head: bool) -> object:
    logits = hidden @ head.T
    return logits @ head, logits.T @ hidden if train_head else None


def pool_case(layers: int, tokens: int, width: int, backward: bool, like: Tensor) -> Case:
    """Two images that cover about half of the tokens, pooled to 8 latents each."""
    states = [like.new_empty(tokens, width).normal_().requires_grad_(backward) for _ in range(layers)]
    images = [torch.arange(tokens // 8, tokens // 2 + 3), torch.arange(3 * tokens // 4, 7 * tokens // 8 + 1)]
    index, offsets = torch.cat(images), torch.tensor([0, len(images[0]), len(images[0]) + len(images[1])])
    images = [image.to(like.device) for image in images]
    upstream = like.new_empty(layers, 2 * 8, width).normal_()

    def eager(dtype: torch.dtype) -> Tensor:
        stacked = torch.stack(states).to(dtype)
        return torch.cat([F.adaptive_avg_pool1d(stacked[:, image].mT, 8).mT for image in images], 1)

    def with_gradients(forward: Callable[[], Tensor]) -> Sequence[Tensor]:
        pooled = forward()
        return pooled.detach(), *(torch.autograd.grad(pooled, states, upstream) if backward else ())

    ours = partial(adaptive_latent_pool, states, index, offsets, 8)
    forwards: dict[str, Callable[[], Tensor]] = {
        "stack, gather, pool": partial(eager, like.dtype),
        f"{OURS}, PyTorch": partial(ours, backend="torch"),
    }
    if like.is_cuda:
        forwards[f"{OURS}, Triton"] = partial(ours, backend="triton")
    # The op reads the images' states, and backward writes every gradient. A copy moves each byte twice.
    source = like.new_empty(layers * (len(index) + tokens * backward) * width // 2).normal_()
    return Case(
        "pooling, with backward" if backward else "pooling, forward",
        f"{layers} x {tokens} x {width}",
        partial(with_gradients, partial(eager, torch.float32)),
        {name: partial(with_gradients, forward) for name, forward in forwards.items()},
        ("a copy that moves as many bytes", partial(torch.empty_like(source).copy_, source)),
    )


def align_case(layers: int, tokens: int, width: int, like: Tensor) -> Case:
    """Forward and backward at 32 positions. Each layer's gradient is used and dropped, as in a decoder."""
    aligned = 32
    index = torch.arange(aligned) + tokens // 2
    start = like.new_empty(tokens, width).normal_().requires_grad_()
    states = [start]
    for _ in range(layers - 1):
        states.append(states[-1] + like.new_empty(width).normal_())
    targets = like.new_empty(layers, aligned, width).normal_()
    weights, positions = like.new_full((aligned,), 1 / aligned, dtype=torch.float32), index.to(like.device)

    def eager(gather: Callable[[], Tensor]) -> Tensor:
        return (1 - F.cosine_similarity(gather().float(), targets.float(), dim=-1)).mean()

    def with_gradients(forward: Callable[[], Tensor]) -> Sequence[Tensor]:
        loss = forward()
        return loss.detach(), *torch.autograd.grad(loss, start, retain_graph=True)

    ours = partial(latent_alignment_loss, states, index, targets, weights)
    forwards: dict[str, Callable[[], Tensor]] = {
        "stack, gather, cosine": partial(eager, lambda: torch.stack(states)[:, positions]),
        "gather, stack, cosine": partial(eager, lambda: torch.stack([each[positions] for each in states])),
        f"{OURS}, PyTorch": partial(ours, backend="torch"),
    }
    if like.is_cuda:
        forwards[f"{OURS}, Triton"] = partial(ours, backend="triton")

    def add_up() -> None:
        total = torch.zeros_like(start)
        for _ in range(layers - 1):
            total += torch.zeros_like(start)

    return Case(
        "alignment, with backward",
        f"{layers} x {tokens} x {width}",
        partial(with_gradients, forwards["gather, stack, cosine"]),
        {name: partial(with_gradients, forward) for name, forward in forwards.items()},
        ("adding up as many gradients", add_up),
    )
