from contextlib import ExitStack, closing

import pytest

from monet_ds.presets.catalogue import write_preset
from tests.support.ranks import command
from tests.two_hosts import hosts

STEPS = {"tiny-latent": 4, "tiny-llada": 40}


@pytest.fixture(scope="session")
def cluster(tmp_path_factory, private_caches):
    folder = tmp_path_factory.mktemp("cluster")
    hosts.configure(folder)
    with ExitStack() as stack:
        both = [stack.enter_context(closing(hosts.Host(name, folder))) for name in hosts.ADDRESSES]
        hosts.connect(*both)
        hosts.serve(*both)
        yield both


@pytest.fixture
def login(cluster):
    return cluster[0]


@pytest.fixture(scope="session")
def projects(tmp_path_factory):
    """Each preset's config. Beside it, `run` is its run on two ranks of one host."""
    configs = {}
    for preset, steps in STEPS.items():
        config = configs[preset] = write_preset(preset, tmp_path_factory.mktemp(preset))
        settings = config.read_text().replace("max_steps:", f"max_steps: {steps}  #")
        config.write_text(settings)
        command(2, "train", config, CUDA_VISIBLE_DEVICES="", DS_ACCELERATOR="cpu", OMP_NUM_THREADS="1")
    return configs


@pytest.fixture
def llada(projects):
    return projects["tiny-llada"]


@pytest.fixture
def hostfile(tmp_path):
    path = tmp_path / "hosts"
    path.write_bytes(b"# two hosts\r\nnode-a slots=1\r\n\r\nnode-b slots=1  # the second\r\n")
    return path
