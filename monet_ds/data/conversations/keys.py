"""Reads the keys of a row, and of the objects inside it, so that every key that is not read gets a note."""

from typing import Any

from monet_ds.data.notes import CORRECTED, Notes, unread_key
from monet_ds.data.rows import BrokenRow, DroppedRow, as_written

# Each group lists synonyms. The first of them that is not empty is read.
DIALOGUES = ("data", "messages", "conversations", "conversation", "instruction")
PROMPTS = ("prompt", "question", "query", "problem")
ANSWERS = ("answer", "completion", "response", "output", "solution", "answers")
OPTIONS = ("options", "choices")
IMAGES = ("images", "image")
DEFAULT_SYSTEM = "generate.system"
"""Under this key, a row that is to be replied to gets the system text that applies unless it has its own."""
PROMPT_SUFFIX = "rl.prompt_suffix"
"""Under this key, such a row gets a text that follows its last question."""

_MEDIA = {f"{kind}{ending}": kind for kind in ("image", "video", "audio") for ending in ("", "s")}


def is_empty(value: Any) -> bool:
    """Returns whether a value holds nothing. Tables store a missing value as null, and pandas as NaN."""
    if isinstance(value, str):
        return not value or value.isspace()
    if isinstance(value, list | dict):
        return all(map(is_empty, value.values() if isinstance(value, dict) else value))
    return value is None or value != value or value == b""


class UnusableMedia(BrokenRow):
    """Signals that a row has images, video or audio that the recipe cannot read."""

    def __init__(self, kind: str, key: str | None = None) -> None:
        problem = "an image, which only recipe: latent" if kind == "image" else f"{kind}, which no recipe"
        remedy = f". To go on without it, set data.columns.{key}=null" if key else ""
        super().__init__(
            f"the row comes with {problem} reads in a dialogue{remedy}", reason=f"unusable {kind}"
        )


class Keys:
    """Holds the keys of one JSON object that have not been read yet."""

    __slots__ = ("notes", "path", "place", "reads_images", "unread")

    def __init__(
        self, values: Any, notes: Notes, reads_images: bool, place: str = "the row", path: str = ""
    ) -> None:
        """`place` names the object in error messages, and `path` goes before its keys' names in notes."""
        if not isinstance(values, dict):
            raise BrokenRow(f"{place} must be a JSON object")
        self.unread, self.notes, self.reads_images = values.copy(), notes, reads_images
        self.place, self.path = place, path

    def inner(self, values: Any, place: str, name: str) -> "Keys":
        """Returns the keys of an object that lies under this one's key `name`."""
        return Keys(values, self.notes, self.reads_images, place, f"{self.path}{name}.")

    def find(self, *names: str) -> str | None:
        """Returns the first of `names` that is unread and not empty."""
        for name in names:
            if name in self.unread and not is_empty(self.unread[name]):
                return name
        return None

    def find_any(self, *names: str) -> str | None:
        """Works like `find`, but falls back on a key that holds an empty text or list."""
        return self.find(*names) or next(
            (n for n in names if isinstance(self.unread.get(n), str | list)), None
        )

    def take(self, *names: str) -> Any:
        """Reads the first of `names` that is not empty. Returns None if there is none."""
        return self.unread.pop(name) if (name := self.find(*names)) else None

    def take_text(self, *names: str) -> str | None:
        """Reads the first of `names` as a text, which may be empty. Returns None if there is none."""
        return self.text(self.unread.pop(name), name) if (name := self.find_any(*names)) else None

    def text(self, value: Any, name: str) -> str:
        """Returns the value of the key `name` as text. A number is spelled as the file spells it."""
        if isinstance(value, str):
            return value
        if not isinstance(value, int | float):
            raise BrokenRow(f"'{name}' in {self.place} must be text, got {value!r:.60}")
        if (text := as_written(value)) != str(value):
            self.notes.add(CORRECTED)
        return text

    def finish(self) -> None:
        """Notes the keys that are still unread, and refuses the row if one of them holds media."""
        for name, value in self.unread.items():
            if is_empty(value):
                continue
            if name in _MEDIA and not isinstance(value, int | float):
                if _MEDIA[name] == "image" and self.reads_images:
                    raise DroppedRow("an image that has no place in the dialogue")
                raise UnusableMedia(_MEDIA[name], None if self.path else name)
            self.notes.add(unread_key(self.path + name))
