"""The two attention masks, built from a few numbers for each token."""

from collections.abc import Callable
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from monet_ds.recipes.latent.config import MaskSection


@dataclass(frozen=True)
class Roles:
    """[batch, length] each, as in Layout. Padding is on the right, where causality hides it."""

    auxiliary_image: Tensor
    block: Tensor
    in_lead_in: Tensor
    is_question_image: Tensor
    is_question_text: Tensor
    in_observation: Tensor
    switches: MaskSection
    hides_images: bool
    """Whether some auxiliary image is for its own slots alone."""

    def scoring_mask(self, length: int) -> Tensor | None:
        """An auxiliary image is visible only to the slots of its own block. None is plainly causal."""
        columns = self._first(length)
        return None if self._is_causal else self._mask(columns, columns, torch.zeros_like(columns).bool())

    def rollout_mask(self, queries: Tensor, keys: Tensor) -> Tensor:
        """The scoring mask for text, but from an image through its slots all auxiliary images show.

        Otherwise the first latent, which is the output at the block's opening token, would be blind
        to the image. `queries` and `keys` are columns, with -1 for a filler.
        """
        return self._mask(queries, keys, _take(self.in_lead_in | (self.block > 0), queries))

    def replay_mask(self, length: int) -> Tensor | None:
        """The rollout mask, for one parallel pass."""
        columns = self._first(length)
        return None if self._is_causal else self.rollout_mask(columns, columns)

    def changed(self, change: Callable[[Tensor], Tensor]) -> "Roles":
        tensors = {name: value for name, value in vars(self).items() if isinstance(value, Tensor)}
        return replace(self, **{name: change(value) for name, value in tensors.items()})  # type: ignore[arg-type]

    @property
    def _is_causal(self) -> bool:
        switches = self.switches
        return not (
            self.hides_images
            or switches.hide_slots
            or switches.hide_question_images
            or switches.confine_observations
        )

    def _first(self, length: int) -> Tensor:
        return torch.arange(length, device=self.block.device).expand(len(self.block), -1)

    def _mask(self, queries: Tensor, keys: Tensor, sees_images: Tensor) -> Tensor:
        def query(values: Tensor) -> Tensor:
            return _take(values, queries)[:, :, None]

        def key(values: Tensor) -> Tensor:
            return _take(values, keys)[:, None, :]

        mask, is_slot = _causal(queries, keys), self.block > 0
        if self.hides_images:
            image = key(self.auxiliary_image)
            mask &= (image == 0) | (image == query(self.block)) | sees_images[:, :, None]
        if self.switches.hide_slots:
            mask &= ~key(is_slot) | query(is_slot)
        if self.switches.hide_question_images:
            mask &= ~key(self.is_question_image) | query(self.is_question_image)
        if self.switches.confine_observations:
            mask &= ~query(self.in_observation) | key(self.is_question_text | is_slot)
        return mask


def _take(values: Tensor, columns: Tensor) -> Tensor:
    """A filler counts as the first token, which is text that nothing hides."""
    return values.gather(1, columns.clamp(min=0))


def _causal(queries: Tensor, keys: Tensor) -> Tensor:
    """Fillers see only fillers, themselves included, so that no query's softmax is empty."""
    queries, keys = queries[:, :, None], keys[:, None, :]
    return (keys <= queries) & ((keys < 0) == (queries < 0))
