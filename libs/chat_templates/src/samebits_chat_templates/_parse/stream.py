"""Lets a parser read streamed text as if all of it had arrived.

Each read is a generator that yields while its result could still depend on text to come, so a parser written with
these reads does not depend on how the stream is chunked. To backtrack, restore `position`.
"""

import re
from collections.abc import Callable, Generator
from typing import TypeVar

from .._prefixes import partial_marker_start

T = TypeVar("T")
Reading = Generator[None, None, T]
Sink = Callable[[str], object]

_SPACE = re.compile(r"\s*")


class TextStream:
    def __init__(self) -> None:
        self.text = ""
        self.position = 0
        self.ended = False

    def since(self, start: int) -> str:
        return self.text[start : self.position]

    def peek(self, count: int = 1) -> Reading[str]:
        """The next characters; fewer only at the end."""
        while len(self.text) - self.position < count and not self.ended:
            yield
        return self.text[self.position : self.position + count]

    def accept(self, literal: str) -> Reading[bool]:
        """Read past white space and then the literal, or read nothing."""
        start = self.position
        yield from self.run(_SPACE)
        while not self.text.startswith(literal, self.position):
            if self.ended or not literal.startswith(self.text[self.position : self.position + len(literal)]):
                self.position = start
                return False
            yield
        self.position += len(literal)
        return True

    def at_end(self) -> Reading[bool]:
        """Read past white space to the end of the stream, or read nothing."""
        start = self.position
        yield from self.run(_SPACE)
        if self.position < len(self.text):
            self.position = start
            return False
        return True

    def skip_space(self) -> Reading[None]:
        yield from self.run(_SPACE)

    def run(self, characters: re.Pattern[str], sink: Sink | None = None) -> Reading[str]:
        """Read the longest run that matches `[...]*`, passing it to the sink as it comes."""
        start = self.position
        while True:
            if (match := characters.match(self.text, self.position)) and match[0]:
                self.position = match.end()
                if sink:
                    sink(match[0])
            if self.position < len(self.text) or self.ended:
                return self.since(start)
            yield

    def until(self, markers: tuple[str, ...], sink: Sink | None = None) -> Reading[str | None]:
        """Read up to the first marker and return it, or read to the end. The sink gets the text as it comes.

        No marker may contain another.
        """
        pattern = re.compile("|".join(map(re.escape, markers)) or "(?!)")
        while True:
            if found := pattern.search(self.text, self.position):
                end = found.start()
            else:
                end = len(self.text) if self.ended else partial_marker_start(self.text, markers, self.position)
            if sink and end > self.position:
                sink(self.text[self.position : end])
            self.position = end
            if found or self.ended:
                return found[0] if found else None
            yield
