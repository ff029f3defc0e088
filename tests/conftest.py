import os
from pathlib import Path

import pytest
import torch
from hypothesis import settings

# Before anything imports Triton or DeepSpeed.
if not torch.cuda.is_available():
    os.environ.setdefault("TRITON_INTERPRET", "1")
    os.environ.setdefault("DS_ACCELERATOR", "cpu")
os.environ["HF_HUB_OFFLINE"] = "1"

collect_ignore = ["two_hosts"]  # `make test-cluster` names it
pytest.register_assert_rewrite("tests.support")
settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=25)
settings.load_profile("seeded")


@pytest.fixture(scope="session", autouse=True)
def private_caches(tmp_path_factory):
    """Indexes go under the test's own folder. DeepSpeed's compiled optimiser stays where it is."""
    extensions = Path(os.environ.get("XDG_CACHE_HOME", Path.home() / ".cache")) / "torch_extensions"
    os.environ.setdefault("TORCH_EXTENSIONS_DIR", str(extensions))
    os.environ["XDG_CACHE_HOME"] = str(tmp_path_factory.mktemp("cache"))


@pytest.fixture(scope="session")
def tiny_qwen(tmp_path_factory):
    from monet_ds.presets.tiny_models import write_qwen3_vl
    from tests.support.checkpoints import TEXTS

    folder = tmp_path_factory.mktemp("qwen")
    write_qwen3_vl(folder, TEXTS, width=32)
    return folder


@pytest.fixture(scope="session")
def tiny_qwen25(tmp_path_factory):
    from tests.support.checkpoints import TEXTS
    from tests.support.qwen2_5_vl import write_qwen2_5_vl

    folder = tmp_path_factory.mktemp("qwen25")
    write_qwen2_5_vl(folder, TEXTS, width=32)
    return folder


@pytest.fixture(scope="session")
def tiny_llada(tmp_path_factory):
    from monet_ds.presets.tiny_models import write_llada
    from tests.support.checkpoints import TEXTS

    folder = tmp_path_factory.mktemp("llada")
    write_llada(folder, TEXTS, width=32)
    return folder


@pytest.fixture(scope="session")
def tiny_families(tmp_path_factory):
    """A folder with a model of each newer diffusion family."""
    from monet_ds.presets.tiny_families import Sizes, write_family
    from tests.support.checkpoints import FAMILIES, TEXTS

    folder = tmp_path_factory.mktemp("families")
    for family in FAMILIES:
        write_family(folder / family, family, TEXTS, Sizes(width=32, layers=3, mlp_width=48, experts=16))
    return folder


@pytest.fixture(scope="session")
def tiny_media(tmp_path_factory):
    """The preset's folder. Tests that change anything in it take a copy."""
    from tests.support.ranks import command

    folder = tmp_path_factory.mktemp("media")
    assert "monet-ds data encode" in command(1, "init", "tiny-media", folder)
    return folder


def pytest_configure(config):
    """A worker and its ranks keep to their own cores, or each collective waits out another's time slice."""
    if worker := getattr(config, "workerinput", None):
        cores, number = sorted(os.sched_getaffinity(0)), int(worker["workerid"].removeprefix("gw"))
        os.sched_setaffinity(0, cores[number :: worker["workercount"]] or cores)


def pytest_collection_modifyitems(items):
    """These files take longest, and should not be left to one worker at the end."""
    longest = ("tests/recipes/", "tests/cli/", "tests/two_hosts/test_pipeline.py")
    items.sort(key=lambda item: not item.nodeid.startswith(longest))
