"""The tags in which a model writes reasoning and tool calls."""

from typing import Literal

import attrs

CallFormat = Literal["xml", "json", "python"]

REASONING_OPEN, REASONING_CLOSE = "<think>", "</think>"
CALL_OPEN, CALL_CLOSE = "<tool_call>", "</tool_call>"
PYTHON_CALLS_OPEN, PYTHON_CALLS_CLOSE = "<function_calls>", "</function_calls>"
RESULT_OPEN, RESULT_CLOSE = "<tool_response>", "</tool_response>"
MARKERS = (REASONING_OPEN, REASONING_CLOSE, CALL_OPEN, CALL_CLOSE)
"""Those that a model writes."""


@attrs.frozen
class Syntax:
    """`None` means that the model does not write this, or writes it in a format that is returned as text."""

    reasoning_open: str | None = None
    reasoning_close: str | None = None
    calls: CallFormat | None = None
    call_open: str = CALL_OPEN
    call_close: str = CALL_CLOSE
