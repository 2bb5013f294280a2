"""Follows enough Markdown to tell a call from an example of one: code fences, inline code and quotations."""

import re

from .._syntax import CALL_OPEN

_LINE_MEMORY = 512
_TICKS = re.compile("`+")
_FENCE_AT_START = re.compile(r"[\s>*+-]*(?:\d+\.\s+)?(`{3,}|~{3,})[^`]*")
_FENCE_AT_END = re.compile(r"[^`]*(`{3,})[\w+-]*\s*")
_INDENTATION = re.compile(r" {4,}|\s*\t\s*")


class MarkdownContext:
    """Takes prose in pieces of any size, and describes the position after it."""

    def __init__(self) -> None:
        self._fences: list[str] = []
        """Models nest them, as in a `markdown` block that shows a `bash` block."""
        self._line = ""
        self._previous_line = ""
        """The last one that is not blank."""
        self._after_blank_line = False

    def read(self, text: str) -> None:
        *ended, rest = text.split("\n")
        for piece in ended:
            self._extend(piece)
            self._end_line(self._line.strip())
        self._extend(rest)

    @property
    def code_closer(self) -> str | None:
        """The backticks or tildes that would close the code block or the inline code that is open."""
        if self._fences:
            return self._fences[0]
        opening = None
        for ticks in _TICKS.findall(self._line):
            opening = None if ticks == opening else opening or ticks
        return opening

    @property
    def is_blank(self) -> bool:
        return self.at_line_start and not self._previous_line

    @property
    def at_line_start(self) -> bool:
        return not self._line.strip()

    @property
    def is_quoted(self) -> bool:
        """Directly after a backtick, in a block quotation, or in an indented block after a paragraph."""
        is_indented = self._after_blank_line and self._previous_line and _INDENTATION.fullmatch(self._line)
        return bool(is_indented) or self._line.endswith("`") or self._line.lstrip().startswith(">")

    @property
    def follows_call_tag(self) -> bool:
        """Directly after a `<tool_call>` that was text, so what follows is text too."""
        return (self._line.rstrip() or self._previous_line).endswith(CALL_OPEN)

    def _extend(self, piece: str) -> None:
        line = self._line + piece
        self._line = line if len(line) <= _LINE_MEMORY else "…" + line[-_LINE_MEMORY:]

    def _end_line(self, line: str) -> None:
        self._previous_line, self._line, self._after_blank_line = line or self._previous_line, "", not line
        if "```" not in line and "~~~" not in line:
            return
        if not self._fences:
            opening = _FENCE_AT_START.fullmatch(line) or _FENCE_AT_END.fullmatch(line)
            self._fences = [opening[1]] if opening else []
        elif line.startswith(fence := self._fences[-1]):
            if not (language := line.lstrip(fence[0])):
                self._fences.pop()
            elif language.isalnum():
                self._fences.append(fence)
