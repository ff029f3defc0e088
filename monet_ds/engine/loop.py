"""The training loop."""

import math
import time
from collections.abc import Mapping, Sequence
from contextlib import closing
from typing import Any

import torch
from torch import Tensor, nn

from monet_ds import distributed
from monet_ds.config.schema import RunConfig
from monet_ds.data.tensors import to_device
from monet_ds.engine.feed import Feed
from monet_ds.engine.optimizer import schedule_factor, set_learning_rates
from monet_ds.engine.recipe import Backprop, Batch, Loss, Recipe
from monet_ds.engine.run_folder import RunFolder
from monet_ds.errors import TrainingError
from monet_ds.models.trainable import inference
from monet_ds.progress import progress, say


class RecipeModule(nn.Module):
    """The module that DeepSpeed wraps. One call is one micro-batch, which is what ZeRO-3 prefetches by."""

    def __init__(self, recipe: Recipe, model: nn.Module) -> None:
        super().__init__()
        self.recipe, self.model = recipe, model

    def forward(self, *, batch: Batch, backprop: Backprop | None) -> Loss:
        return self.recipe.loss(self.model, to_device(batch, distributed.device()), backprop)


class Trainer:
    def __init__(
        self,
        config: RunConfig,
        recipe: Recipe,
        engine: Any,
        training: Feed,
        held_out: Feed | None,
        folder: RunFolder,
    ) -> None:
        self.config, self.recipe, self.engine, self.folder = config, recipe, engine, folder
        self.training, self.held_out, self.total_steps = training, held_out, training.total_steps

    def run(self) -> None:
        self.engine.train()
        self.evaluate(step=0)
        with closing(self.training), progress("step", self.total_steps, lines=10) as show:
            for step in range(1, self.total_steps + 1):
                record = self.train_step(step)
                self.folder.log(record)
                loss = record["train/loss"]
                show(step, "no row could be decoded" if loss is None else f"loss {loss:.4f}")
                if step == self.total_steps or step % (self.config.train.eval_every or self.total_steps) == 0:
                    self.evaluate(step)
        self.save()
        say(f"Trained weights: {self.folder.final}\nMetrics: {self.folder.metrics}")

    def train_step(self, step: int) -> dict[str, float | None]:
        started = time.perf_counter()
        batches = self.training.next()
        if not batches:  # momentum and weight decay would move the weights even so
            return {"step": step, "train/loss": None, "train/grad_norm": None, **self.training.metrics()}

        # One denominator for the whole global batch. DeepSpeed averages over ranks; undo that.
        totals = self._totals([batch.counts for batch in batches])
        scales = {
            term: weight * distributed.world_size() / (totals[term] or 1)
            for term, weight in self.recipe.term_weights.items()
        }
        backprop = Backprop(scales, lambda part: self._backward(part, ends_step=False))

        sums = []
        for batch in batches:
            # Not the engine's forward: its hooks would divide by the accumulation count again.
            loss = self.engine.module(batch=batch, backprop=backprop)
            self._backward(loss.objective, ends_step=batch is batches[-1])
            sums.append({term: value.detach() for term, value in loss.sums.items()})

        factor = schedule_factor(self.config.schedule, step, self.total_steps)
        rates = set_learning_rates(self.engine.optimizer, factor)
        self.engine.step()

        losses = self._losses("train", self._totals(sums), totals)
        grad_norm = float(self.engine.get_global_grad_norm())
        if not (math.isfinite(losses["train/loss"]) and 0 <= grad_norm < math.inf):
            raise TrainingError(
                f"Step {step} has loss {losses['train/loss']} and gradient norm {grad_norm}. Lower "
                f"optimizer.lr, or look at its rows: {self.training.locations()}."
            )
        return {
            "step": step,
            **losses,
            "train/grad_norm": grad_norm,
            **{f"train/lr/{name}": rate for name, rate in rates.items()},
            "train/seconds": time.perf_counter() - started,
            **self.training.metrics(),
        }

    def evaluate(self, step: int) -> None:
        if self.held_out is None:
            return
        counts, sums = [], []
        total = self.held_out.total_steps
        with closing(self.held_out), inference(self.engine.module), progress("held-out batch", total) as show:
            for done in range(1, total + 1):
                for batch in self.held_out.next():
                    counts.append(batch.counts)
                    sums.append(self.engine.module(batch=batch, backprop=None).sums)
                show(done)
        self.held_out.rewind()
        losses = self._losses("eval", self._totals(sums), self._totals(counts))
        if not math.isfinite(losses["eval/loss"]):
            remedy = "Lower optimizer.lr." if step else "Check the weights in model.path."
            raise TrainingError(f"The held-out loss at step {step} is {losses['eval/loss']}. {remedy}")
        self.folder.log({"step": step, **losses})
        say(f"held-out loss at step {step}: {losses['eval/loss']:.4f}")

    def save(self) -> None:
        self.folder.save_final(lambda folder: self.recipe.save(self.engine.module.model, folder))

    def _backward(self, objective: Tensor, ends_step: bool) -> None:
        self.engine.set_gradient_accumulation_boundary(ends_step)
        self.engine.backward(objective, scale_wrt_gas=False)

    def _totals(self, parts: Sequence[Mapping[str, Tensor | float]]) -> dict[str, float]:
        """Each term, summed over micro-batches and ranks."""
        terms, device = list(self.recipe.term_weights), distributed.device()
        values = [
            torch.as_tensor(part[term], dtype=torch.float64, device=device)
            for part in parts
            for term in terms
        ]
        local = torch.stack(values).view(len(parts), len(terms)).sum(0)
        return dict(zip(terms, distributed.sum_over_ranks(local), strict=True))

    def _losses(self, split: str, sums: Mapping[str, float], counts: Mapping[str, float]) -> dict[str, float]:
        means = {term: total / (counts[term] or 1) for term, total in sums.items()}
        loss = sum(weight * means[term] for term, weight in self.recipe.term_weights.items())
        parts = {f"{split}/{term}": mean for term, mean in means.items()} if len(means) > 1 else {}
        return {f"{split}/loss": loss, **parts}
