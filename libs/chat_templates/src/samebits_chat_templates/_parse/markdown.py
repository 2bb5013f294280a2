"""Follows enough Markdown to tell a call from an example of one: code fences, inline code and quotations."""

import re

from .._syntax import CALL_OPEN

_LINE_MEMORY = 512
_TICKS = re.compile("`+")
_FENCE_AT_START = re.compile(r"[\s>*+-]*(?:\d+\.\s+)?(`{3,}|~{3,})[^`]*")
_FENCE_AT_END = re.compile(r"[^`]*(`{3,})[\w+-]*\s*")
_QUOTATION = re.compile(r" {4,}|\s*\t\s*|\s*>[>\s]*")


class MarkdownContext:
    """Takes prose in pieces of any size, and describes the position after it."""

    def __init__(self) -> None:
        self._fence: str | None = None
        self._line = ""
        self._previous_line = ""
        """The last one that is not blank."""

    def read(self, text: str) -> None:
        *ended, rest = text.split("\n")
        for piece in ended:
            self._extend(piece)
            self._fence = self._fence_after(self._line)
            self._previous_line, self._line = self._line.rstrip() or self._previous_line, ""
        self._extend(rest)

    @property
    def fence(self) -> str | None:
        """The backticks or tildes that would close the code block that is open."""
        return self._fence and self._fence_after(self._line)

    @property
    def is_blank(self) -> bool:
        return self.at_line_start and not self._previous_line

    @property
    def at_line_start(self) -> bool:
        return not self._line.strip()

    @property
    def is_quoted(self) -> bool:
        """In inline code, a block quotation or an indented block."""
        if self._fence:
            return False
        opening = None
        for ticks in _TICKS.findall(self._line):
            opening = None if ticks == opening else opening or ticks
        return opening is not None or bool(_QUOTATION.fullmatch(self._line))

    @property
    def follows_call_tag(self) -> bool:
        """Directly after a `<tool_call>` that was text, so what follows is text too."""
        return (self._line.rstrip() or self._previous_line).endswith(CALL_OPEN)

    def _extend(self, piece: str) -> None:
        line = self._line + piece
        self._line = line if len(line) <= _LINE_MEMORY else "…" + line[-_LINE_MEMORY:]

    def _fence_after(self, line: str) -> str | None:
        if self._fence:
            return None if line.rstrip().endswith(self._fence) else self._fence
        if "```" not in line and "~~~" not in line:
            return None
        opening = _FENCE_AT_START.fullmatch(line) or _FENCE_AT_END.fullmatch(line)
        return opening[1] if opening else None
