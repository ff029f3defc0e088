"""`latent.resident_weights`: whether weights stay whole through the rollout and the probe."""

import psutil
import torch
from torch import nn

from monet_ds import distributed
from monet_ds.environment import ranks_on_node
from monet_ds.errors import UserError
from monet_ds.models.resident import has_plain_shards, is_sharded
from monet_ds.progress import say
from monet_ds.recipes.latent.config import Residence
from monet_ds.sizes import format_bytes

_ADAM_MOMENT_BYTES = 8


def decide_residence(wanted: Residence, model: nn.Module, needed: int) -> bool:
    """Every rank must call this, and all get the same answer."""
    if not is_sharded(model):
        return True
    if not has_plain_shards(model):
        if wanted == "always":
            raise UserError(
                "latent.resident_weights=always needs weights that are neither on NVMe nor quantised."
            )
        return False
    if wanted != "auto":
        return wanted == "always"
    if distributed.max_over_ranks(needed > _room(model)):
        say(
            f"The decoder's {format_bytes(needed)} have no room to stay whole, so every latent gathers them "
            "anew. latent.resident_weights=always would try even so."
        )
        return False
    return True


def _room(model: nn.Module) -> int:
    """Half of what is free once Adam has its moments. The rest is for activations."""
    trained = sum(distributed.full_shape(each).numel() for each in model.parameters() if each.requires_grad)
    return (_free_bytes() - _ADAM_MOMENT_BYTES * trained // distributed.world_size()) // 2


def _free_bytes() -> int:
    if torch.cuda.is_available():
        return torch.cuda.mem_get_info()[0] + torch.cuda.memory_reserved() - torch.cuda.memory_allocated()
    return psutil.virtual_memory().available // ranks_on_node()
