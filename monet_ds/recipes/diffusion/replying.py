"""`generate` and `eval --answers` of the masked-diffusion recipes. docs/decoding.md has their reports."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np

from monet_ds import activity
from monet_ds.config.stored_runs import Wanted
from monet_ds.data import chats
from monet_ds.data.index.judging import Rule
from monet_ds.data.reader import digest
from monet_ds.data.rows import BrokenRow, DroppedRow, Fields, Measure
from monet_ds.errors import UserError
from monet_ds.progress import live_text, say
from monet_ds.recipes.decoding.matching import answer_in, is_right, listed_answers
from monet_ds.recipes.decoding.reports import Report, load_whole, share, summarise
from monet_ds.recipes.decoding.rows import Question, read_questions
from monet_ds.recipes.diffusion.recipe import DiffusionRecipe, Draft
from monet_ds.recipes.diffusion.sharing import for_all_rows

MASK_SIGN = "░"
_GSM8K_MARK = "####"


def reply_to_prompt(recipe: DiffusionRecipe, wanted: Wanted, prompt: str, suffix: str | None) -> Report:
    fields = {recipe.config.data.prompt_column: prompt} | ({} if suffix is None else {"suffix": suffix})
    try:
        recipe.reader.prompt(fields)
    except BrokenRow as error:
        raise UserError(f"Cannot use the prompt: {error}.") from error
    except DroppedRow as reason:
        raise UserError(f"Cannot use the prompt: it has {reason}.") from None
    return _reply(recipe, wanted, [Question("prompt", fields, 1)], left_out=0)


def reply_to_file(recipe: DiffusionRecipe, wanted: Wanted, file: Path) -> Report:
    return _reply(recipe, wanted, *read_prompts(recipe, file, needs_answers=False))


def score_answers(recipe: DiffusionRecipe, wanted: Wanted, file: Path) -> Report:
    questions, left_out = read_prompts(recipe, file, needs_answers=True)
    report = _reply(recipe, wanted, questions, left_out)
    rows = report.pop("rows")
    for question, row in zip(questions, rows, strict=True):
        row["expected"] = _right_answers(recipe, question.fields)
        row["correct"] = is_right(row["answer"], row["expected"])
    metrics = {
        "accuracy": share([row["correct"] for row in rows]),
        "unfinished": share([not row["finished"] for row in rows]),
    }
    say(f"answers to {len(rows)} rows of {file}: {summarise(metrics)}")
    return report | {"file": str(file), "metrics": metrics, "rows": rows}


def read_prompts(recipe: DiffusionRecipe, file: Path, needs_answers: bool) -> tuple[list[Question], int]:
    def as_asked(fields: Fields) -> Fields:
        """`generate` asks a row's own prompt, even beside an instruction or a conversation."""
        if needs_answers or chats.given(fields, "prompt") is None or recipe.reader.rows.names_columns:
            return fields
        return fields | {"instruction": None, "conversations": None}

    def measure(fields: Fields) -> Measure:
        if needs_answers:
            _right_answers(recipe, fields)
        return Measure(sum(map(len, recipe.reader.prompt(as_asked(fields)))))

    rule = Rule(measure, digest(recipe.reader.fingerprint, "prompts", needs_answers), None)
    questions, left_out = read_questions(recipe.config.data, file, rule)
    return [each._replace(fields=as_asked(each.fields)) for each in questions], left_out


def _right_answers(recipe: DiffusionRecipe, fields: Fields) -> list[str]:
    column, rows = recipe.config.data.answer_column, recipe.reader.rows
    given = chats.given(fields, column)
    if given is None and (form := rows.chat_form(fields)):
        given = rows.expected_answer(fields, form)
    need = f"an '{column}' that is text, a number or a list of them"
    return list(map(_final_answer, listed_answers(given, need)))


def _final_answer(text: str) -> str:
    return answer_in(text.rpartition(_GSM8K_MARK)[2])


def _reply(recipe: DiffusionRecipe, wanted: Wanted, questions: Sequence[Question], left_out: int) -> Report:
    config, reader = recipe.config, recipe.reader
    model, report = load_whole(recipe, wanted)

    def spell(draft: Draft) -> str:
        pieces: list[list[int]] = [[]]
        for token in draft.token_ids:
            pieces.append([]) if token == reader.mask_id else pieces[-1].append(token)
        return MASK_SIGN.join(
            reader.tokenizer.decode(each, clean_up_tokenization_spaces=False) for each in pieces
        )

    def asked(fields: Fields) -> str:
        try:
            return reader.rows.last_words(fields)
        except BrokenRow:  # it is tokenised
            return reader.tokenizer.decode(reader.prompt(fields).prefix)

    def reply(numbers: list[int]) -> list[Draft]:
        prompts = [reader.prompt(questions[number].fields) for number in numbers]
        rngs = [np.random.default_rng([config.seed, number]) for number in numbers]
        for drafts in recipe.drafts(model, prompts, rngs):
            activity.tick()
            if show:
                show(spell(drafts[0]))
        return drafts

    with live_text() as show:
        replies = for_all_rows("generating batch", questions, config.generate.batch_size, reply)
    if cut := sum(not each.is_finished for each in replies):
        say(f"{cut} of {len(replies)} replies had no room to end. {recipe.more_room}")
    rows = [
        {
            **question.identity(),
            "prompt": asked(question.fields),
            "text": (text := spell(draft)),
            "answer": _final_answer(text),
            "tokens": len(draft.token_ids),
            "finished": draft.is_finished,
        }
        for question, draft in zip(questions, replies, strict=True)
    ]
    return report | {"generate": config.generate.model_dump(), "left_out": left_out, "rows": rows}
