"""Fuses the vocabulary head and its cross-entropy into one module."""

from typing import Any

import torch
import torch.nn.functional as F
from peft.tuners.lora import LoraLayer
from torch import Tensor, nn

from monet_ds.config.schema import Kernels
from monet_ds.data.tensors import Targets
from monet_ds.distributed.zero.parameters import full_shape
from monet_ds.models.lora import ADAPTER
from monet_ds.models.new_tokens import TokenRows
from monet_kernels import masked_diffusion_loss, token_log_probs
from monet_kernels.loss.matmul import Sampling


class FusedHead(nn.Module):
    """Shares the parameters of a model's head, and returns the weighted sum of the token losses.

    ZeRO-3 gathers a module's own parameters around its forward and backward passes. Since this module owns
    them all, each pass takes one all-gather, however many targets a rank has.
    """

    token_ids: Tensor
    token_columns: Tensor
    """This [vocabulary, new tokens] matrix holds a one-hot column for each new token."""

    def __init__(self, head: Any, token_rows: TokenRows | None, backend: Kernels) -> None:
        super().__init__()
        self.backend = backend
        self.weight = head.weight
        self.has_lora = isinstance(head, LoraLayer)
        if self.has_lora:
            self.lora_a, self.lora_b = head.lora_A[ADAPTER].weight, head.lora_B[ADAPTER].weight
            self.lora_scaling = head.scaling[ADAPTER]
            self.lora_dropout = nn.Dropout(getattr(head.lora_dropout[ADAPTER], "p", 0.0))
        self.token_rows = None if token_rows is None else token_rows.rows
        if token_rows is not None:
            columns = F.one_hot(token_rows.ids, full_shape(self.weight)[0]).T.contiguous()
            self.register_buffer("token_ids", token_rows.ids, persistent=False)
            self.register_buffer("token_columns", columns.to(self.weight.dtype), persistent=False)

    def forward(
        self,
        hidden: Tensor,
        *,
        targets: Targets,
        token_losses: Tensor | None = None,
        sampling: Sampling | None = None,
    ) -> Tensor:
        """Returns the summed loss. If `token_losses` is given, it receives each target's cross-entropy.

        With `sampling`, it instead returns each target's log-probability, and ignores their weights.
        """
        hidden = hidden.flatten(0, 1)[targets.rows]
        # The loss adds `reduced @ expansions.T` to the logits, as a low-rank update.
        reduced, expansions = [], []
        if self.has_lora:
            reduced.append(F.linear(self.lora_dropout(hidden), self.lora_a) * self.lora_scaling)
            expansions.append(self.lora_b)
        if self.token_rows is not None:
            # Replacing the new tokens' weights in the head is a low-rank update too, so the head is not
            # copied.
            reduced.append(F.linear(hidden, self.token_rows - self.weight[self.token_ids]))
            expansions.append(self.token_columns)
        lora = (torch.cat(reduced, 1), torch.cat(expansions, 1)) if reduced else None
        if sampling:
            return token_log_probs(
                hidden, self.weight, targets.token_ids, lora, self.backend, **sampling._asdict()
            )
        return masked_diffusion_loss(
            hidden,
            self.weight,
            targets.token_ids,
            targets.weights,
            lora=lora,
            rows=torch.arange(len(hidden), device=hidden.device),
            backend=self.backend,
            token_losses=token_losses,
        )
