"""Each method as its description reads: one process, one reply at a time, whole rows and full logits."""

import copy
import functools
from collections import defaultdict
from types import SimpleNamespace

import numpy as np
import torch
from transformers import AutoProcessor, PreTrainedTokenizerFast

from monet_ds.models.diffusion import Scheme, follow_scheme
from monet_ds.recipes.llada.sampler import _denoiser_of, unmask
from tests.outside.reward_functions import by_tokens
from tests.recipes.latent import naive
from tests.recipes.latent.scenarios import load_whole
from tests.recipes.llada.test_family_training import load, predictions
from tests.support.reference_training import Outcome, load_saved, planned_batches, run_config, weights_of


def k3(current, reference):
    return (reference - current).exp() - (reference - current) - 1


def clipped(ratio, advantage, clip, dual_clip):
    loss = torch.maximum(-advantage * ratio, -advantage * ratio.clamp(1 - clip[0], 1 + clip[1]))
    loss = loss.clamp(max=-dual_clip * advantage) if dual_clip and advantage < 0 else loss
    return loss, loss != -advantage * ratio


class Latent:
    def __init__(self, run, config):
        self.config, self.rl, self.processor = (
            config,
            config.rl,
            AutoProcessor.from_pretrained(run / "initial"),
        )
        self.id = self.processor.tokenizer.convert_tokens_to_ids
        self.opens, self.slot, self.closes = self.id(
            ["<abs_vis_token>", "<abs_vis_token_pad>", "</abs_vis_token>"]
        )

    def load(self, folder):
        model = load_saved(folder, load_whole, self.config)
        if not self.config.latent.train_vision:
            naive.core(model).visual.requires_grad_(False)
        return model

    def embed_prompt(self, model, fields):
        budget, root = self.config.latent.image_budget, self.config.data.image_root
        inputs, parts = naive.read(self.processor, fields, root, "plain", 0, budget)
        inputs["input_ids"] = inputs.input_ids[:, : parts.answers[0] + 1]
        return inputs.input_ids[0].tolist(), *naive.embed(model, inputs)

    def states(self, model, prompt, tokens, latents, in_rollout):
        """Of the prompt's last token, and of each of the reply's `tokens`."""
        ids, embeddings, additions, positions = prompt
        fed = iter(latents)
        table = naive.core(model).get_input_embeddings()
        rows = [next(fed)[None] if each == self.slot else table(torch.tensor([each])) for each in tokens]
        # A sampled <|im_start|> opens no turn.
        names = [each if each in (self.opens, self.slot, self.closes) else 0 for each in tokens]
        parts = naive.find_parts(self.processor.tokenizer.convert_ids_to_tokens(ids + names))
        return naive.decode(
            model,
            torch.cat([embeddings, *rows]),
            torch.nn.functional.pad(additions, (0, 0, 0, len(tokens))),
            torch.cat([positions, positions[..., -1:] + torch.arange(1, len(tokens) + 1)], 2),
            naive.masks(parts, self.config.latent.masks)[in_rollout],
            use_cache=False,
        ).last_hidden_state[0, len(ids) - 1 :]

    def log_probs(self, model, states):
        logits = (
            model.get_output_embeddings()(states)[..., : len(self.processor.tokenizer)] / self.rl.temperature
        )
        return logits.index_fill(-1, torch.tensor(self.id(list(naive.UNSUPERVISED))), -torch.inf).log_softmax(
            -1
        )

    def sample(self, model, fields, rng):
        prompt, reply = (
            self.embed_prompt(model, fields),
            SimpleNamespace(tokens=[], chosen=[], latents=[], sigmas=[]),
        )
        is_forced, ends = self.config.generate.force_latents, self.id(["<|im_end|>", "<|endoftext|>"])
        while len(reply.chosen) < self.config.generate.max_tokens and not set(reply.tokens) & set(ends):
            token = self.opens
            if reply.tokens or not is_forced:
                last = self.states(model, prompt, reply.tokens, reply.latents, False)[-1]
                token = int((self.log_probs(model, last).double().exp().cumsum(0) <= rng.random()).sum())
                reply.chosen.append(len(reply.tokens))
            reply.tokens.append(token)
            for _ in range(self.config.latent.size * (token == self.opens)):
                latent = self.states(model, prompt, reply.tokens, reply.latents, True)[-1]
                if self.rl.latents == "sampled":
                    reply.sigmas.append(self.rl.latent_noise * latent.square().mean().sqrt())
                    latent = latent + reply.sigmas[-1] * torch.from_numpy(rng.standard_normal(32, np.float32))
                reply.latents.append(latent)
                reply.tokens.append(self.slot)
            reply.tokens += [self.closes] * (token == self.opens)
        reply.ids = [each for each in reply.tokens if each != self.slot]
        return reply

    def score(self, model, fields, reply):
        prompt, tokens, latents = self.embed_prompt(model, fields), reply.tokens, reply.latents
        slots = torch.tensor([n for n, each in enumerate(tokens) if each == self.slot], dtype=torch.long)
        if self.rl.latents == "through":
            latents = []
            for slot in slots:
                latents.append(
                    self.states(model, prompt, tokens[:slot], [each.detach() for each in latents], True)[-1]
                )
        text = self.log_probs(model, self.states(model, prompt, tokens, latents, False)[reply.chosen])
        text = text[range(len(text)), [tokens[n] for n in reply.chosen]]
        if self.rl.latents == "through" or not latents:
            return text, None
        return text, self.states(model, prompt, tokens, latents, True)[slots + self.rl.vlpo_off_by_one]

    def terms(self, models, fields, reply, advantage, rng):
        """Each action's loss, whether it is clipped, and its KL."""
        rl, ((text, means), (old_text, old_means), (ref_text, ref_means)) = (
            self.rl,
            (self.score(model, fields, reply) for model in models),
        )
        yield (
            *clipped((text - old_text).exp(), advantage, rl.clip, rl.dual_clip),
            k3(text, ref_text).clamp(max=10),
        )
        if means is not None:
            is_sampled = rl.latents == "sampled"
            variance = (torch.stack(reply.sigmas) if is_sampled else torch.tensor(rl.vlpo_sigma)) ** 2
            new, old, ref = (
                -(torch.stack(reply.latents) - each).square().sum(1) / (2 * variance)
                for each in (means, old_means, ref_means)
            )
            kl = (
                (means - ref_means).square().sum(1) / (2 * variance)
                if is_sampled
                else k3(new, ref).clamp(max=10)
            )
            clip, weight = ([rl.latent_clip] * 2, rl.latent_weight) if is_sampled else (rl.clip, 1)
            losses, is_clipped = clipped((new - old).exp(), advantage, clip, rl.dual_clip)
            yield weight * losses, is_clipped, weight * kl


