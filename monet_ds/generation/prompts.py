"""Reads into memory the rows that a command generates from or scores."""

from collections import Counter
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from monet_ds import distributed
from monet_ds.config.data import UNNAMED, DataSection, SourceSection
from monet_ds.config.schema import RunConfig
from monet_ds.data.conversations.keys import DEFAULT_SYSTEM, Keys, is_empty
from monet_ds.data.conversations.options import take_options
from monet_ds.data.corpus import Corpus, open_held_out
from monet_ds.data.index.fetch import RowFetcher
from monet_ds.data.index.store import stamp
from monet_ds.data.index.validation import RowRule
from monet_ds.data.notes import CORRECTED, IMAGE_ADVICE, NO_IMAGE, key_in
from monet_ds.data.rows import BrokenRow, DroppedRow, Fields, Measure
from monet_ds.generation.generator import REPORTED_KEYS, Generator, Question, TypedPrompt
from monet_ds.generation.sharing import map_rows
from monet_ds.generation.vlmevalkit import Table, is_table
from monet_ds.utils.errors import UserError
from monet_ds.utils.hashing import code_digest, digest
from monet_ds.utils.progress import say


class Questions(NamedTuple):
    rows: list[Question]
    left_out: int
    """Counts the file's rows that cannot be used."""
    file: Path | None = None
    table: Table | None = None
    """This is set if the file is one of VLMEvalKit's."""

    def fingerprint(self) -> str:
        return digest([row.fields for row in self.rows], self.file and stamp(self.file))


def with_system(fields: Fields, system: str | None) -> Fields:
    """Gives a row the system text that applies unless it has its own."""
    return fields if system is None else fields | {DEFAULT_SYSTEM: system}


def checked_notes(generator: Generator, fields: Fields, name: str) -> list[str]:
    """Returns the notes on a row that comes from no file, or raises UserError if it is unusable."""
    try:
        notes = set(generator.measure(fields).notes) - {CORRECTED, NO_IMAGE}
    except (BrokenRow, DroppedRow) as reason:
        raise unusable(name, reason) from reason
    return sorted(note for note in notes if key_in(note) not in REPORTED_KEYS)


def unusable(name: str, reason: BrokenRow | DroppedRow) -> UserError:
    return UserError(f"Cannot use {name}: {'it has ' * isinstance(reason, DroppedRow)}{reason}.")


def typed_question(generator: Generator, prompt: TypedPrompt) -> Questions:
    fields = with_system(generator.row_of(prompt), generator.settings.system)
    for note in checked_notes(generator, fields, "the prompt"):
        say(f"The prompt has {note}.")
    try:
        generator.load(fields)  # This checks its images' pixels.
    except BrokenRow as error:
        raise unusable("the prompt", error) from error
    return Questions([Question("prompt", fields)], 0)


def read_questions(generator: Generator, config: RunConfig, path: Path, is_scored: bool) -> Questions:
    """Reads and checks a file's rows. To be scored they need answers, unless the user has a scorer."""
    system, needs_answers = generator.settings.system, is_scored and not config.eval.scorer

    def prepared(fields: Fields) -> Fields:
        return generator.prepare_row(with_system(fields, system), is_scored)

    def measure(fields: Fields) -> Measure:
        size = generator.measure(fields)
        if needs_answers:
            generator.reference_answers(fields)  # This raises BrokenRow if the row has no answer.
        return size._replace(notes=[note for note in size.notes if key_in(note) not in REPORTED_KEYS])

    if is_table(path):
        with distributed.failing_together():
            table = Table(path)
            rows = [row._replace(fields=prepared(row.fields)) for row in table.questions()]
        kept = _checked(rows, measure, config.data, path)
        for column in table.unread_columns:
            say(f"  the column {column!r} is not read")
        return Questions(kept, len(rows) - len(kept), path, table)

    fingerprint = digest(
        generator.fingerprint, code_digest(Path(__file__).parent), is_scored, needs_answers, system
    )
    rule = RowRule(lambda fields: measure(prepared(fields)), fingerprint, None, advice=IMAGE_ADVICE)
    data = config.data.model_copy(update={"test": {UNNAMED: SourceSection(path=[str(path)])}})
    with distributed.failing_together():
        corpus = open_held_out(data, "test", rule, None).report_counts(path.name, say)
    rows = [described(row._replace(fields=prepared(row.fields))) for row in questions_of(corpus)]
    return Questions(rows, sum(reason.count for reason in corpus.index.reasons), path)


def questions_of(corpus: Corpus) -> list[Question]:
    index, numbers = corpus.index, corpus.selection.values
    fields = RowFetcher(index).parsed(numbers)
    return list(map(Question, index.locations(numbers), fields, index.records["length"][numbers].tolist()))


def described(question: Question) -> Question:
    """Adds the options and the category that the question's row holds."""
    category, options = question.fields.get("category"), {}
    with suppress(BrokenRow):
        options = take_options(Keys(question.fields, set(), reads_images=True))
    return question._replace(options=options, categories=() if is_empty(category) else (str(category),))


def _checked(
    rows: Sequence[Question], measure: Callable[[Fields], Measure], data: DataSection, path: Path
) -> list[Question]:
    """Measures a table's rows and reports their counts, as the index does for other files."""

    def check(number: int) -> tuple[int, list[str], str | None]:
        """Returns a row's length, or 0 if it is left out, its notes, and its error if it is broken."""
        try:
            length, _, notes = measure(rows[number].whole_row())
        except DroppedRow as reason:
            return 0, [str(reason)], None
        except BrokenRow as error:
            return 0, [error.reason], f"{rows[number].location}: {error}."
        return max(1, length), sorted(set(notes) - {CORRECTED}), None

    results = map_rows(
        "checking row", dict.fromkeys(range(len(rows)), 1), 1, lambda each: {n: check(n) for n in each}
    )
    errors = [error for *_, error in results.values() if error]
    if len(errors) > data.max_broken_rows:
        raise UserError(
            f"{errors[0]}\nFix it, or skip all such rows with data.max_broken_rows={len(errors)}."
        )
    kept = [rows[number]._replace(length=length) for number, (length, *_) in results.items() if length]
    counts = Counter(note for _, notes, _ in results.values() for note in notes)
    heading = f"{path.name}: {len(kept)} rows kept, {len(rows) - len(kept)} dropped"
    summary = "\n  ".join([heading, *(f"{count} with {note}" for note, count in counts.most_common())])
    if not kept:
        raise UserError(f"No usable row in {path}.\n{summary}")
    say(summary)
    return kept
