"""The rows that `generate` and `eval --answers` read: Monet's, or a question with its images."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from monet_ds.data.chats import until_expected_answer
from monet_ds.data.index.judging import Rule
from monet_ds.data.reader import code_digest, digest
from monet_ds.data.rows import BrokenRow, DroppedRow, Fields, Measure, field
from monet_ds.errors import UserError
from monet_ds.recipes.decoding.matching import last_boxed, listed_answers
from monet_ds.recipes.decoding.rows import Question, read_questions
from monet_ds.recipes.latent.chat_rows import as_monet_turns, is_chat
from monet_ds.recipes.latent.config import LatentRun
from monet_ds.recipes.latent.dialogue import (
    Dialogue,
    parse_chat,
    parse_question,
    turn_roles,
    words_of,
)
from monet_ds.recipes.latent.outlines import Outline
from monet_ds.recipes.latent.reader import LatentReader
from monet_ds.recipes.latent.tokens import PLACEHOLDER


class Questions:
    def __init__(self, config: LatentRun, reader: LatentReader, beside: Path) -> None:
        """Images are sought `beside` the rows, and then in `data.image_root`."""
        self._config, self._reader, self._roots = config, reader, (beside, config.data.image_root)
        self.rows: list[Question] = []
        self.left_out = 0

    def add_prompt(self, text: str, images: Sequence[Path]) -> None:
        fields = {"question": text, "images": [str(image.absolute()) for image in images]}
        try:
            self.outline(fields).pictures()
        except (BrokenRow, DroppedRow) as error:
            raise UserError(f"Cannot use the prompt: {error}.") from error
        self.rows.append(Question("prompt", fields, 1))

    def add_file(self, path: Path, needs_answers: bool) -> None:
        def measure(fields: Fields) -> Measure:
            outline = self.outline(fields)
            if needs_answers:
                right_answers(fields)
            return Measure(len(outline.layout), [image for image, _ in outline.images])

        fingerprint = digest(
            self._reader.fingerprint, code_digest(Path(__file__).parent), self._roots, needs_answers
        )
        rows, left_out = read_questions(self._config.data, path, Rule(measure, fingerprint, None))
        self.rows += rows
        self.left_out += left_out

    def outline(self, fields: Fields) -> Outline:
        outliner, settings = self._reader.outliner, self._config.latent
        dialogue = self._dialogue(fields)
        paths = [self._find(name) for name in dialogue.images]
        return outliner.outline(dialogue, paths, 3, settings.image_budget, settings.size)

    def words(self, fields: Fields) -> str:
        """Of the last question."""
        return _plain_words(_chat_prompt(fields)[-1] if _is_chat(fields) else _user_turn(fields))

    def _dialogue(self, fields: Fields) -> Dialogue:
        literal = self._reader.outliner.text.literal
        if _is_chat(fields):
            return parse_chat(_chat_prompt(fields), literal)
        return parse_question(_user_turn(fields), literal, as_typed="data" not in fields)

    def _find(self, name: str) -> Path:
        near, far = (root / name for root in self._roots)
        return far if not _exists(near) and _exists(far) else near


def _exists(path: Path) -> bool:
    try:
        return path.exists()
    except OSError:  # opening it will say why
        return False


def _plain_words(turn: dict[str, Any]) -> str:
    return words_of(turn).replace(PLACEHOLDER, "")


def _is_chat(fields: Fields) -> bool:
    return "question" not in fields and is_chat(fields)


def _chat_prompt(fields: Fields) -> list[dict[str, Any]]:
    turns = as_monet_turns(fields)
    return turns[:-1] if turns[-1]["role"] == "assistant" else turns


def _user_turn(fields: Fields) -> dict[str, Any]:
    if "data" in fields:
        roles = turn_roles(fields)
        if roles[roles[:1] == ["system"] :] not in (["user"], ["user", "assistant"]):
            raise BrokenRow(
                f"its turns must be system (optional), user and assistant (optional), got {roles}"
            )
        return fields["data"][roles.index("user")]
    text, images = field(fields, "question", str), fields.get("images") or fields.get("image") or []
    items = [
        {"type": "image", "image": image} for image in (images if isinstance(images, list) else [images])
    ]
    return {"role": "user", "content": [*items, {"type": "text", "text": text}]}


def right_answers(fields: Fields) -> list[str]:
    """Any of them counts."""
    given = fields.get("answer")
    if given is None and "data" in fields and turn_roles(fields)[-1] == "assistant":
        given = last_boxed(words_of(fields["data"][-1]))
    elif given is None and _is_chat(fields):
        said = _plain_words(as_monet_turns(fields, until_expected_answer)[-1])
        given = last_boxed(said) or said
    forms = "an 'answer' that is text, a number or a list of them"
    return listed_answers(given, forms + ", or else an assistant turn with a \\boxed{} one")
