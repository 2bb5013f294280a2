"""Places inline system messages: system messages and `<system-reminder>` blocks in the middle of a chat.

Such a message stays in place, to preserve the prefix. It takes the first `Form` that the template renders there and
that, inside a tool loop, leaves all earlier text unchanged. That check is needed because many templates treat any
user turn as a new query, and strip the loop's reasoning.
"""

import enum
from collections.abc import Sequence

import attrs

from .._chat import Message, Role
from .._prefixes import common_prefix_length
from .._syntax import RESULT_CLOSE, RESULT_OPEN
from .capabilities import ANSWER, CALL, QUERY, RESULT, with_probe_tool
from .renderer import Renderer

_OPEN, _CLOSE = "<system-reminder>", "</system-reminder>"
_PROBE_MESSAGES = (Message("system", "ProbeNote"), Message("system", "ProbeSecondNote"))


class Form(enum.Enum):
    SYSTEM_TURN = enum.auto()
    USER_TURN = enum.auto()
    TOOL_RESPONSE = enum.auto()
    """A user turn that looks like a tool's result, which Qwen's templates do not count as a query."""
    APPENDED = enum.auto()
    """Appended to the previous message."""


@attrs.frozen
class Placement:
    """Everything that decides the form: the message's role, the previous role, and being in a tool loop."""

    role: Role
    after: Role
    in_loop: bool


def is_reminder(text: str) -> bool:
    """Whether the text consists of `<system-reminder>` blocks alone."""
    if not text.lstrip().startswith(_OPEN):
        return False
    *blocks, rest = text.split(_CLOSE)
    return not rest.strip() and all(block.lstrip().startswith(_OPEN) for block in blocks)


class MessageList:
    """Collects a template's messages, merging consecutive ones of one role if it requires alternating roles."""

    def __init__(self, renderer: Renderer, requires_alternation: bool, messages: Sequence[Message] = ()) -> None:
        self.messages = list(messages)
        self._renderer = renderer
        self._requires_alternation = requires_alternation
        self._forms: dict[Placement, Form] = {}

    def add(self, message: Message) -> None:
        previous = self.messages[-1] if self.messages else None
        if self._requires_alternation and previous and previous.role == message.role != "tool" and not message.calls:
            self._append(message.content)
        else:
            self.messages.append(message)

    def add_inline(self, text: str, placement: Placement, *, as_reminder: bool = True) -> None:
        if placement not in self._forms:
            self._forms[placement] = self._form_for(placement)
        self._add_as(self._forms[placement], text, as_reminder=as_reminder)

    def _add_as(self, form: Form, text: str, *, as_reminder: bool = True) -> None:
        reminder = text if not as_reminder or is_reminder(text) else f"{_OPEN}\n{text}\n{_CLOSE}"
        match form:
            case Form.SYSTEM_TURN:
                self.messages.append(Message("system", text))
            case Form.USER_TURN:
                self.add(Message("user", reminder))
            case Form.TOOL_RESPONSE:
                self.add(Message("user", f"{RESULT_OPEN}\n{reminder}\n{RESULT_CLOSE}"))
            case Form.APPENDED:
                self._append(reminder)

    def _append(self, text: str) -> None:
        self.messages[-1] = attrs.evolve(self.messages[-1], content=f"{self.messages[-1].content}\n\n{text}")

    def _form_for(self, placement: Placement) -> Form:
        forms = [Form.SYSTEM_TURN] if placement.role == "system" else []
        forms += [Form.USER_TURN, Form.TOOL_RESPONSE]
        last_resort = Form.APPENDED if placement.after == "tool" else Form.USER_TURN
        return next((form for form in forms if self._works(form, placement)), last_resort)

    def _works(self, form: Form, placement: Placement) -> bool:
        renderer = with_probe_tool(self._renderer)
        earlier = [QUERY, CALL, RESULT] if placement.in_loop or placement.after == "tool" else [QUERY]
        if placement.after == "assistant":
            earlier.append(ANSWER)
        trial = MessageList(renderer, self._requires_alternation, earlier)
        for inline in _PROBE_MESSAGES:
            trial._add_as(form, inline.content)
        text = renderer.try_render(trial.messages)
        last_word = max(text.rfind(message.content) for message in earlier if message.content)
        in_place = 0 <= last_word < text.find(_PROBE_MESSAGES[0].content) < text.find(_PROBE_MESSAGES[1].content)
        if not (in_place and placement.in_loop):
            return in_place
        before = renderer.try_render(earlier)
        return common_prefix_length(before, text) >= common_prefix_length(
            before, renderer.try_render(earlier, add_generation_prompt=False)
        )
