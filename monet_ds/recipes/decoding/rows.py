"""The rows that a command decodes or scores, held in memory."""

from pathlib import Path
from typing import Any, NamedTuple

from monet_ds import distributed
from monet_ds.config.data import UNNAMED, DataSection, SourceSection
from monet_ds.data.corpus import Corpus, open_held_out
from monet_ds.data.index.fetch import RowFetcher
from monet_ds.data.index.judging import Rule
from monet_ds.data.rows import Fields, parse_row
from monet_ds.progress import say


class Question(NamedTuple):
    location: str
    fields: Fields
    length: int

    def identity(self) -> dict[str, Any]:
        """For its row in a report."""
        own: Fields = {key: self.fields[key] for key in ("id", "metadata") if key in self.fields}
        return {"location": self.location, **own}


def read_questions(data: DataSection, path: Path, rule: Rule) -> tuple[list[Question], int]:
    """And how many rows of the file were left out."""
    data = data.model_copy(update={"test": {UNNAMED: SourceSection(path=[str(path)])}})
    with distributed.failing_together():
        corpus = open_held_out(data, "test", rule, None).announced(path.name, say)
    return questions_of(corpus), sum(reason.count for reason in corpus.index.reasons)


def questions_of(corpus: Corpus) -> list[Question]:
    index, numbers = corpus.index, corpus.selection.values
    fields = map(parse_row, RowFetcher(index).fetch(numbers))
    return list(map(Question, index.locations(numbers), fields, index.records["length"][numbers].tolist()))
