"""Trains another recipe's model by reinforcement learning. That recipe still builds, saves and decodes it."""

from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

from torch import nn

from monet_ds.config.data import Split
from monet_ds.config.stored_runs import CheckpointSelector
from monet_ds.distributed.zero.unsharded import unsharded_bytes
from monet_ds.engine.dataloader import RankDataLoader
from monet_ds.engine.recipe import Backprop, GeneratedScores, Loss, Recipe
from monet_ds.models.footprint import Footprint, UnshardedPasses
from monet_ds.models.loading import Placement
from monet_ds.models.weights import Weight
from monet_ds.recipes.rl.collecting import Collector
from monet_ds.recipes.rl.dataloader import ExperienceLoader
from monet_ds.recipes.rl.evaluation import RewardEvaluator
from monet_ds.recipes.rl.experience import Group, Prompt
from monet_ds.recipes.rl.objective import CLIPPED
from monet_ds.recipes.rl.policy import Policy, RlBatch
from monet_ds.recipes.rl.reader import PromptReader


class RlRecipe(Recipe):
    reader: PromptReader
    metric_names = (CLIPPED,)
    evaluator_class = RewardEvaluator
    uncounted_work = (
        "This leaves out the rollouts, which often take longer, and takes replies of full length.",
    )

    def __init__(self, policy: Policy) -> None:
        base = policy.recipe
        super().__init__(base.config)
        self._base, self._policy, self.collector = base, policy, Collector(policy)
        self.reader = PromptReader(
            policy, self.collector.rewards, getattr(base.reader, "reads_images", False)
        )
        self.term_weights, self.group_names, self.bases = policy.term_weights, base.group_names, base.bases
        self.plan, self.held_out_metric_names = base.plan, self.collector.metric_names
        self.progress = (0, 1)
        """This is the step of the weights that are scored, and the run's length."""

    def set_step(self, step: int, total_steps: int) -> None:
        self.progress = (step, total_steps)

    def adapt_dataloader(self, dataloader: RankDataLoader, longest_only: bool) -> ExperienceLoader:
        return ExperienceLoader(dataloader, self.collector, self.reader, keeps_all=longest_only)

    def build_model(self, placement: Placement) -> nn.Module:
        model = self._base.build_model(placement)
        for layer in self._base.trainable(model).decoder.layers:
            layer.self_attn.attention_dropout = 0.0  # It would make a reply's ratio differ from 1 at once.
        return model

    def prepare_step(
        self, model: Any, batches: Sequence[Any], backprop: Backprop | None
    ) -> Sequence[RlBatch]:
        assert backprop is not None
        return self._policy.prepare_step(model, batches, backprop)

    def loss(self, model: Any, batch: RlBatch, backprop: Backprop | None) -> Loss:
        assert backprop is not None
        return self._policy.loss(model, batch, backprop)

    def flop_counter(self, model: Any) -> Callable[[Any], float]:
        """Returns a function for a step's micro-batch, or for the list of prompts that `plan` has."""
        count = self._policy.flop_counter(model)

        def of(batch: RlBatch | list[Prompt]) -> float:
            if isinstance(batch, RlBatch):
                return count(batch.inputs)
            return count(self._policy.collate([(each, self._longest_group(each)) for each in batch], 0))

        return of

    def footprint(self, model: Any, batch: list[Prompt]) -> Footprint:
        """Scales the footprint of one reply to its group, and adds the sampling on gathered weights."""
        (prompt,), size = batch, self.config.rl.group_size
        footprint, tokens, sampling_bytes = self._policy.row_cost(model, prompt)
        factor, (decoder, *others) = self._longest_group(prompt).tokens / tokens, footprint.stacks
        scaled = {name: round(factor * getattr(decoder, name)) for name in ("input", "kept", "peak")}
        inputs = self._policy.collate([(prompt, self._longest_group(prompt))], 0)
        return footprint._replace(
            stacks=[decoder._replace(**scaled), *others],
            other_bytes=round(factor * footprint.other_bytes),
            supervised=len(inputs.targets.rows),
            resident=UnshardedPasses(
                weights=unsharded_bytes(model),
                is_optional=False,
                cache=size * sampling_bytes,
                share=float(self._policy.probes),
                rows=max(1, self.config.generate.batch_size // size),
            ),
            step_gathers=[(model, 1 + self._policy.probes)],
        )

    def _longest_group(self, prompt: Prompt) -> Group:
        replies = [self._policy.longest_reply()] * self.config.rl.group_size
        return Group(0, 0, self._policy.count_tokens(self._policy.prompt_length(prompt), replies), replies)

    # The members below are the base recipe's.

    @property
    def start_notes(self) -> Sequence[str]:  # type: ignore[override]
        return [*self._base.start_notes, *self._policy.generator.start_notes]

    def parameter_groups(self, model: Any) -> Mapping[str, Sequence[nn.Parameter]]:
        return self._base.parameter_groups(model)

    def gather_units(self, model: Any) -> Sequence[nn.Module]:
        return self._base.gather_units(model)

    def save(self, model: Any, folder: Path) -> None:
        self._base.save(model, folder)

    def check_final(self, folder: Path) -> None:
        self._base.check_final(folder)

    def check_for_gpus(self) -> None:
        self._base.check_for_gpus()

    def build_generator(self, folder: Path) -> Any:
        return self._base.build_generator(folder)

    def open_answers(self, longest_only: bool) -> GeneratedScores:
        return self._base.open_answers(longest_only)

    def score_likelihood(self, selector: CheckpointSelector, split: Split | None) -> dict[str, Any]:
        return self._base.score_likelihood(selector, split)

    def vet_pretrained(self, path: Path, stored: Mapping[str, Weight]) -> Mapping[str, Weight]:
        return self._base.vet_pretrained(path, stored)

    def adopt_weights(self, model: Any, stored: Mapping[str, Weight]) -> Mapping[str, Weight]:
        return self._base.adopt_weights(model, stored)
