"""Process settings that must be in place before torch's neighbours are imported."""

import os
import socket
import sys
import warnings
from pathlib import Path


def prepare_process(kernels: str) -> None:
    """Quieten the libraries and pick the device. Whatever the user has set stays."""
    os.environ.setdefault("TOKENIZERS_PARALLELISM", "false")
    os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")
    if os.environ.get("RANK", "0") != "0" or not sys.stderr.isatty():
        os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")
    warnings.filterwarnings("ignore", r"`torch\.distributed\.\w+` is deprecated", FutureWarning)
    warnings.filterwarnings("ignore", "Image size .* could be decompression bomb")  # we state our own limit
    # DeepSpeed looks for ninja on PATH, which lacks it when the environment was not activated.
    os.environ["PATH"] = os.pathsep.join(
        [os.environ.get("PATH", os.defpath), str(Path(sys.executable).parent)]
    )

    import torch

    if not torch.cuda.is_available():
        os.environ.setdefault("DS_ACCELERATOR", "cpu")
        if kernels == "triton":
            os.environ["TRITON_INTERPRET"] = "1"
    if "OMP_NUM_THREADS" not in os.environ:
        ranks_on_node = int(os.environ.get("LOCAL_SIZE", "1"))
        torch.set_num_threads(max(1, torch.get_num_threads() // ranks_on_node))


def free_port() -> int:
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]
