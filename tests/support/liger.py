from contextlib import ExitStack
from unittest import mock

import torch
import triton.language as tl

from monet_ds.models import options


def liger_in_the_interpreter():
    """A context. Liger's norm calls CUDA's own `rsqrt`, for which Triton's interpreter has no stand-in."""
    patches = ExitStack()
    if not torch.cuda.is_available():
        patches.enter_context(mock.patch("liger_kernel.ops.rms_norm.rsqrt", lambda x: tl.rsqrt(x)))
        patches.enter_context(mock.patch.object(options, "liger_on", lambda _, config: config.train.liger))
    return patches
