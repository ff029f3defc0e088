"""From a checked config to a Trainer. Everything that can be wrong is found before weights load."""

from collections.abc import Iterable, Mapping, Sequence

import deepspeed
import torch
from torch import nn

from monet_ds import distributed
from monet_ds.config.schema import RunConfig
from monet_ds.engine.deepspeed_checks import check_with_deepspeed
from monet_ds.engine.deepspeed_config import build_deepspeed_config, offloads_optimizer, shards_weights
from monet_ds.engine.feed import open_feeds
from monet_ds.engine.loop import RecipeModule, Trainer
from monet_ds.engine.optimizer import build_optimizer, check_group_names, compile_cpu_optimizer
from monet_ds.engine.recipe import Recipe
from monet_ds.engine.run_folder import RunFolder
from monet_ds.models.loading import Placement
from monet_ds.progress import say


def build_trainer(config: RunConfig, recipe: Recipe) -> Trainer:
    device, ranks = distributed.device(), distributed.world_size()
    bf16 = _uses_bf16(config, device)
    settings = build_deepspeed_config(config, ranks, bf16)
    check_with_deepspeed(settings, config.deepspeed)
    check_group_names(config.optimizer, recipe.group_names)
    if offloads_optimizer(settings):
        say("Preparing DeepSpeed's CPU optimiser. The first time, compiling it takes a minute or two.")
        compile_cpu_optimizer()
    folder = RunFolder(config.output_dir)
    distributed.on_first_rank(folder.check_usable)

    training, held_out = open_feeds(config, recipe.reader)
    distributed.on_first_rank(lambda: _start(folder, config))

    say(
        f"{config.recipe} on {ranks} {device.type} rank{'s' * (ranks > 1)}: "
        f"ZeRO-{settings['zero_optimization']['stage']}, {'bf16' if bf16 else 'fp32'}, "
        f"kernels {config.kernels}, {config.train.global_batch_size} rows a step "
        f"({ranks} x {config.train.micro_batch_size} x {settings['gradient_accumulation_steps']} accumulated)"
    )
    if not bf16:
        torch.backends.cudnn.allow_tf32 = False  # or the patch embedding would not be fp32
    torch.manual_seed(config.seed)
    sharder = distributed.Sharder(settings) if shards_weights(settings) else None
    model = recipe.build_model(Placement(torch.bfloat16 if bf16 else torch.float32, device, sharder))
    groups = recipe.parameter_groups(model)
    say(_describe_parameters(model, groups))

    if sharder is not None:
        settings["zero_optimization"].setdefault("stage3_max_reuse_distance", _reuse_distance(model))
    optimizer = build_optimizer(groups, config.optimizer, offloads_optimizer(settings))
    engine, *_ = deepspeed.initialize(model=RecipeModule(recipe, model), optimizer=optimizer, config=settings)
    # From here on torch's generator only draws dropout, which should differ between ranks.
    torch.manual_seed(config.seed + 1 + distributed.rank())
    return Trainer(config, recipe, engine, training, held_out, folder)


def _uses_bf16(config: RunConfig, device: torch.device) -> bool:
    if config.train.precision == "auto":
        return device.type == "cuda" and torch.cuda.is_bf16_supported(including_emulation=False)
    return config.train.precision == "bf16"


def _reuse_distance(model: nn.Module) -> int:
    """Two layers: enough to keep a layer gathered from its recomputation until its backward.

    DeepSpeed scans this far ahead, in Python, from every module call of each trace that it records.
    With its default of 1e9 parameters, that takes longer than a small model's step.
    """
    layers = (layer for module in model.modules() if isinstance(module, nn.ModuleList) for layer in module)
    return 2 * max((_count(layer.parameters()) for layer in layers), default=0)


def _count(parameters: Iterable[nn.Parameter]) -> int:
    return sum(distributed.full_shape(parameter).numel() for parameter in parameters)


def _start(folder: RunFolder, config: RunConfig) -> None:
    if earlier := folder.start(config):
        say(f"An unfinished run has no checkpoint to continue from. Its log is now in {earlier}.")


def _describe_parameters(model: nn.Module, groups: Mapping[str, Sequence[nn.Parameter]]) -> str:
    frozen = [parameter for parameter in model.parameters() if not parameter.requires_grad]
    counts = (f"{name} {_count(parameters):,}" for name, parameters in {**groups, "frozen": frozen}.items())
    return f"parameters: {', '.join(counts)}"
