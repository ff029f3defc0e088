"""Renders a conversation with a model's chat template, and notes whatever the template leaves out."""

import re
from collections.abc import Sequence
from functools import cached_property
from typing import Any, NamedTuple

from jinja2 import TemplateError
from transformers.utils.chat_template_utils import _compile_jinja_template

from monet_ds.data.conversations.conversation import Conversation, Turn
from monet_ds.data.notes import CORRECTED, Notes
from monet_ds.data.rows import BrokenRow, DroppedRow
from monet_ds.data.text import TextEncoder

Message = dict[str, Any]

_PROBE = "monet_ds_probe"
_QUESTION = {"role": "user", "content": "?"}
_REASONING_KEYS = ("reasoning_content", "thinking")  # Templates know it by either name.
_THINK_TAG = re.compile("</?think>")


class Chat(NamedTuple):
    """Holds the inputs of a chat template. The user's text in them is already escaped."""

    messages: list[Message]
    tools: Sequence[Any] = ()
    opening: str = ""
    """This follows the generation prompt."""

    def until(self, end: int) -> "Chat":
        return Chat(self.messages[:end], self.tools)


class ChatTemplate:
    def __init__(self, text: TextEncoder) -> None:
        self._text, self._tokenizer = text, text.tokenizer
        self._special_tokens = dict(text.tokenizer.special_tokens_map)

    def chat(self, conversation: Conversation, turns: Sequence[Turn], contents: Sequence[str] = ()) -> Chat:
        """Returns the template's inputs for some turns. `contents`, if given, replace the turns' texts."""
        notes = conversation.notes
        contents = contents or [self._text.literal(turn.text, notes) for turn in turns]
        messages = [
            self._message(turn, content, notes) for turn, content in zip(turns, contents, strict=True)
        ]
        chat = Chat(messages, opening=self._text.literal(conversation.opening, notes))
        if not conversation.tools:
            return chat
        notes.add(CORRECTED if self._shows_tools else "tools for which the chat template has no place")
        return chat._replace(tools=self._escaped(conversation.tools, notes)) if self._shows_tools else chat

    def render(self, chat: Chat, *, open_answer: bool = False) -> str:
        """Applies the template. `open_answer` adds the generation prompt."""
        tools = list(chat.tools) or None
        # This is `apply_chat_template` without its copying of every message, which takes most of its time.
        template = _compile_jinja_template(self._tokenizer.get_chat_template(tools=tools))
        try:
            rendered = template.render(
                self._special_tokens,
                messages=chat.messages,
                tools=tools,
                documents=None,
                add_generation_prompt=open_answer,
            )
        except (TemplateError, TypeError, ValueError) as error:
            raise BrokenRow(f"the model's chat template refuses it: {error!s:.200}") from error
        return rendered + chat.opening

    def render_exchange(self, chat: Chat) -> tuple[str, str]:
        """Returns the rendered prompt, and the last message up to and including its end-of-turn token."""
        prompt, rendered = self.render(chat.until(-1), open_answer=True), self.render(chat)
        if not rendered.startswith(prompt):
            raise BrokenRow("the model's chat template renders the prompt differently once it is answered")
        return prompt, rendered[len(prompt) :].removesuffix(self._after_last_turn)

    def prompt_ids(self, chat: Chat, notes: Notes) -> list[int]:
        """Returns the tokens that a model continues in order to answer the messages."""
        token_ids = self._text.encode_prompt(rendered := self.render(chat, open_answer=True))
        self.note_omissions(chat, rendered, notes)
        return token_ids

    def note_omissions(self, chat: Chat, rendered: str, notes: Notes) -> None:
        """Adds a note for each kind of text in the messages that does not appear in `rendered`."""
        for message in chat.messages:
            content = message["content"].strip()
            # Templates rewrite the spacing around think tags, so the pieces between them are sought singly.
            if content not in rendered and any(
                each.strip() not in rendered for each in _THINK_TAG.split(content)
            ):
                notes.add(f"text in a turn of the {message['role']} that the chat template leaves out")
            if message.get("reasoning_content", "").strip() not in rendered:
                notes.add("an earlier answer's reasoning, which the chat template leaves out")

    @cached_property
    def shows_calls(self) -> bool:
        call = {"type": "function", "id": "123456789", "function": {"name": _PROBE, "arguments": {"a": 1}}}
        return self._shows(Chat([_QUESTION, {"role": "assistant", "content": "", "tool_calls": [call]}]))

    @cached_property
    def _shows_tools(self) -> bool:
        function = {"name": _PROBE, "description": "", "parameters": {"type": "object", "properties": {}}}
        return self._shows(Chat([_QUESTION], [{"type": "function", "function": function}]))

    @cached_property
    def _shows_reasoning(self) -> bool:
        answer = {"role": "assistant", "content": "!", **dict.fromkeys(_REASONING_KEYS, _PROBE)}
        return self._shows(Chat([_QUESTION, answer]))

    @cached_property
    def _after_last_turn(self) -> str:
        """Returns what follows the last end-of-turn token. LLaDA's template opens another answer there."""
        ending = self.render(Chat([_QUESTION, {"role": "assistant", "content": _PROBE}])).rpartition(_PROBE)[
            2
        ]
        end_of_turn = self._text.added_token.search(ending)
        return ending[end_of_turn.end() :] if end_of_turn else ending

    def _shows(self, probe: Chat) -> bool:
        try:
            return _PROBE in self.render(probe)
        except BrokenRow:
            return False

    def _message(self, turn: Turn, content: str, notes: Notes) -> Message:
        message: Message = {"role": turn.role, "content": content}
        if turn.reasoning:
            notes.add(
                CORRECTED if self._shows_reasoning else "reasoning for which the chat template has no place"
            )
            if self._shows_reasoning:
                message |= dict.fromkeys(_REASONING_KEYS, self._text.literal(turn.reasoning, notes))
        if turn.calls:
            if not self.shows_calls:
                raise DroppedRow("a tool call, for which the chat template has no place")
            message["tool_calls"] = self._escaped(turn.calls, notes)
            notes.add(CORRECTED)
        if turn.call_reference:
            message |= self._escaped(turn.call_reference, notes)
        return message

    def _escaped(self, value: Any, notes: Notes) -> Any:
        """Escapes every text in a JSON value."""
        if isinstance(value, dict):
            return {self._escaped(key, notes): self._escaped(item, notes) for key, item in value.items()}
        if isinstance(value, list):
            return [self._escaped(item, notes) for item in value]
        return self._text.literal(value, notes) if isinstance(value, str) else value
