"""Collecting a reply's deltas, without the white space that only frames its parts.

Reasoning loses the white space at both ends. Text loses the line ends that follow reasoning, and the white space
before and between calls. All other white space is the model's own, and is kept.
"""

from ._deltas import CallArguments, CallStart, Delta, ReasoningDelta, TextDelta


class Output:
    def __init__(self, *, calls_possible: bool) -> None:
        self._calls_possible = calls_possible
        self._deltas: list[Delta] = []
        self._calls = 0
        self._space = ""  # Held back until it is known what follows.
        self._after_call = False
        self._has_text = False

    def take(self) -> list[Delta]:
        deltas, self._deltas = self._deltas, []
        return deltas

    def reasoning(self, text: str) -> None:
        if ready := self._without_final_space(text):
            self._deltas.append(ReasoningDelta(ready))

    def end_reasoning(self) -> None:
        self._space = ""

    def text(self, text: str) -> None:
        if ready := (self._without_final_space(text) if self._calls_possible else text):
            self._deltas.append(TextDelta(ready.lstrip() if self._after_call and not self._has_text else ready))
            self._after_call, self._has_text = False, True

    def end_text(self) -> None:
        if self._space and not self._after_call:
            self._deltas.append(TextDelta(self._space))

    def call(self, name: str) -> None:
        self._deltas.append(CallStart(self._calls, name))
        self._calls += 1
        self._space, self._after_call = "", True

    def arguments(self, text: str) -> None:
        if self._deltas and isinstance(last := self._deltas[-1], CallArguments):
            self._deltas[-1] = CallArguments(last.index, last.text + text)
        elif text:
            self._deltas.append(CallArguments(self._calls - 1, text))

    def _without_final_space(self, text: str) -> str:
        if not (words := text.rstrip()):
            self._space += text
            return ""
        ready, self._space = self._space + words, text[len(words) :]
        return ready
