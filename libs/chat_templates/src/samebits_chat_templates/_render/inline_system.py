"""Placing a note: a system message or a reminder that comes in the middle of a chat.

A note stays where it was said. It takes the first form in which the template shows it there and, inside a tool loop,
leaves all earlier text as it was. Many templates take any user turn for a new query, and strip the loop's reasoning.
"""

import enum
from collections.abc import Sequence

import attrs

from .._chat import Message, Role
from .._prefixes import common_length
from .capabilities import ANSWER, CALL, QUERY, RESULT, with_probe_tool
from .renderer import Writer

_OPEN, _CLOSE = "<system-reminder>", "</system-reminder>"
_NOTES = (Message("system", "ProbeNote"), Message("system", "ProbeSecondNote"))


class Form(enum.Enum):
    SYSTEM_TURN = enum.auto()
    USER_TURN = enum.auto()
    TOOL_RESPONSE = enum.auto()
    """A user turn that looks like a tool's result, which Qwen's templates do not count as a query."""
    APPENDED = enum.auto()
    """The end of the message before it."""


@attrs.frozen
class Spot:
    """All that the form of a note depends on."""

    role: Role
    after: Role
    in_loop: bool


def is_reminder(text: str) -> bool:
    """Whether the text consists of `<system-reminder>` blocks alone."""
    if not text.lstrip().startswith(_OPEN):
        return False
    *blocks, rest = text.split(_CLOSE)
    return not rest.strip() and all(block.lstrip().startswith(_OPEN) for block in blocks)


class Turns:
    """The messages for a template, as they are collected."""

    def __init__(self, writer: Writer, alternates: bool, messages: Sequence[Message] = ()) -> None:
        self.messages = list(messages)
        self._writer = writer
        self._alternates = alternates
        self._forms: dict[Spot, Form] = {}

    def add(self, message: Message) -> None:
        previous = self.messages[-1] if self.messages else None
        if self._alternates and previous and previous.role == message.role != "tool" and not message.calls:
            self._append(message.content)
        else:
            self.messages.append(message)

    def add_note(self, text: str, spot: Spot) -> None:
        if spot not in self._forms:
            self._forms[spot] = self._form_for(spot)
        self._add_as(self._forms[spot], text)

    def _add_as(self, form: Form, text: str) -> None:
        reminder = text if is_reminder(text) else f"{_OPEN}\n{text}\n{_CLOSE}"
        match form:
            case Form.SYSTEM_TURN:
                self.messages.append(Message("system", text))
            case Form.USER_TURN:
                self.add(Message("user", reminder))
            case Form.TOOL_RESPONSE:
                self.add(Message("user", f"<tool_response>\n{reminder}\n</tool_response>"))
            case Form.APPENDED:
                self._append(reminder)

    def _append(self, text: str) -> None:
        self.messages[-1] = attrs.evolve(self.messages[-1], content=f"{self.messages[-1].content}\n\n{text}")

    def _form_for(self, spot: Spot) -> Form:
        forms = [Form.SYSTEM_TURN] if spot.role == "system" else []
        forms += [Form.USER_TURN, Form.TOOL_RESPONSE]
        last_resort = Form.APPENDED if spot.after == "tool" else Form.USER_TURN
        return next((form for form in forms if self._works(form, spot)), last_resort)

    def _works(self, form: Form, spot: Spot) -> bool:
        writer = with_probe_tool(self._writer)
        earlier = [QUERY, CALL, RESULT] if spot.in_loop or spot.after == "tool" else [QUERY]
        if spot.after == "assistant":
            earlier.append(ANSWER)
        trial = Turns(writer, self._alternates, earlier)
        for note in _NOTES:
            trial._add_as(form, note.content)
        text = writer.attempt(trial.messages)
        last_word = max(text.rfind(message.content) for message in earlier if message.content)
        in_place = 0 <= last_word < text.find(_NOTES[0].content) < text.find(_NOTES[1].content)
        if not (in_place and spot.in_loop):
            return in_place
        before = writer.attempt(earlier)
        return common_length(before, text) >= common_length(before, writer.attempt(earlier, ask_reply=False))
