"""What a row becomes before it is noised."""

from typing import Any, NamedTuple

from monet_ds.data.packed import PackedRows
from monet_ds.data.rows import BrokenRow, DroppedRow, Fields, field
from monet_ds.data.text import Message, TextEncoder
from monet_ds.recipes.llada.config import LladaRun

_ROLES = ("system", "user", "assistant", "tool")


class Example(NamedTuple):
    token_ids: list[int]
    prompt_length: int
    """The tokens from here on can be masked."""


class ExampleBuilder:
    def __init__(self, config: LladaRun, tokenizer: Any, eos_id: int, mask_id: int) -> None:
        self._data, self._settings = config.data, config.llada
        self.text, self._eos_id, self._mask_id = TextEncoder(tokenizer), eos_id, mask_id
        # Columns that the user has named win over a `messages` column that the rows also carry.
        keys = {"prompt_column", "answer_column"}
        self._names_columns = bool(self._data.model_dump(include=keys, exclude_defaults=True))
        # LLaDA's tokenizer and Qwen's add nothing; Llama's starts every text with BOS.
        wrapped = tokenizer.encode("a")
        self._bos = wrapped[:1] if wrapped[:1] == [tokenizer.bos_token_id] else []
        self.packed = PackedRows(tokenizer, [*self._bos, eos_id])

    def build(self, row: Fields) -> Example:
        if self._settings.objective == "pretrain":
            is_packed = row.get(self._data.text_column) is None and "input_ids" in row
            return Example(self._packed(row) if is_packed else self.document_tokens(row), 0)
        prompt, answer = self._exchange(row)
        token_ids = prompt + answer
        if answer[-1:] != [self._eos_id]:
            token_ids.append(self._eos_id)
        if len(token_ids) > self._data.max_length:
            raise DroppedRow(f"more than data.max_length = {self._data.max_length} tokens")

        multiple = self._settings.pad_to_multiple
        length = self._settings.pad_to_length or 0
        if len(token_ids) > length:
            length = min(-(-len(token_ids) // multiple) * multiple, self._data.max_length)
        return Example(token_ids + [self._eos_id] * (length - len(token_ids)), len(prompt))

    def document_text(self, row: Fields) -> str:
        text = self._column(row, "text_column")
        if not text.strip():
            raise DroppedRow("no text")
        return text

    def document_tokens(self, row: Fields) -> list[int]:
        return [*self._bos, *self.text.encode(self.document_text(row)), self._eos_id]

    def _packed(self, row: Fields) -> list[int]:
        token_ids = self.packed.unpack(row)
        if self._mask_id in token_ids:
            raise BrokenRow(f"its input_ids hold the mask token, {self._mask_id}")
        return token_ids

    def _exchange(self, row: Fields) -> tuple[list[int], list[int]]:
        is_chat = row.get("messages") is not None and not self._names_columns
        if is_chat:
            *history, last = self._messages(row)
            answer = last["content"]
        else:
            history = [{"role": "user", "content": self._column(row, "prompt_column")}]
            answer = self._column(row, "answer_column")
        if not answer.strip():
            raise DroppedRow("an empty answer")

        if self._settings.chat_template:
            prompt, answer = self.text.render_exchange(history, answer)
            return self.text.encode(prompt), self.text.encode(answer)
        if is_chat:
            raise BrokenRow("a row of messages needs a template, but llada.chat_template is false")
        return self._bos + self.text.encode(history[0]["content"]), self.text.encode(answer)

    def _column(self, row: Fields, key: str) -> str:
        name = getattr(self._data, key)
        if name not in row and "input_ids" in row and self._settings.objective == "sft":
            raise BrokenRow(
                f"the row has no '{name}'. To train on its input_ids, set llada.objective=pretrain"
            )
        if name not in row:
            raise BrokenRow(f"the row has no '{name}'. Set data.{key} to one of {list(row)}")
        value = row[name]
        # A spreadsheet's export turns the answer 42 into a number.
        return str(value) if type(value) in (int, float) else self.text.literal(field(row, name, str))

    def _messages(self, row: Fields) -> list[Message]:
        messages = []
        for number, message in enumerate(field(row, "messages", list), 1):
            role, content = (field(message, key, str, f"message {number}") for key in ("role", "content"))
            if role not in _ROLES:
                raise BrokenRow(f"message {number} has the role {role!r}, not one of {', '.join(_ROLES)}")
            messages.append({"role": role, "content": self.text.literal(content)})
        if len(messages) < 2 or messages[-1]["role"] != "assistant":
            raise BrokenRow("its messages must be a prompt followed by an answer with the role 'assistant'")
        return messages
