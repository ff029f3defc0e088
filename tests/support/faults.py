"""Hooks for `ranks.py` that bring about a real fault at a chosen point of a real run."""

import fcntl
import json
import os
import shutil
import signal
import sys
import time
from contextlib import nullcontext
from dataclasses import dataclass
from datetime import timedelta
from functools import partial
from pathlib import Path

import torch
import torch.distributed as dist

from monet_ds import distributed
from monet_ds.benchmarks.counting import StepCounter
from monet_ds.cli import main
from monet_ds.distributed import agreement
from monet_ds.distributed.zero import checkpoint_io
from monet_ds.distributed.zero.engine import ZeroEngine
from monet_ds.engine import building, dataloader, evaluation, tracking, train_module
from monet_ds.engine.checkpoints import saving


def before(owner, name, action):
    original = getattr(owner, name)

    def wrapped(*arguments, **options):
        action(*arguments)
        return original(*arguments, **options)

    setattr(owner, name, wrapped)


@dataclass
class InStep:
    """Between a micro-batch's forward and its backward."""

    step: int
    action: object
    rank: int = 1

    def __call__(self):
        steps = []
        before(train_module.TrainModule, "step", lambda _, batches, step, total: steps.append(step))

        def act(*_):
            if steps[-1] == self.step and distributed.rank() == self.rank:
                steps.append(None)
                self.action()

        before(ZeroEngine, "backward", act)


@dataclass
class InSave:
    """`action` gets the path to which the rank is about to write its optimiser state."""

    step: int
    action: object
    rank: int = 1

    def __call__(self):
        def act(state, path):
            is_chosen = f"step-{self.step:06}" in str(path) and distributed.rank() == self.rank
            if is_chosen and "optim_states" in path.name:
                self.action(path)

        before(saving, "write_state", act)


@dataclass
class InEvaluation:
    """In the `number`th, counting the one before training as 0."""

    number: int
    action: object

    def __call__(self):
        calls = []
        before(evaluation.Evaluator, "score", lambda *_: calls.append(None))
        before(
            dataloader.RankDataLoader,
            "rewind",
            lambda _: self.action() if len(calls) == self.number + 1 else None,
        )


@dataclass
class FailingTerminal:
    """Output goes to a pseudo-terminal or a pipe, whose other end closes in that step."""

    kind: str
    step: int

    def __call__(self):
        other_end, own = os.openpty() if self.kind == "pty" else os.pipe()
        fcntl.fcntl(other_end, fcntl.F_SETFL, os.O_NONBLOCK)
        for descriptor in (1, 2):
            os.dup2(own, descriptor)

        def drain_or_close(_, batches, step, total):
            if step <= self.step:
                os.read(other_end, 2**16) if step < self.step else os.close(other_end)

        before(train_module.TrainModule, "step", drain_or_close)


def send(number, *_):
    os.kill(os.getpid(), number)


def send_twice(number):
    for _ in range(2):
        signal.raise_signal(number)


def touch(path, *_):
    Path(path).touch()


def pause_until(reached, go):
    reached.touch()
    while not go.exists():
        time.sleep(0.02)


def fill_disk(path):
    path.symlink_to("/dev/full")


def crash():
    raise ValueError("this rank's own bug")


def stall(*_):
    """As a rank does that waits in a collective of NCCL, which does not notice a peer's end."""
    time.sleep(600)


def compile_slowly(seconds):
    def backend(graph, inputs):
        time.sleep(seconds)
        return graph

    torch.compile(lambda each: each + 1, backend=backend)(torch.zeros(2))


def stop_after(step, run):
    return [InStep(step, partial(touch, run / "STOP"), rank=0)]


def stop_in_rollout(run):
    from monet_ds.recipes.llada.policy import DiffusionPolicy

    before(DiffusionPolicy, "sample", lambda *_: touch(run / "STOP"))


def add_to_path(folder):
    sys.path.append(str(folder))


def on_rank(rank, action, *arguments):
    if os.environ["RANK"] == str(rank):
        action(*arguments)


def quick_file_system():
    agreement._SECONDS_FOR_A_FILE_TO_APPEAR = 0.5


def no_wait_for_first_rank():
    main._SECONDS_FOR_FIRST_RANK_TO_REPORT = 0


def slow_micro_batches(seconds):
    before(ZeroEngine, "backward", lambda *_: time.sleep(seconds))


def print_traffic(step):
    """The bytes that the collectives of that step bring to one of two ranks."""

    def counted(self, batches, number, total, original=train_module.TrainModule.step):
        with StepCounter() if number == step else nullcontext() as counter:
            outcome = original(self, batches, number, total)
        if counter:
            sent = counter.bytes
            gradients = sent["reduce_scatter"] / 2 + sent["all_reduce"]
            print("traffic", json.dumps({"weights": sent["gather"] / 2, "gradients": gradients}))
        return outcome

    train_module.TrainModule.step = counted


def convert_with_workers():
    checkpoint_io.BYTES_WORTH_WORKERS = 0


def slow_disk(seconds, timeout):
    """One rank takes `seconds` to write, read and convert, while collectives give up after `timeout`."""

    def set_timeout(value):
        for group in list(dist.distributed_c10d._world.pg_map):
            dist.distributed_c10d._set_pg_timeout(timedelta(seconds=value), group)

    def dawdle(*arguments):
        is_shard = any("optim_states" in str(each) for each in arguments if isinstance(each, str | Path))
        time.sleep(seconds * (is_shard and distributed.rank() == 0))

    before(
        train_module.TrainModule,
        "__init__",
        lambda *_: (distributed.barrier_with_polling(), set_timeout(timeout)),
    )
    before(saving, "write_state", dawdle)
    before(checkpoint_io._Deferred, "load", dawdle)
    before(checkpoint_io, "convert_to_universal", lambda *_: time.sleep(seconds))


def flush_tensorboard():
    writers = []
    before(train_module.TrainModule, "step", lambda *_: [each._writer.flush() for each in writers])
    before(tracking._TensorBoard, "log", lambda tracker, *_: writers.append(tracker))


def stall_tracker():
    before(tracking._TensorBoard, "close", lambda *_: stall())


def remove_while_the_model_is_built(folder):
    before(building, "build_model", lambda *_: shutil.rmtree(folder))


def errors_to(terminal):
    os.dup2(os.open(terminal, os.O_WRONLY), sys.stderr.fileno())
