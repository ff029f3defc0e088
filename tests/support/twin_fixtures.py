"""Fixtures for the runs of `twin_runs.py`."""

import shutil

import pytest

from tests.support.ranks import command
from tests.support.twin_runs import PlainRun, write_project


@pytest.fixture
def config(tmp_path):
    return write_project(tmp_path)


@pytest.fixture
def run(tmp_path):
    return tmp_path / "run"


@pytest.fixture(scope="session")
def plain():
    return PlainRun()


@pytest.fixture(scope="session")
def unbroken(tmp_path_factory):
    """The run on two ZeRO-3 ranks, with a checkpoint at every second step."""
    config = write_project(tmp_path_factory.mktemp("unbroken"))
    command(2, "train", config)
    return config.parent / "run"


@pytest.fixture
def interrupted(unbroken, config, run):
    """A copy of it, as if it had died in its last save."""
    shutil.copytree(unbroken, run, ignore=shutil.ignore_patterns("final", "step-000006"))
    return run


@pytest.fixture
def offline(tmp_path):
    """The environment in which W&B keeps to this machine."""
    folders = {f"WANDB_{name}_DIR": str(tmp_path / "home") for name in ("CACHE", "CONFIG", "DATA")}
    return folders | {"WANDB_MODE": "offline", "WANDB_ERROR_REPORTING": "false"}
