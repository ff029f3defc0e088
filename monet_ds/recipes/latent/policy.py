"""Samples and scores replies with latent blocks, for reinforcement learning.

The sampled tokens are actions, and the forced ones are not. `rl.latents` chooses how the latents learn:

- `through` rolls them out again in every step, and passes the text's gradient through them as stage 3 does.
- `sampled` adds Gaussian noise to each, which makes it an action with a ratio of its own.
- `vlpo` scores each with a Gaussian although it had no noise (Wang et al., 2025, arXiv:2511.21395).
"""

from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from monet_ds import distributed
from monet_ds.data.reader import Span
from monet_ds.data.rows import BrokenRow, DroppedRow
from monet_ds.data.tensors import Targets, to_device
from monet_ds.distributed.zero.unsharded import unsharded_copy
from monet_ds.engine.recipe import Backprop, Loss
from monet_ds.generation.scoring.extraction import answer_in
from monet_ds.models.backbones.qwen_vl import TowerCost
from monet_ds.models.decoder import packing_for
from monet_ds.models.flops import Cost, work_of
from monet_ds.models.footprint import kv_cache_bytes
from monet_ds.models.multimodal import DecoderInput, decode
from monet_ds.recipes.latent import decoder as decoding
from monet_ds.recipes.latent.batch import TokenPositions, stack_sequences
from monet_ds.recipes.latent.config import INHERITED_KEYS
from monet_ds.recipes.latent.groups import GroupBatch, per_action, run_groups
from monet_ds.recipes.latent.layout import Layout, with_reply
from monet_ds.recipes.latent.objective import LatentModel, embed, scaled
from monet_ds.recipes.latent.reader import Sample
from monet_ds.recipes.latent.recipe import LatentRecipe
from monet_ds.recipes.latent.rollout import Rollout
from monet_ds.recipes.latent.swapping import choose_donors, repeated
from monet_ds.recipes.rl.experience import Group, Prompt, Reply, Scores
from monet_ds.recipes.rl.objective import Surrogate, clipped_surrogate, gaussian_log_probs, k3
from monet_ds.recipes.rl.policy import Pair, Policy, RlBatch, RowCost
from monet_ds.recipes.saved_settings import read_settings
from monet_ds.utils import activity
from monet_ds.utils.errors import UserError
from monet_kernels.loss.matmul import Sampling

_TEXT, _LATENTS, _MEANS = "text", "latents", "means"
_MAX_K3 = 10.0


@dataclass(frozen=True)
class _Probed:
    """Holds the latents of the current weights, and the scaled loss's gradient with respect to them."""

    latents: Tensor
    latent_grad: Tensor


