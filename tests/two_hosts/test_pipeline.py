"""Pipelines over a hostfile and as dependent SLURM jobs."""

import json
import re
from pathlib import Path

import pytest

from tests.support.launching import trained_steps
from tests.support.pipelines import STAGES, write_pipeline
from tests.two_hosts.test_slurm import SlurmJob, sbatch  # noqa: F401 (a fixture)


@pytest.fixture
def config(tmp_path, tiny_qwen):
    stages = {"warmup": STAGES["warmup"], "two": STAGES["two"] | {"cache": True, "answers": "eval.jsonl"}}
    return write_pipeline(tmp_path, tiny_qwen, stages)


def stop_at_once(config):
    (stop := config.parent / "runs/warmup/STOP").parent.mkdir(parents=True)
    stop.touch()


def scored_step(config):
    return json.loads((config.parent / "runs/two/results/answers.json").read_text())["step"]


def test_a_stopped_pipeline_goes_on_over_a_hostfile(login, hostfile, config):
    stop_at_once(config)
    pipeline = ["python", "-m", "monet_ds", "pipeline", config]
    assert "The pipeline has stopped in stage warmup" in login.run(*pipeline)
    assert not (config.parent / "runs/two").exists()
    output = login.run(*pipeline, "--hostfile", hostfile)
    assert "Continuing from step 0" in output
    assert "Every stage has finished" in output
    assert "(node-b)" in (config.parent / "runs/two/teacher-cache/logs/rank-1.log").read_text()
    assert scored_step(config) == 1


@pytest.mark.usefixtures("sbatch")
def test_dependent_jobs_end_with_a_stop_and_outlast_a_requeue(login, config):
    pipeline = ["python", "-m", "monet_ds", "pipeline", config, "--slurm", "--nodes", 2]
    pipeline += ["stages.warmup.train.max_steps=60"]

    def submit():
        submitted = re.findall(r"Submitted job (\d+).* will be (\S+)", login.run(*pipeline))
        return [SlurmJob(login, number, Path(log)) for number, log in submitted]

    stop_at_once(config)
    assert [job.end()[0] for job in submit()] == ["FAILED", *["CANCELLED"] * 3]

    first, *_, last = jobs = submit()
    assert len(jobs) == 4
    assert f"scancel {' '.join(job.number for job in jobs)}" in login.run(*pipeline, code=2)

    first.wait_for(lambda: trained_steps(config.parent / "runs/warmup"))
    login.run("scancel", "--batch", "--signal=USR1", first.number)
    assert [job.end() for job in jobs] == [("COMPLETED", 1), *[("COMPLETED", 0)] * 3], first.log + last.log
    assert scored_step(config) == 1
    assert "Every stage has finished" in login.run(*pipeline)
