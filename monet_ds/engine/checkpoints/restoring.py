"""Putting a checkpoint's state into a new engine, of the same layout or another."""

import time

import torch

from monet_ds import distributed
from monet_ds.engine.checkpoints import deepspeed_io
from monet_ds.engine.checkpoints.manifest import Layout, Saved
from monet_ds.engine.checkpoints.reading import averaged_weights, pretrained_weights, rank_weights
from monet_ds.engine.checkpoints.saving import layout_of
from monet_ds.engine.learner import Learner
from monet_ds.engine.optimizer import replay_cpu_steps
from monet_ds.engine.staging import scratch_folder
from monet_ds.engine.weights import load_weights, match_weights, opened_on_first_rank
from monet_ds.errors import UserError, some
from monet_ds.models.weights import named_buffers
from monet_ds.progress import say
from monet_ds.randomness import seed_rank, set_random_state

_MOMENTS = ("exp_avg", "exp_avg_sq")


def restore(learner: Learner, saved: Saved) -> None:
    manifest, model, rank = saved.manifest, learner.model, distributed.rank()
    started, then, now = time.monotonic(), manifest.layout, layout_of(learner)
    _check_same_model(learner, saved)
    if frozen := opened_on_first_rank(lambda: pretrained_weights(saved)):
        load_weights(
            model, match_weights(model, learner.recipe.adopt_weights(model, frozen)).found, learner.masters
        )

    if then == now:
        deepspeed_io.load_same_layout(learner.engine, saved)
    elif manifest.progress.updates:
        say(f"Converting the checkpoint from {_describe(then)} to {_describe(now)}.")
        with distributed.slow_stage(f"converting step {manifest.progress.step}", "convert"):
            _load_converted(learner, saved)
    else:  # Adam has no state yet, and the converter needs it
        load_weights(model, opened_on_first_rank(lambda: deepspeed_io.master_weights(saved)), learner.masters)

    if now.offloads_optimizer:
        replay_cpu_steps(learner.engine.optimizer.optimizer, manifest.progress.updates)

    buffers = rank_weights(saved, rank if then.ranks == now.ranks else 0, "buffer")
    for name, buffer in named_buffers(model).items():
        buffer.copy_(buffers[name].read())
    if (ema := learner.start_ema()) and manifest.ema_twins is not None:
        if then == now:
            for name, stored in rank_weights(saved, rank, "ema").items():
                ema.values[name].copy_(stored.read())
            distributed.wait_for_all()
            ema.update_target()
        else:
            ema.load(opened_on_first_rank(lambda: averaged_weights(saved)))

    seed_rank(learner.config.seed, rank, manifest.progress.step)
    if then.ranks == now.ranks:
        set_random_state({name: each.read() for name, each in rank_weights(saved, rank, "random").items()})
    say(f"Loaded step {manifest.progress.step} in {time.monotonic() - started:.1f} s.")


def _check_same_model(learner: Learner, saved: Saved) -> None:
    then = saved.manifest.parameters | {
        name: each.shape for name, each in rank_weights(saved, 0, "buffer").items()
    }
    now = learner.masters.shapes() | {
        name: tuple(each.shape) for name, each in named_buffers(learner.model).items()
    }
    if differing := [name for name in then | now if then.get(name) != now.get(name)]:
        raise UserError(
            f"The model trains other tensors than {saved.folder} holds: {some(differing)}. To start from the "
            "weights that fit, name the run as pretrained.path and choose another output_dir."
        )


def _load_converted(learner: Learner, saved: Saved) -> None:
    """Not with DeepSpeed's universal loader, which under ZeRO-3 gives every group the first one's settings,
    has every rank read every tensor whole, and cannot go from one ZeRO stage to the other.
    """
    masters, zero = learner.masters, learner.engine.optimizer
    moments = [{key: torch.zeros_like(flat) for key in _MOMENTS} for flat in masters.flats]
    with scratch_folder(saved.folder.with_name("universal")) as out:
        distributed.on_first_rank(lambda: deepspeed_io.convert_to_universal(saved, out))
        with masters.editing() as values:
            for name, shard in masters.shards.items():
                places = {key: shard.within(flat) for key, flat in moments[shard.flat].items()}
                for key, place in (places | {"fp32": values[name]}).items() if shard.size else ():
                    place.copy_(shard.of(deepspeed_io.read_universal(out, name, key)))
            distributed.wait_for_all()

    updates, on_cpu = saved.manifest.progress.updates, learner.engine.zero_use_cpu_optimizer()
    for flat, state in zip(masters.flats, moments, strict=True):
        step = updates if on_cpu else torch.tensor(float(updates), device=flat.device)
        zero.optimizer.state[flat] = {"step": step, **state}
    if masters.is_zero3:
        zero._move_state_to_backup_optimizer()  # with offload_optimizer.ratio below 1
    learner.engine.global_steps = saved.manifest.progress.step


def _describe(layout: Layout) -> str:
    offload = " with offload" * layout.offloads_optimizer
    ranks = f"{layout.ranks} rank{'s' * (layout.ranks > 1)}"
    return f"{ranks} (ZeRO-{layout.zero_stage}{offload}, {layout.precision})"
