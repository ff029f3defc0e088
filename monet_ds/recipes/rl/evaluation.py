"""Scores held-out prompts by the rewards of one reply each, generated as `generate` says."""

from collections.abc import Callable
from typing import Any

from monet_ds import distributed
from monet_ds.config.data import UNNAMED
from monet_ds.distributed.zero.unsharded import unsharded_copy
from monet_ds.engine.dataloader import LoadingFailed
from monet_ds.engine.evaluation import Evaluator
from monet_ds.engine.totals import Record
from monet_ds.recipes.rl.collecting import Tally, own_prompts
from monet_ds.utils import activity
from monet_ds.utils.errors import UserError
from monet_ds.utils.progress import progress

_PROMPTS_AT_ONCE = 256


class RewardEvaluator(Evaluator):
    _recipe: Any

    def _set_keys(self) -> list[str]:
        return ["loss", *self._recipe.collector.metric_names]

    def _means(self, tallies: list[Any]) -> Record:
        """Returns the means. The loss is minus the reward, so that it picks the best checkpoint as usual."""
        means = Tally(*tallies).means()
        return {"loss": None if means["reward"] is None else 0 - means["reward"], **means}

    def _score_set(
        self, module: Any, name: str, between_batches: Callable[[], None], rows: list[dict[str, Any]]
    ) -> Tally:
        dataloader, collector, tallies, own_rows = self.sets[name], self._recipe.collector, [], []
        total = dataloader.total_steps
        # Several global batches are replied to at once if they are too small to fill the ranks' batches.
        at_once = max(1, _PROMPTS_AT_ONCE // self._config.train.global_batch_size)
        with (
            activity.stage("evaluation", "step"),
            progress("held-out batch", total) as show,
            unsharded_copy(module.model) as model,
        ):
            for start in range(0, total, at_once):
                between_batches()
                numbers = range(start, min(total, start + at_once))
                prompts = {place: each for n in numbers for place, each in own_prompts(dataloader, n).items()}
                try:
                    replies, rewards, tally = collector.collect(model, prompts, False, self._recipe.progress)
                except UserError as error:
                    raise LoadingFailed.caused_by(error) from error
                tallies.append(tally)
                for place in replies if self._config.eval.save_rows else ():
                    own_rows.append(
                        (place, collector.rows(prompts[place], replies[place], rewards[place])[0])
                    )
                show(numbers[-1] + 1)
        gathered = dict(pair for rank_rows in distributed.all_gather_object(own_rows) for pair in rank_rows)
        rows += [{"set": None if name == UNNAMED else name, **gathered[place]} for place in sorted(gathered)]
        return Tally(*tallies).over_all_ranks()
