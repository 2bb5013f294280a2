"""Builds a reply's deltas, dropping the white space that only separates its parts.

Reasoning is stripped at both ends. Text loses the newlines that follow reasoning, and the white space before and
between tool calls. All other white space is kept.
"""

from itertools import groupby

from .deltas import CallArguments, CallStart, Delta, ReasoningDelta, TextDelta


class DeltaBuilder:
    def __init__(self, *, calls_possible: bool) -> None:
        self._calls_possible = calls_possible
        self._pieces: list[tuple[type[Delta], int, str]] = []  # The kind, the latest call's index, and the text.
        self._call_index = -1
        self._space = ""  # Held back until it is known what follows.
        self._after_call = False
        self._has_text = False

    def take(self) -> list[Delta]:
        """The deltas since the previous call, with adjacent pieces of one kind merged."""
        deltas: list[Delta] = []
        for (kind, index), pieces in groupby(self._pieces, key=lambda piece: piece[:2]):
            text = "".join(piece[2] for piece in pieces)
            deltas.append(kind(index, text) if issubclass(kind, CallStart | CallArguments) else kind(text))
        self._pieces.clear()
        return deltas

    def reasoning(self, text: str) -> None:
        self._add(ReasoningDelta, self._without_final_space(text))

    def end_reasoning(self) -> None:
        self._space = ""

    def text(self, text: str) -> None:
        if ready := (self._without_final_space(text) if self._calls_possible else text):
            self._add(TextDelta, ready.lstrip() if self._after_call and not self._has_text else ready)
            self._after_call, self._has_text = False, True

    def end_text(self) -> None:
        if not self._after_call:
            self._add(TextDelta, self._space)

    def call(self, name: str) -> None:
        self._call_index += 1
        self._add(CallStart, name)
        self._space, self._after_call = "", True

    def arguments(self, text: str) -> None:
        self._add(CallArguments, text)

    def _add(self, kind: type[Delta], text: str) -> None:
        if text:
            self._pieces.append((kind, self._call_index, text))

    def _without_final_space(self, text: str) -> str:
        if not (words := text.rstrip()):
            self._space += text
            return ""
        ready, self._space = self._space + words, text[len(words) :]
        return ready