class Diffusion:
    load = staticmethod(load)

    def __init__(self, run, config):
        self.config, self.rl, self.run = config, config.rl, run
        self.tokenizer = PreTrainedTokenizerFast.from_pretrained(run / "initial")

    def prompt(self, fields):
        messages = [{"role": "user", "content": fields["prompt"]}]
        return self.tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_dict=False)

    def sample(self, model, fields, rng):
        """test_sampler.py compares the sampler with its authors'."""
        sampling = self.sampling_model(model)
        denoiser = _denoiser_of(sampling)
        denoiser = denoiser._replace(tokens=denoiser.tokens._replace(known=len(self.tokenizer)))
        settings = self.config.generate.model_copy(update={"temperature": self.rl.temperature})
        *_, (tokens,) = unmask(denoiser, [self.prompt(fields)], settings, [rng])
        ends = [n + 1 for n, token in enumerate(tokens.tolist()) if token in denoiser.tokens.ends]
        return SimpleNamespace(tokens=tokens, ids=tokens[: min(ends, default=None)].tolist())

    def sampling_model(self, model):
        if Scheme.of(model.config).shift_logits:
            follow_scheme((model := copy.deepcopy(model)).get_decoder())
        return model

    def log_probs(self, model, prompt, tokens, is_masked):
        scheme, mask_id = Scheme.of(model.config), model.config.mask_token_id
        filler = torch.full((-(len(prompt) + len(tokens)) % (scheme.block_length or 1),), mask_id)
        clean, noised = (
            torch.cat([prompt, each, filler]) for each in (tokens, tokens.masked_fill(is_masked, mask_id))
        )
        logits = predictions(model, scheme, noised, clean)[len(prompt) :, : len(self.tokenizer)]
        return logits.index_fill(1, torch.tensor(mask_id), -torch.inf).log_softmax(1)[
            range(len(tokens)), tokens
        ]

    def terms(self, models, fields, reply, advantage, rng):
        rl, prompt, length = self.rl, torch.tensor(self.prompt(fields)), len(reply.tokens)
        if rl.method == "grpo":
            is_hidden = torch.from_numpy(rng.random(len(prompt)) < rl.prompt_mask_rate)
            prompt, everywhere = (
                prompt.masked_fill(is_hidden, models[0].config.mask_token_id),
                torch.ones(length).bool(),
            )
            new, old, ref = (
                self.log_probs(model, prompt, reply.tokens, everywhere)[: len(reply.ids)] for model in models
            )
            yield *clipped((new - old).exp(), advantage, rl.clip, rl.dual_clip), k3(new, ref)
            return
        masks = []
        for _ in range(rl.draws):
            count = rng.integers(length + 1)
            masks += [drawn := torch.from_numpy(rng.permutation(length) < count), ~drawn]
        new, old, ref = (
            sum(
                (length + 1) / mask.sum() * self.log_probs(model, prompt, reply.tokens, mask)[mask].sum()
                for mask in masks
                if mask.any()
            )[None]
            / len(masks)
            for model in models
        )
        yield (
            *clipped(((new - old) / length).exp(), advantage, rl.clip, rl.dual_clip),
            (new - ref) ** 2 / (2 * length),
        )