class LatentPolicy(Policy):
    recipe: LatentRecipe

    def __init__(self, recipe: LatentRecipe) -> None:
        super().__init__(recipe)
        config, self._reader = self.config, recipe.reader
        self._tokenizer, self._ids = recipe.reader.row_tokenizer, recipe.reader.row_tokenizer.ids
        self.generator = recipe.build_generator(config.data.image_root)
        self._size, self._feeds_back = (
            config.generate.latent_size or config.latent.size,
            not config.latent.pause_tokens,
        )
        self.probes = self._feeds_back and self.settings.latents == "through"
        self.metric_names = ["trigger_rate", *["swap_gap"] * self._feeds_back]
        vocab_size = recipe.plan.skeleton.model.config.get_text_config().vocab_size
        never_sampled = (*self._ids.unsupervised, *range(len(self._tokenizer.text.tokenizer), vocab_size))
        self._sampling = Sampling(self.settings.temperature, never_sampled)
        self._check_inherited(read_settings("latent", recipe.bases["model.path"].folder))

    def _check_inherited(self, trained: Mapping[str, Any]) -> None:
        """Refuses to change how a model decodes by default. The config cannot read one that is on the Hub."""
        latent = self.config.latent
        as_trained = type(latent).model_validate(
            {"stage": 3, "alignment_weight": 0}
            | {key: trained[key] for key in trained.keys() & INHERITED_KEYS}
        )
        for key in sorted((trained.keys() & INHERITED_KEYS) - latent.model_fields_set):
            if getattr(as_trained, key) != getattr(latent, key):
                raise UserError(
                    f"model.path was trained with latent.{key} = {trained[key]}. Set it here too."
                )

    def sample(
        self, model: Any, prompts: Sequence[Prompt], rngs: Sequence[np.random.Generator], explores: bool
    ) -> list[Reply]:
        generate = self.config.generate.model_copy(
            update={"temperature": self.settings.temperature} if explores else {}
        )
        config = self.config.model_copy(update={"generate": generate})
        noise = self.settings.latent_noise if explores and self.settings.latents == "sampled" else 0.0
        replies = [decoding.Reply(rng, noise=noise) for rng in rngs]
        decoder = decoding.Decoder(model.student, self._tokenizer, config, self._reader.masks)
        layouts, images = self.generator.collate([prompt.inputs for prompt in prompts])
        decoder.continue_prompts(layouts, images, replies)
        return list(map(self._as_reply, replies))

    def _as_reply(self, decoded: decoding.Reply) -> Reply:
        written, blocks = decoded.token_ids, decoded.token_ids.count(self._ids.block_start)
        text = self._tokenizer.text.tokenizer.decode(written, clean_up_tokenization_spaces=False)
        token_ids = written if decoded.end_id is None else [*written, decoded.end_id]
        reply = Reply(
            token_ids,
            len(token_ids),
            len(written) - 2 * blocks,
            self.generator.scored_text(text),
            decoded.is_finished,
        )
        if blocks and self._feeds_back:
            reply.latents = torch.stack(decoded.latents).cpu()
        if decoded.sigmas:
            reply.sigmas = torch.stack(decoded.sigmas).cpu()
        return reply

    def longest_reply(self) -> Reply:
        """Returns a reply of full length with one block."""
        token_ids = [self._ids.block_start, self._ids.block_end]
        token_ids += self._tokenizer.end_ids[:1] * self.config.generate.max_tokens
        return Reply(token_ids, len(token_ids), len(token_ids), "", False)

    def prompt_length(self, prompt: Prompt) -> int:
        return len(prompt.inputs[0])

    def count_tokens(self, prompt_length: int, replies: Sequence[Reply]) -> int:
        slots = self._size * sum(reply.token_ids.count(self._ids.block_start) for reply in replies)
        return prompt_length - 1 + slots + sum(1 + len(reply.token_ids) for reply in replies)

    def collate(self, pairs: Sequence[Pair], draw: int) -> GroupBatch:
        prompts = [prompt.inputs[0] for prompt, _ in pairs] or [self._tokenizer.filler()]
        replies = tuple(
            reply for row in zip(*(group.replies for _, group in pairs), strict=True) for reply in row
        )
        rows = [(prompts[n % len(prompts)], reply.token_ids) for n, reply in enumerate(replies)] or [
            (prompts[0], [])
        ]
        layouts = [with_reply(prompt, token_ids, self._ids, self._size) for prompt, token_ids in rows]
        sequences = stack_sequences(layouts, self._reader.masks)
        sequences.is_image[len(prompts) :] = False  # The other rows' prompts are never run.
        predictors = TokenPositions.where(
            [
                self._is_sampled(layout, len(prompt))[1:]
                for layout, (prompt, _) in zip(layouts, rows, strict=True)
            ]
        )
        token_ids = sequences.token_ids[predictors.rows, predictors.columns + 1]
        token_counts, latent_counts = (
            predictors.counts[: len(replies)].tolist(),
            [len(each.latents) for each in replies],
        )
        advantages, recorded = (
            [reply.advantage for reply in replies],
            [each for each in replies if len(each.latents)],
        )
        batch = GroupBatch(
            replies=replies,
            sizes={_TEXT: token_counts, _LATENTS: latent_counts, _MEANS: latent_counts},
            actions=sum(token_counts) + sum(latent_counts) * (not self.probes),
            targets=Targets(token_ids, token_ids, torch.ones(len(token_ids))),
            images=self._tokenizer.pixels([prompt.inputs[1] for prompt, _ in pairs]),
            sequences=sequences,
            trunk_ends=np.array([len(prompt) - 1 for prompt in prompts]),
            predictors=predictors,
            latents=torch.cat([each.latents for each in recorded] or [torch.empty(0)]),
            sigmas=torch.cat([each.sigmas for each in recorded] or [torch.empty(0)]),
            token_advantages=per_action(advantages, token_counts),
            latent_advantages=per_action(advantages, latent_counts),
        )
        return replace(
            batch, targets=replace(batch.targets, rows=torch.from_numpy(predictors.within(batch.tails)))
        )

    def _is_sampled(self, layout: Layout, prompt_length: int) -> Tensor:
        is_sampled = (layout.block == 0) & ~layout.ends_block
        is_sampled[: prompt_length + self.config.generate.force_latents] = False
        return is_sampled

    def score(self, model: LatentModel, inputs: GroupBatch, is_reference: bool) -> Scores:
        embedded, latents = (
            embed(model.student, inputs.sequences, model.encode(inputs.images)),
            inputs.latents,
        )
        if is_reference and self.probes and len(latents):  # The reference's text follows its own latents.
            latents = self._rollout(model, embedded, inputs).fill()
        scores = self._scores(model, embedded, inputs, latents)
        has_exact_kl = is_reference and self.settings.latents == "sampled"
        return {
            name: scores[name]
            for name in ([_TEXT] if self.probes else [_TEXT, _MEANS if has_exact_kl else _LATENTS])
        }

    def _scores(
        self, model: LatentModel, embedded: DecoderInput, batch: GroupBatch, latents: Tensor
    ) -> Scores:
        states, before_slots, at_slots = run_groups(model.decoder, embedded, batch, latents)
        is_vlpo = self.settings.latents == "vlpo"
        means = at_slots if is_vlpo and self.settings.vlpo_off_by_one else before_slots
        scores = {
            _TEXT: model.student.head(states[None], targets=batch.targets, sampling=self._sampling),
            _MEANS: means,
        }
        if not self.probes:
            sigmas = self.settings.vlpo_sigma if is_vlpo else batch.sigmas
            scores[_LATENTS] = gaussian_log_probs(latents.view_as(means), means, sigmas)
        return scores

    def _rollout(self, model: LatentModel, embedded: DecoderInput, batch: GroupBatch) -> Rollout:
        rollout = Rollout(model.decoder, embedded, batch.sequences, self.config, lockstep=False)
        rollout.feed_shared(batch.trunk_ends)
        return rollout

    def prepare_step(
        self, model: LatentModel, batches: Sequence[RlBatch], backprop: Backprop
    ) -> Sequence[RlBatch]:
        """With `through`, rolls out the latents and finds their gradient, as `objective.py` describes."""
        if not self.probes:
            return batches
        with unsharded_copy(model, [model.student.pretrained.get_output_embeddings()]) as constant:
            return [
                replace(
                    batch, prepared=self._probe(constant, to_device(batch, distributed.device()), backprop)
                )
                if len(batch.inputs.latents)
                else batch
                for batch in batches
            ]

    def _probe(self, model: LatentModel, batch: RlBatch, backprop: Backprop) -> _Probed:
        groups: GroupBatch = batch.inputs
        with torch.no_grad():
            embedded = embed(model.student, groups.sequences, model.encode(groups.images))
            rollout = self._rollout(model, embedded, groups)
        latents, spans = rollout.fill(), groups.after_first_slot
        inputs, (index, targets) = rollout.inputs.packed([spans]), groups.targets_in(spans)
        embeddings = inputs.embeddings.requires_grad_()
        states = decode(model.decoder, inputs, packing_for(model.decoder, [spans], embeddings, rollout.cache))
        log_probs = model.student.head(states, targets=targets, sampling=self._sampling)
        surrogate, divergences = self._text_terms(log_probs, batch, index)
        (grad,) = torch.autograd.grad(
            scaled(self.summed([surrogate], [divergences]).sums, backprop.scales), embeddings
        )
        activity.tick()
        slot_index = to_device(torch.from_numpy(groups.sequences.slots.within(spans)), grad.device)
        return _Probed(latents, grad[0, slot_index])

    def loss(self, model: LatentModel, batch: RlBatch, backprop: Backprop) -> Loss:
        groups, probed = batch.inputs, batch.prepared
        embedded = embed(model.student, groups.sequences, model.encode(groups.images))
        scores = self._scores(model, embedded, groups, probed.latents if probed else groups.latents)
        terms = [self._text_terms(scores[_TEXT], batch, slice(None))]
        if not self.probes:
            terms.append(self._latent_terms(scores, batch))
        loss = self.summed(*zip(*terms, strict=True))
        # Every rank returns an objective, since ZeRO-3's trace counts the outputs that get a gradient.
        through_latents = (scores[_MEANS] * probed.latent_grad).sum(dtype=torch.float32) if probed else 0
        return loss._replace(objective=scaled(loss.sums, backprop.scales) + through_latents)

    def _text_terms(
        self, log_probs: Tensor, batch: RlBatch, index: Tensor | slice
    ) -> tuple[Surrogate, Tensor]:
        """Returns the losses of the sampled tokens at `index`, which have these log-probabilities."""
        old, reference = (
            each[_TEXT][index] if each else log_probs.detach() for each in (batch.old, batch.reference)
        )
        advantages, settings = batch.inputs.token_advantages[index], self.settings
        surrogate = clipped_surrogate(log_probs - old, advantages, settings.clip, settings.dual_clip)
        return surrogate, k3(log_probs, reference).clamp(max=_MAX_K3)

    def _latent_terms(self, scores: Scores, batch: RlBatch) -> tuple[Surrogate, Tensor]:
        settings, log_probs, clip, weight = self.settings, scores[_LATENTS], self.settings.clip, 1.0
        old, reference = (
            stored or {name: each.detach() for name, each in scores.items()}
            for stored in (batch.old, batch.reference)
        )
        if settings.latents == "sampled":
            clip, weight = (settings.latent_clip, settings.latent_clip), settings.latent_weight
            divergences = -gaussian_log_probs(reference[_MEANS], scores[_MEANS], batch.inputs.sigmas)
        else:
            divergences = k3(log_probs, reference[_LATENTS]).clamp(max=_MAX_K3)
        advantages = weight * batch.inputs.latent_advantages
        surrogate = clipped_surrogate(log_probs - old[_LATENTS], advantages, clip, settings.dual_clip)
        return surrogate, weight * divergences

    def measure(
        self, model: Any, prompts: Mapping[Any, Prompt], replies: Mapping[Any, Sequence[Reply]]
    ) -> Mapping[str, tuple[float, float]]:
        has_block = [
            self._ids.block_start in reply.token_ids for group in replies.values() for reply in group
        ]
        metrics = {"trigger_rate": (float(sum(has_block)), float(len(has_block)))}
        return metrics | ({"swap_gap": self._swap_gap(model, prompts, replies)} if self._feeds_back else {})

    def _swap_gap(
        self, model: LatentModel, prompts: Mapping[Any, Prompt], replies: Mapping[Any, Sequence[Reply]]
    ) -> tuple[float, float]:
        """Scores each prompt's first reply with latents again, with those of a prompt whose answer differs.

        Returns the rise in the loss of its text after the first block, and the number of those tokens.
        """
        firsts = {
            place: next((each for each in group if len(each.latents)), None)
            for place, group in replies.items()
        }
        own = {place: reply for place, reply in firsts.items() if reply}
        sent = {
            place: (prompts[place].row, self._answers(prompts[place]), own[place].latents) for place in own
        }
        pool = sorted(pair for part in distributed.all_gather_object(sent) for pair in part.items())
        rows, answers = [entry[0] for _, entry in pool], [entry[1] for _, entry in pool]
        donors = choose_donors(answers, rows, np.random.default_rng([self.config.seed, *rows]))
        pairs = []
        for place, donated in ((pool[row][0], pool[donor][1][2]) for row, donor in donors.items()):
            if reply := own.get(place):
                swapped = replace(reply, latents=repeated(donated, len(reply.latents)))
                pairs.append((prompts[place], Group(0, 0, 0, [reply, swapped])))

        total, count, at_once = 0.0, 0, max(1, self.config.generate.batch_size // self.settings.group_size)
        for start in range(0, len(pairs), at_once):
            batch = to_device(self.collate(pairs[start : start + at_once], 0), distributed.device())
            embedded = embed(model.student, batch.sequences, model.encode(batch.images))
            states = run_groups(model.decoder, embedded, batch, batch.latents)[0]
            sampling = self._sampling._replace(temperature=1.0)
            log_probs = model.student.head(states[None], targets=batch.targets, sampling=sampling)
            with_own, with_donors = log_probs[batch.targets_in(batch.after_first_slot)[0]].view(2, -1)
            total, count = total + float((with_own - with_donors).sum()), count + len(with_own)
            activity.tick()
        return total, count

    def _answers(self, prompt: Prompt) -> list[str]:
        with suppress(BrokenRow, DroppedRow):  # A user's own reward may need none.
            return list(map(answer_in, self.generator.reference_answers(prompt.fields)))
        return []

    def flop_counter(self, model: LatentModel) -> Callable[[Any], float]:
        decoder, tower = Cost.of_decoder(model.decoder), TowerCost(model.tower)
        head = Cost.of_weights(model.student.head.parameters())

        def count(batch: GroupBatch) -> float:
            spans = [batch.trunk, batch.tails, *filter(None, [batch.replays])]
            total = sum(decoder.training(*work_of(each)) for each in spans) + head.training(
                len(batch.predictors)
            )
            total += tower.of(batch.images.grids, self.config.latent.train_vision)
            if self.probes and len(batch.latents):
                probed = batch.after_first_slot
                rolled_out = replace(batch.tails, ends=batch.sequences.slots.ends)
                total += (
                    tower.of(batch.images.grids) + decoder.probe(*work_of(probed)) + head.probe(len(probed))
                )
                total += decoder.forward(*work_of(batch.trunk)) + decoder.forward(*work_of(rolled_out))
            return total

        return count

    def row_cost(self, model: LatentModel, prompt: Prompt) -> RowCost:
        layout = with_reply(prompt.inputs[0], self.longest_reply().token_ids, self._ids, self._size)
        footprint = self.recipe.footprint(model, self._reader.collate([Sample(layout, prompt.inputs[1])]))
        return RowCost(footprint, len(layout), kv_cache_bytes(model.decoder, len(layout)))

    def preview(self, prompt: Prompt) -> Sequence[Span]:
        layout = prompt.inputs[0]
        return self._reader.preview(
            Sample(replace(layout, is_supervised=torch.zeros_like(layout.is_supervised)))
        )
