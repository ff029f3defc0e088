"""Replies to a list of questions. The ranks share the rows, and each holds a whole model."""

from collections.abc import Mapping, Sequence
from contextlib import closing
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from monet_ds import activity, distributed
from monet_ds.config.stored_runs import Wanted
from monet_ds.data.failures import FailureTally
from monet_ds.data.order.dealing import deal
from monet_ds.data.prefetch import Prefetcher
from monet_ds.data.rows import BrokenRow
from monet_ds.models.qwen_vl import Images
from monet_ds.progress import progress, say
from monet_ds.recipes.decoding.matching import answer_in
from monet_ds.recipes.decoding.reports import load_whole
from monet_ds.recipes.latent.decoding.decoder import Decoder, Reply
from monet_ds.recipes.latent.decoding.questions import Questions
from monet_ds.recipes.latent.layout import Layout
from monet_ds.recipes.latent.recipe import LatentRecipe
from monet_ds.recipes.latent.tokens import PLACEHOLDER


class Said(NamedTuple):
    text: str
    """Each latent block stands as an empty placeholder."""
    latents: Tensor
    """[blocks, K, D]."""
    is_finished: bool

    @property
    def answer(self) -> str:
        return answer_in(self.text.replace(PLACEHOLDER, ""))


class _Loaded(NamedTuple):
    numbers: list[int]
    prompts: list[Layout]
    images: Images
    failures: dict[str, str]


class Replier:
    def __init__(self, recipe: LatentRecipe, wanted: Wanted, questions: Questions) -> None:
        config = self._config = recipe.config
        self._questions, self._outliner = questions, recipe.reader.outliner
        model, self.report = load_whole(recipe, wanted)
        self._decoder = Decoder(model.student, self._outliner, config)
        self.latent_size, self._width = self._decoder.latent_size, recipe.target_shape[1]
        self._failures = FailureTally(len(questions.rows), len(questions.rows), say, "is left out")

    def reply(self, label: str, substitutes: Mapping[int, Tensor | None]) -> dict[int, Said]:
        """To the questions of these numbers, on every rank, but for those whose images fail."""
        if not substitutes:
            return {}
        numbers, data = np.array(sorted(substitutes)), self._config.data
        lengths = np.array([self._questions.rows[number].length for number in numbers])
        shares = deal(lengths, self._config.generate.batch_size, distributed.rank(), distributed.world_size())
        said, failures = dict[int, Said](), dict[str, str]()
        batches = Prefetcher(
            (numbers[share].tolist() for share in shares), self._load, data.workers, data.prefetch
        )
        with (
            activity.stage("generating", "step"),
            distributed.failing_together(),
            closing(batches),
            progress(label, len(shares)) as show,
        ):
            for done, batch in enumerate(batches, 1):
                seed = self._config.seed
                replies = [
                    Reply(np.random.default_rng([seed, each]), substitutes[each]) for each in batch.numbers
                ]
                if replies:
                    self._decoder.continue_prompts(batch.prompts, batch.images, replies)
                said |= dict(zip(batch.numbers, map(self._said, replies), strict=True))
                failures |= batch.failures
                show(done)
        for others_said, others_failures in distributed.from_every_rank((said, failures)):
            self._failures.note(others_failures)
            said |= others_said
        return dict(sorted(said.items()))

    def _load(self, numbers: Sequence[int]) -> _Loaded:
        kept, prompts, pictures, failures = [], [], [], {}
        for number in numbers:
            question = self._questions.rows[number]
            try:
                outline = self._questions.outline(question.fields)
                pictures.append(outline.pictures())
            except BrokenRow as error:
                failures[question.location] = str(error)
            else:
                kept.append(number)
                prompts.append(outline.layout)
        return _Loaded(kept, prompts, self._outliner.pixels(pictures), failures)

    def _said(self, reply: Reply) -> Said:
        text = self._outliner.text.tokenizer.decode(reply.token_ids, clean_up_tokenization_spaces=False)
        latents = torch.stack(reply.latents).cpu() if reply.latents else torch.empty(0, self._width)
        return Said(text, latents.unflatten(0, (-1, self.latent_size)), reply.is_finished)