def advantages(rewards, kind):
    known = [each for each in rewards if each is not None]

    def of(reward):
        if kind == "leave_one_out":
            return reward - (sum(known) - reward) / (len(known) - 1)
        return (reward - np.mean(known)) / (np.std(known, ddof=1) + 1e-6 if kind == "normalised" else 1)

    return [0.0 if each is None else float(of(each)) for each in rewards]


@torch.no_grad()
def usable_groups(family, model, draws, sampled):
    for draw in draws:
        seed, size = int(draw.rng.integers(2**63)), family.rl.group_size
        replies = [
            family.sample(model, draw.fields, np.random.default_rng([seed, 0, n])) for n in range(size)
        ]
        rewards = by_tokens([each.ids for each in replies], [draw.fields["flat"]] * size)
        sampled += zip(replies, rewards, strict=True)
        if len(set(rewards) - {None}) > 1:
            yield draw.fields, seed, replies, advantages(rewards, family.rl.advantage)


@functools.cache
def outcome(run):
    """Returns the family, what it trained, and all replies."""
    config = run_config(run)
    rl, family = config.rl, (Latent if config.recipe == "latent" else Diffusion)(run, config)
    model, reference = family.load(run / "initial"), family.load(run / "initial").requires_grad_(False)
    trained, initial = [each for each in model.parameters() if each.requires_grad], weights_of(model)
    optimizer = torch.optim.AdamW(trained, config.optimizer.lr, eps=config.optimizer.eps, weight_decay=0)
    planned, metrics, sampled, logged = planned_batches(config), defaultdict(list), [], 0
    for start in range(0, len(planned), rl.batches):
        old = copy.deepcopy(model).requires_grad_(False)
        batches = [
            list(usable_groups(family, old, draws, sampled)) for draws in planned[start : start + rl.batches]
        ]
        if not any(batches):
            continue
        reward, logged = np.mean([each for _, each in sampled[logged:] if each is not None]), len(sampled)
        for number, groups in (
            (number, groups) for number in range(rl.passes) for groups in batches if groups
        ):
            terms = [
                term
                for fields, seed, replies, values in groups
                for n, (reply, advantage) in enumerate(zip(replies, values, strict=True))
                for term in family.terms(
                    (model, old, reference),
                    fields,
                    reply,
                    advantage,
                    np.random.default_rng([seed, 1, n, number]),
                )
            ]
            policy, is_clipped, kl = (torch.cat(each).float().mean() for each in zip(*terms, strict=True))
            optimizer.zero_grad()
            (loss := policy + rl.kl_weight * kl).backward()
            norm = torch.nn.utils.clip_grad_norm_(trained, 1.0)
            optimizer.step()
            values = {"loss": loss, "grad_norm": norm, "clipped": is_clipped, "reward": reward}
            for name, value in (values | ({"kl": kl} if rl.kl_weight else {})).items():
                metrics[f"train/{name}"].append(value.item())
    return family, Outcome(metrics, initial, weights_of(model)), [reply for reply, _ in sampled]
