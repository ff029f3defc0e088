"""Process settings that must be in place before torch's neighbours are imported."""

import functools
import os
import socket
import sys
import warnings
from pathlib import Path


def prepare_process(kernels: str) -> None:
    """Quieten the libraries and pick the device. Whatever the user has set stays."""
    os.environ.setdefault("TOKENIZERS_PARALLELISM", "false")
    os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")
    if not is_first_rank() or not sys.stderr.isatty():
        os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")
    warnings.filterwarnings("ignore", r"`torch\.distributed\.\w+` is deprecated", FutureWarning)
    warnings.filterwarnings("ignore", "Image size .* could be decompression bomb")  # we state our own limit
    # DeepSpeed looks for ninja on PATH, which lacks it when the environment was not activated.
    folders = [*os.environ.get("PATH", os.defpath).split(os.pathsep), str(Path(sys.executable).parent)]
    os.environ["PATH"] = os.pathsep.join(dict.fromkeys(folders))

    import torch

    if not torch.cuda.is_available():
        os.environ.setdefault("DS_ACCELERATOR", "cpu")
        if kernels == "triton":
            os.environ["TRITON_INTERPRET"] = "1"
    if "OMP_NUM_THREADS" not in os.environ:
        torch.set_num_threads(max(1, _all_threads() // ranks_on_node()))


def make_deterministic() -> None:
    """Before CUDA and NCCL start."""
    import torch.utils.deterministic

    os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
    torch.use_deterministic_algorithms(True)
    torch.backends.cudnn.benchmark = False
    # That would be a pass over every buffer that ZeRO-3 gathers into.
    torch.utils.deterministic.fill_uninitialized_memory = False  # type: ignore[attr-defined]


def is_first_rank() -> bool:
    """It holds before the ranks have met, and after they have parted."""
    return os.environ.get("RANK", "0") == "0"


def ranks_on_node() -> int:
    return int(os.environ.get("LOCAL_SIZE") or os.environ.get("LOCAL_WORLD_SIZE") or 1)


@functools.cache
def _all_threads() -> int:
    import torch

    return torch.get_num_threads()


def free_port() -> int:
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]
