"""Builds the attention masks of the scoring pass and of the rollout from each token's role.

The scoring pass computes the losses, and the rollout produces the latents.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor

from monet_ds.models.token_spans import MaskRule
from monet_ds.recipes.latent.config import MaskSection


@dataclass(frozen=True)
class Roles:
    """Holds each token's role, in [batch, length] tensors that mean the same as those of `Layout`.

    Padding is on the right, where the causal mask hides it.
    """

    auxiliary_image: Tensor
    block: Tensor
    in_lead_in: Tensor
    is_question_image: Tensor
    is_question_text: Tensor
    in_observation: Tensor
    mask_settings: MaskSection
    hides_images: bool
    """This is true if some auxiliary image is visible only to the slots of its own block."""

    def rules(self) -> tuple[MaskRule | None, MaskRule | None]:
        """Returns the mask rules for scoring and for the rollout. Both are None if attention is causal.

        In scoring, an auxiliary image is visible only to the slots of its own block. In the rollout, the
        tokens from an image through its slots see all earlier auxiliary images. Otherwise the first latent,
        which is the output at the block's opening token, could not depend on the image.
        """
        if self.is_causal:
            return None, None
        # Tokens whose roles all agree are of one kind, so the rule is evaluated on one token of each kind.
        roles = [value.numpy().astype(int) for value in vars(self).values() if isinstance(value, Tensor)]
        codes = np.ravel_multi_index(roles, [role.max() + 1 for role in roles])
        _, representatives, kinds = np.unique(codes.ravel(), return_index=True, return_inverse=True)
        one_of_each = self.changed(lambda values: values.flatten()[representatives][None])
        queries, keys = torch.meshgrid([torch.arange(len(representatives))] * 2, indexing="ij")
        scoring, rollout = (
            MaskRule(
                kinds.reshape(codes.shape), one_of_each._sees(in_rollout, 0 * keys, queries, keys).numpy()
            )
            for in_rollout in (False, True)
        )
        return scoring, rollout

    def decoding_mask(self, queries: Tensor, keys: Tensor, in_rollout: bool = True) -> Tensor:
        """Returns the mask for decoding. `queries` and `keys` are columns, with -1 for padding.

        Padding attends only to padding, itself included, so that no query's softmax is empty. It takes the
        role of the first token, which is text that no rule hides.
        """
        rows = torch.arange(len(queries), device=queries.device)[:, None, None]
        queries, keys = queries[:, :, None], keys[:, None, :]
        mask = (keys <= queries) & ((keys < 0) == (queries < 0))
        return mask & self._sees(in_rollout, rows, queries.clamp(min=0), keys.clamp(min=0))

    def changed(self, change: Callable[[Tensor], Tensor]) -> "Roles":
        """Returns a copy in which `change` has been applied to every tensor."""
        tensors = {name: value for name, value in vars(self).items() if isinstance(value, Tensor)}
        return replace(self, **{name: change(value) for name, value in tensors.items()})  # type: ignore[arg-type]

    @property
    def is_causal(self) -> bool:
        """Returns whether the masks hide nothing but later tokens."""
        mask_settings = self.mask_settings
        return not (
            self.hides_images
            or mask_settings.has_bottleneck
            or mask_settings.hide_slots
            or mask_settings.hide_question_images
            or mask_settings.confine_observations
        )

    def _sees(self, in_rollout: bool, rows: Tensor, queries: Tensor, keys: Tensor) -> Tensor:
        """Returns whether each query may attend to its key, leaving causality aside."""
        query, key = (rows, queries), (rows, keys)
        block, sees = self.block[query], torch.ones_like(keys, dtype=torch.bool)
        # A strict bottleneck scores with blind slots, so only the latents that they are fed carry an image.
        slots_see_images = in_rollout or self.mask_settings.bottleneck != "strict"
        if self.hides_images:
            image = self.auxiliary_image[key]
            sees = (image == 0) | ((image == block) & slots_see_images)
            if in_rollout:
                sees = sees | (self.in_lead_in[query] | (block > 0))
        if self.mask_settings.has_bottleneck:
            may_look = self.is_question_image[query] | ((block > 0) & slots_see_images)
            sees = sees & (~self.is_question_image[key] | may_look)
        if self.mask_settings.hide_slots:
            sees = sees & ((self.block[key] == 0) | (block > 0))
        if self.mask_settings.hide_question_images:
            sees = sees & (~self.is_question_image[key] | self.is_question_image[query])
        if self.mask_settings.confine_observations:
            sees = sees & (~self.in_observation[query] | self.is_question_text[key] | (self.block[key] > 0))
        return sees
