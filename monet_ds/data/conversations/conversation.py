"""Defines the conversation that every form of row becomes, and selects its prompt and its answers."""

from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

from monet_ds.data.notes import Notes
from monet_ds.data.rows import BrokenRow, DroppedRow, Fields

Form = Literal["monet", "messages", "sharegpt", "alpaca", "columns"]
Role = Literal["system", "user", "assistant", "tool"]

REJECTED_ANSWER = "a preference label that rejects the answer"


class ImagePart(NamedTuple):
    source: str | bytes
    """This is the image's path, or the content of its file. It is empty until the parser has filled it in."""
    place: int | None = None
    """This is the image's index in the row's list of images, if the message gives one."""


class Verbatim(str):
    """Marks a text in which a tag such as <image> is only text."""


Part = str | ImagePart


@dataclass(slots=True)
class Turn:
    role: Role
    parts: list[Part]
    is_trained: bool = True
    """This is false if the row marks the turn as context only."""
    reasoning: str = ""
    calls: list[dict[str, Any]] = field(default_factory=list)
    """These are the turn's tool calls, in the form that chat templates take."""
    call_reference: dict[str, str] = field(default_factory=dict)
    """In a tool's turn, this holds the `name` and `tool_call_id` of the call that it answers."""

    @property
    def text(self) -> str:
        return "".join([part for part in self.parts if isinstance(part, str)])

    @property
    def images(self) -> list[ImagePart]:
        return [part for part in self.parts if isinstance(part, ImagePart)]

    @property
    def is_empty(self) -> bool:
        return not (self.text.strip() or self.calls or self.images)


@dataclass(slots=True)
class Conversation:
    form: Form
    turns: list[Turn]
    notes: Notes
    """These name whatever the row holds that is not used as it stands."""
    tools: list[Any] = field(default_factory=list)
    """These are the definitions of the tools that the assistant may call."""
    reference: Any = None
    """For scoring a reply, this is the row's answer column: one right answer, or a list of them."""
    is_rejected: bool = False
    default_system: str | None = None
    opening: str = ""
    """The prompt gives this start of the answer, and a reply continues it."""

    def answers(self) -> list[int]:
        """Returns the indices of the answers that may train. The turns after the last are left out."""
        turns = self.turns
        self._require_final_answer()
        # A first turn has no prompt before it, so it does not count as an answer.
        indices = [i for i in range(1, len(turns)) if turns[i].role == "assistant" and turns[i].is_trained]
        if not indices:
            raise DroppedRow("no answer to train on")
        if turns[indices[-1]].is_empty:
            raise DroppedRow("an empty answer")
        if indices[-1] < len(turns) - 1:
            self.notes.add("turns after the last answer that trains, which are left out")
        kept = [
            index
            for index in indices[:-1]
            if not (turns[index].is_empty or turns[index - 1].role == "system")
        ]
        if len(kept) < len(indices) - 1:
            self.notes.add("an empty answer or a greeting, which is only context")
        return [*kept, indices[-1]]

    def prompt(self) -> list[Turn]:
        """Returns the turns that a model replies to, which are all but a final answer."""
        turns = self.turns[:-1] if self.turns and self.turns[-1].role == "assistant" else self.turns
        if not turns:
            raise BrokenRow("its messages hold no prompt")
        return turns

    def prompt_as_given(self, row: Fields) -> str | list[Any]:
        """Returns the prompt as TRL's reward functions expect it: as text, or as messages for a dialogue."""
        if isinstance(row.get("prompt"), list):
            return row["prompt"]
        if self.form in ("columns", "alpaca"):
            return self.prompt()[-1].text
        return [{"role": turn.role, "content": turn.text} for turn in self.prompt()]

    def expected(self) -> Any:
        """Returns what a reply to `prompt` is scored against: `reference`, or else the final answer."""
        if self.is_rejected:
            raise DroppedRow(REJECTED_ANSWER)
        if self.reference is not None or not self.turns:
            return self.reference
        if self.turns[-1].role != "assistant":
            if self.form == "sharegpt":
                raise DroppedRow("no answer to the last question")
            return None
        if not self.turns[-1].text.strip():
            raise DroppedRow("an empty answer")
        return self.turns[-1].text

    def _require_final_answer(self) -> None:
        # ShareGPT's dialogues were cut at arbitrary points, so they may end on a question.
        if self.form != "sharegpt" and (len(self.turns) < 2 or self.turns[-1].role != "assistant"):
            raise BrokenRow(
                "the row has an 'instruction' but no 'output'"
                if self.form == "alpaca"
                else "its messages must be a prompt followed by an answer with the role 'assistant'"
            )
