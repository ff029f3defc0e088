"""Defines the interface that `generate` and `eval --answers` need from a recipe."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from types import MappingProxyType
from typing import Any, ClassVar, NamedTuple, Protocol

import numpy as np
from torch import Tensor

from monet_ds.data.conversations.keys import is_empty
from monet_ds.data.rows import BrokenRow, Fields, Measure, as_written

Report = dict[str, Any]

REPORTED_KEYS = ("id", "metadata", "category")


class TypedPrompt(NamedTuple):
    """Holds a single prompt from the command line."""

    text: str
    suffix: str | None = None
    images: Sequence[Path] = ()


class Question(NamedTuple):
    """Holds one row to reply to."""

    location: str
    fields: Fields
    length: int = 1
    options: Mapping[str, str] = MappingProxyType({})
    """These are the texts of a multiple-choice question, by their letters."""
    categories: Sequence[str] = ()
    cycle: str = ""
    """Some benchmarks ask all their questions several times, and call each time a cycle."""
    group: str | None = None
    """Rows that ask the same question share this."""
    read_images: Callable[[], list[str]] | None = None
    """If this is set, the row's images are not in `fields`, and stay on disk until they are needed."""

    def whole_row(self) -> Fields:
        return self.fields | {"images": self.read_images()} if self.read_images else self.fields

    def identity(self) -> Report:
        """Returns the entries that identify this question in a report."""
        return {"location": self.location} | {
            key: self.fields[key] for key in REPORTED_KEYS if key in self.fields
        }


@dataclass
class Completion:
    """Holds the model's reply to one prompt."""

    text: str
    is_finished: bool
    """This is false if the reply was cut off by the length limit."""
    tokens: int
    latents: Tensor | None = None
    """These are the hidden states that were fed back, as [blocks, K, D], if the recipe has any."""


class Listener(Protocol):
    """Follows the replies of a batch while they are generated. A generator need not call it."""

    def goes_on(self, row: int, tokens: int, text: Callable[[], str]) -> bool:
        """Returns whether more of a reply is wanted. `text` returns its start, which can no longer change."""

    def finish(self, row: int, completion: Completion) -> None:
        """Takes a reply that has ended, perhaps before the rest of its batch."""


class PromptBatch(NamedTuple):
    inputs: Any
    """Holds the result of `Generator.collate`."""
    rngs: Sequence[np.random.Generator]
    """Each prompt has its own RNG, so that its reply does not depend on the batch."""
    variants: Sequence[Any]
    """Holds each prompt's variant, which `extra_metrics` passed to `regenerate`. It is None at first."""
    listener: Listener | None = None


class ScoredReplies(NamedTuple):
    """Holds the replies of an evaluation, by their numbers."""

    completions: Mapping[int, Completion]
    rows: Mapping[int, Report]
    """These are the replies' rows in the report."""
    groups: Mapping[int, Hashable]
    """Replies to the same question share a value here."""


Regenerate = Callable[[str, Mapping[int, Any]], Mapping[int, Report]]
"""Generates and scores the chosen replies again, given a progress bar's label and a variant for each."""


def listed_answers(given: object, need: str) -> list[str]:
    """Returns a row's reference answers, any of which counts. `need` names them in the error message."""
    answers = given if isinstance(given, list) else [given]
    if not answers or not all(
        isinstance(answer, str | int | float) and not is_empty(answer) for answer in answers
    ):
        raise BrokenRow(f"the row needs {need}", reason="no answer")
    return [answer if isinstance(answer, str) else as_written(answer) for answer in answers]


class Generator(ABC):
    """Turns a recipe's rows into prompts, and prompts into replies. Only `complete` needs weights."""

    flags: ClassVar[Sequence[str]] = ()
    """Lists the optional flags of `monet-ds generate` that this generator accepts."""
    shows_partial_replies: ClassVar[bool] = False
    limits_each_row: ClassVar[bool] = False
    """If true, a reply that a listener stops after N tokens is the one that `max_tokens` = N would give."""
    tracked_metrics: ClassVar[Sequence[str]] = ()
    """Lists the results of `extra_metrics` that need no second pass, and are logged during training."""
    fingerprint: str
    """This hash must change whenever `measure` could give a different result."""
    unfinished_note: str
    """Completes the sentence "N of M replies ...", about the replies that were cut off."""
    start_notes: Sequence[str] = ()
    """These lines are printed before the weights load."""
    report_entries: Mapping[str, Any] = MappingProxyType({})
    """Holds further entries for the report's header."""

    def __init__(self, config: Any) -> None:
        self.config = config

    @property
    def settings(self) -> Any:
        """Returns the config's `generate` section, which may be replaced between batches."""
        return self.config.generate

    @abstractmethod
    def row_of(self, prompt: TypedPrompt) -> Fields:
        """Converts a prompt from the command line into a row."""

    def prepare_row(self, fields: Fields, is_scored: bool) -> Fields:
        """Converts a row from a file into the form that the other methods expect."""
        return fields

    @abstractmethod
    def measure(self, fields: Fields) -> Measure:
        """Returns the prompt's length, or raises BrokenRow or DroppedRow."""

    @abstractmethod
    def prompt_text(self, fields: Fields) -> str:
        """Returns the question as the report shows it."""

    def prompt_as_given(self, fields: Fields) -> str | list[Any]:
        """Returns the question as a reward function gets it: as text, or as messages."""
        return self.prompt_text(fields)

    @abstractmethod
    def reference_answers(self, fields: Fields) -> list[str]:
        """Returns the reference answers, any of which counts as correct, or raises BrokenRow."""

    @abstractmethod
    def load(self, fields: Fields) -> Any:
        """Returns one prompt, or raises BrokenRow. Several threads call it at once."""

    def collate(self, prompts: Sequence[Any]) -> Any:
        return prompts

    @abstractmethod
    def complete(
        self, model: Any, batch: PromptBatch, show: Callable[[str], None] | None
    ) -> Sequence[Completion]:
        """Generates a reply to each prompt, with unsharded weights. `show` displays a partial reply."""

    def scored_text(self, text: str) -> str:
        """Returns a reply's text without the recipe's own markup."""
        return text

    def extra_metrics(
        self, replies: ScoredReplies, regenerate: Regenerate | None
    ) -> Mapping[str, float | None]:
        """Returns metrics besides the accuracy, and may add to the report's rows. Every rank calls this."""
        return {}

    def closing_notes(self, completions: Sequence[Any]) -> Sequence[str]:
        """Returns the lines to print once all replies are there."""
        return ()
