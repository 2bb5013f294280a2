"""Builds a reply's deltas, dropping the white space that only separates its parts.

Reasoning is stripped at both ends. Text loses the newlines that follow reasoning, and the white space before and
between tool calls. All other white space is kept.
"""

from .deltas import CallArguments, CallStart, Delta, ReasoningDelta, TextDelta


class DeltaBuilder:
    def __init__(self, *, calls_possible: bool) -> None:
        self._calls_possible = calls_possible
        self._deltas: list[Delta] = []
        self._kind: type[ReasoningDelta | TextDelta | CallArguments] = TextDelta
        self._pieces: list[str] = []
        """Of that kind, and to be merged into the next delta."""
        self._call_index = -1
        self._space: list[str] = []  # Held back until it is known what follows.
        self._after_call = False
        self._has_text = False

    def take(self) -> list[Delta]:
        """The deltas since the previous call, with adjacent pieces of one kind merged."""
        self._merge()
        deltas, self._deltas = self._deltas, []
        return deltas

    def reasoning(self, text: str) -> None:
        self._add(ReasoningDelta, self._without_final_space(text))

    def end_reasoning(self) -> None:
        self._space = []

    def text(self, text: str) -> None:
        if ready := (self._without_final_space(text) if self._calls_possible else text):
            self._add(TextDelta, ready.lstrip() if self._after_call and not self._has_text else ready)
            self._after_call, self._has_text = False, True

    def end_text(self) -> None:
        if not self._after_call:
            self._add(TextDelta, "".join(self._space))

    def call(self, name: str, id_suffix: str) -> None:
        self._merge()
        self._call_index += 1
        self._deltas.append(CallStart(self._call_index, name, id_suffix=id_suffix))
        self._space, self._after_call = [], True

    def arguments(self, text: str) -> None:
        self._add(CallArguments, text)

    def cut_call_short(self, closing: str, malformed: str | None) -> None:
        self._merge()
        self._deltas.append(CallArguments(self._call_index, closing, cut_short=True, malformed=malformed))

    def _add(self, kind: type[ReasoningDelta | TextDelta | CallArguments], text: str) -> None:
        if text:
            if kind is not self._kind:
                self._merge()
                self._kind = kind
            self._pieces.append(text)

    def _merge(self) -> None:
        if self._pieces:
            kind, text = self._kind, "".join(self._pieces)
            self._deltas.append(kind(self._call_index, text) if issubclass(kind, CallArguments) else kind(text))
            self._pieces.clear()

    def _without_final_space(self, text: str) -> str:
        if not (words := text.rstrip()):
            self._space.append(text)
            return ""
        ready, self._space = "".join(self._space) + words, [text[len(words) :]]
        return ready
