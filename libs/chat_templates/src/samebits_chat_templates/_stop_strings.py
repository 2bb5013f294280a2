"""Finds stop strings in streamed text. The first to be completed ends the text, wherever the token boundaries fall."""

from collections.abc import Sequence

from ._errors import ChatError
from ._prefixes import partial_marker_start


class StopStrings:
    def __init__(self, stop: Sequence[str] = (), *, include: bool = False) -> None:
        self.strings = (stop,) if isinstance(stop, str) else tuple(stop)
        if "" in self.strings:
            raise ChatError("a stop string must not be empty", "stop")
        self._include = include
        self.found: str | None = None
        self.enabled = True

    def safe_length(self, text: str, *, final: bool) -> int:
        """How much of the text may be passed on. Unless a stop string is `found`, offer the rest again with more."""
        if not (self.enabled and self.strings):
            return len(text)
        matches = [(start + len(stop), start, stop) for stop in self.strings if (start := text.find(stop)) >= 0]
        if matches:
            end, start, self.found = min(matches)
            return end if self._include else start
        return len(text) if final else partial_marker_start(text, self.strings)
