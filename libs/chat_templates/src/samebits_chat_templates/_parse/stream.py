"""Lets a parser read streamed text as if all of it had arrived.

Each read is a generator that yields while its result could still depend on text to come, so a parser written with
these reads does not depend on how the stream is chunked. To backtrack, restore `position`. A read copies only a window
of the text, so its time does not depend on how much came before.

A marker that is a token of its own is stored `as_token`, so that it differs from the same text in ordinary tokens.
"""

import io
import re
from collections.abc import Callable, Generator
from typing import TypeVar

from .._prefixes import partial_marker_start
from .._stop_strings import StopStrings

T = TypeVar("T")
Reading = Generator[None, None, T]
Sink = Callable[[str], object]

_SPACE = re.compile(r"\s*")
_WINDOW = 1024
_TOKEN_BRACKET = "\ud800"  # Half a surrogate pair, which no text holds.


def as_token(marker: str) -> str:
    return marker.replace("<", _TOKEN_BRACKET, 1)


def as_text(stored: str) -> str:
    return stored.replace(_TOKEN_BRACKET, "<")


class TextStream:
    def __init__(self) -> None:
        self.position = 0
        self.length = 0
        """How much may be read. The start of a possible stop string may follow."""
        self.ended = False
        self.cut_short = False
        """The output limit or a stop string ended it, and not the model."""
        self._log = io.StringIO(newline="")
        self._written = 0
        self._stops: StopStrings | None = None

    def append(self, text: str) -> None:
        if not self.ended:
            self._log.seek(self._written)
            self._written += self._log.write(text)
            self._release()

    def end(self, *, cut_short: bool) -> None:
        if not self.ended:
            self.ended, self.cut_short = True, cut_short
            self._release()

    def stop_at(self, stops: StopStrings) -> None:
        """From the current position on, a stop string ends the stream."""
        if stops.strings:
            self._stops, self.length = stops, self.position
            self._release()

    def stored(self, start: int, stop: int) -> str:
        self._log.seek(start)
        return self._log.read(max(min(stop, self.length) - start, 0))

    def text(self, start: int, stop: int) -> str:
        return as_text(self.stored(start, stop))

    def has_token(self, start: int, stop: int) -> bool:
        return _TOKEN_BRACKET in self.stored(start, stop)

    def since(self, start: int) -> str:
        return self.text(start, self.position)

    def peek(self, count: int = 1) -> Reading[str]:
        """The next characters; fewer only at the end."""
        while self.length - self.position < count and not self.ended:
            yield
        return self.text(self.position, self.position + count)

    def accept(self, literal: str) -> Reading[bool]:
        """Read past white space and then the literal, or read nothing."""
        start = self.position
        yield from self.run(_SPACE)
        while (ahead := self.stored(self.position, self.position + len(literal))) != literal:
            if self.ended or not literal.startswith(ahead):
                self.position = start
                return False
            yield
        self.position += len(literal)
        return True

    def sees(self, literal: str) -> Reading[bool]:
        """Whether `accept` would succeed. Reads nothing."""
        start = self.position
        found = yield from self.accept(literal)
        self.position = start
        return found

    def at_end(self) -> Reading[bool]:
        """Whether only white space is left. Reads nothing."""
        start = self.position
        yield from self.run(_SPACE)
        at_end, self.position = self.position == self.length, start
        return at_end

    def skip_space(self) -> Reading[None]:
        yield from self.run(_SPACE)

    def run(self, characters: re.Pattern[str], sink: Sink | None = None) -> Reading[str]:
        """Read the longest run that matches `[...]*`, passing it to the sink as it comes."""
        start = self.position
        while True:
            window = self.stored(self.position, self.position + _WINDOW)
            end = match.end() if (match := characters.match(window)) else 0
            self._advance(window[:end], sink)
            if end < len(window) or (self.ended and self.position == self.length):
                return self.since(start)
            if self.position == self.length:
                yield

    def until(self, markers: tuple[str, ...], sink: Sink | None = None) -> Reading[str | None]:
        """Read up to the first marker and return it, or read to the end. The sink gets the text as it comes.

        No marker may contain another.
        """
        pattern = re.compile("|".join(map(re.escape, markers)) or "(?!)")
        while True:
            window = self.stored(self.position, self.position + _WINDOW)
            is_last = self.position + len(window) == self.length
            if found := pattern.search(window):
                self._advance(window[: found.start()], sink)
                return found[0]
            if is_last and self.ended:
                self._advance(window, sink)
                return None
            self._advance(window[: partial_marker_start(window, markers)], sink)
            if is_last:
                yield

    def search(
        self, pattern: re.Pattern[str], longest: int, sink: Sink | None = None, *, here: bool = False
    ) -> Reading[re.Match[str] | None]:
        """As `until`, for a pattern whose matches lie within one line and are shorter than `longest`.

        With `here`, only a match at the current position counts, and nothing is read.
        """
        while True:
            before = min(self.position, 1)  # So that `^` knows whether a line starts here.
            window = self.stored(self.position - before, self.position + 2 * longest)
            is_last = self.position - before + len(window) == self.length
            finished = is_last and self.ended
            settled = len(window) if finished else max(window.rfind("\n") + 1, len(window) - longest, before)
            found = pattern.match(window, before) if here else pattern.search(window, before)
            if here and (finished or settled > before):
                return found
            if found and found.start() < settled:
                self._advance(window[before : found.start()], sink)
                return found
            self._advance(window[before:settled], sink)
            if finished:
                return None
            if is_last:
                yield

    def _advance(self, stored: str, sink: Sink | None) -> None:
        self.position += len(stored)
        if sink and stored:
            sink(as_text(stored))

    def _release(self) -> None:
        if self._stops is None:
            self.length = self._written
            return
        self._log.seek(self.length)
        self.length += self._stops.safe_length(as_text(self._log.read()), final=self.ended)
        if self._stops.found is not None:
            self.ended = self.cut_short = True
