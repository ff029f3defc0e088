"""What `generate` and `eval --answers` find. docs/decoding.md describes their reports."""

from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from monet_ds import distributed
from monet_ds.config.stored_runs import Wanted
from monet_ds.files import staged, writing
from monet_ds.models.weights import write_file
from monet_ds.progress import say
from monet_ds.recipes.decoding.matching import is_right, same_answer
from monet_ds.recipes.decoding.reports import Report, share, summarise
from monet_ds.recipes.latent.decoding.questions import Questions, right_answers
from monet_ds.recipes.latent.decoding.replying import Replier, Said
from monet_ds.recipes.latent.diversity import measure_diversity
from monet_ds.recipes.latent.recipe import LatentRecipe

_MOST_BLOCKS_MEASURED = 1024


def generate(recipe: LatentRecipe, wanted: Wanted, questions: Questions, latents_file: Path | None) -> Report:
    _, said, report = _first_pass(recipe, wanted, questions)
    if latents_file:
        distributed.on_first_rank(lambda: _save_latents(list(said.values()), latents_file))
    return report | {"rows": [_describe(questions, number, each) for number, each in said.items()]}


def score_answers(recipe: LatentRecipe, wanted: Wanted, file: Path) -> Report:
    """A reply without latents cannot change with them, so only the others are decoded again."""
    questions = Questions(recipe.config, recipe.reader, file.parent)
    questions.add_file(file, needs_answers=True)
    replier, said, report = _first_pass(recipe, wanted, questions)
    latents = {number: each.latents for number, each in said.items() if len(each.latents)}
    variants = {
        "zeroed": {number: torch.zeros_like(own) for number, own in latents.items()},
        "swapped": swapped(latents, recipe.config.seed),
    }
    rows: dict[int, Report] = {}
    for number, each in said.items():
        expected = right_answers(questions.rows[number].fields)
        rows[number] = _describe(questions, number, each) | {"expected": expected}
        rows[number]["correct"] = is_right(rows[number]["answer"], expected)

    metrics = {
        "accuracy": share([row["correct"] for row in rows.values()]),
        "trigger_rate": len(latents) / len(said),
        "unfinished": share([not row["finished"] for row in rows.values()]),
    }
    for name, substitutes in variants.items():
        for number, again in replier.reply(f"with latents {name}, batch", substitutes).items():
            answer = again.answer
            correct = is_right(answer, rows[number]["expected"])
            rows[number][name] = {"text": again.text, "answer": answer, "correct": correct}
        pairs = [(row, row.get(name, row)) for row in rows.values()] if substitutes else []
        metrics[f"accuracy_{name}"] = share([again["correct"] for _, again in pairs])
        metrics[f"changed_{name}"] = share(
            [not same_answer(row["answer"], again["answer"]) for row, again in pairs]
        )
    if (
        diversity := measure_diversity(torch.cat(list(latents.values()))[:_MOST_BLOCKS_MEASURED])
        if latents
        else None
    ):
        metrics |= diversity._asdict()
    say(f"answers to {len(rows)} rows of {file}: {summarise(metrics)}")
    return report | {"file": str(file), "metrics": metrics, "rows": list(rows.values())}


def swapped(latents: Mapping[int, Tensor], seed: int) -> dict[int, Tensor]:
    """Each row gets another's. The order is random, since neighbours often share an image or an answer."""
    order = np.random.default_rng(seed).permutation(sorted(latents)).tolist() if len(latents) > 1 else []
    return {row: latents[order[place - 1]] for place, row in enumerate(order)}


def _first_pass(
    recipe: LatentRecipe, wanted: Wanted, questions: Questions
) -> tuple[Replier, dict[int, Said], Report]:
    if (stage := recipe.settings.stage) in (1, 2):
        say(
            f"This is a stage {stage} model. It was trained to be shown auxiliary images, and gets none here."
        )
    replier = Replier(recipe, wanted, questions)
    said = replier.reply("batch", dict.fromkeys(range(len(questions.rows))))
    if cut := sum(not each.is_finished for each in said.values()):
        say(f"{cut} of {len(said)} replies were cut at generate.max_tokens.")
    report = {
        **replier.report,
        "generate": recipe.config.generate.model_dump(),
        "latent_size": replier.latent_size,
        "left_out": questions.left_out + len(questions.rows) - len(said),
    }
    return replier, said, report


def _describe(questions: Questions, number: int, said: Said) -> Report:
    question = questions.rows[number]
    return {
        **question.identity(),
        "prompt": questions.words(question.fields),
        "text": said.text,
        "answer": said.answer,
        "blocks": len(said.latents),
        "finished": said.is_finished,
    }


def _save_latents(replies: Sequence[Said], path: Path) -> None:
    with writing(path), staged(path) as partial:
        write_file({str(row): said.latents for row, said in enumerate(replies)}, partial)
