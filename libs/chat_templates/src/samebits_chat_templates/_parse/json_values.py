"""Reads JSON as models write it: in Python's spelling, with bare keys, trailing commas, and line ends in strings."""

import json
import math
import re

import attrs

from .._surrogates import replace_surrogates
from .call_writer import CallWriter
from .stream import Reading, Sink, TextStream

_MAX_DEPTH = 64
_UNESCAPED = {quote: re.compile(rf"[^{quote}\\]*") for quote in "\"'"}
_ESCAPE = re.compile(r'\\(?:["\\/bfnrt]|u[0-9a-fA-F]{4})')
_BARE = re.compile(r"[\w.+-]*")
_NUMBER = re.compile(r"-?(?:0|[1-9][0-9]*)(?:\.[0-9]+)?(?:[eE][+-]?[0-9]+)?")
_WORDS = {"true": "true", "false": "false", "null": "null", "True": "true", "False": "false", "None": "null"}


@attrs.frozen
class JsonReader:
    """A read that fails stops at the fault. What the sink has received by then is the start of valid JSON."""

    _stream: TextStream

    def arguments(self, call: CallWriter) -> Reading[bool]:
        """Copy an object's members into the call, from after its opening brace."""
        while (key := (yield from self.key())) is not None:
            if not (yield from self.argument(key, call)):
                return False
            if not (yield from self._stream.accept(",")):
                break
        return (yield from self._stream.accept("}"))

    def argument(self, key: str, call: CallWriter) -> Reading[bool]:
        call.begin_value(key)
        if whole := (yield from self._value(call.write, depth=1)):
            call.end_value()
        return whole

    def skip_value(self) -> Reading[bool]:
        return (yield from self._value(lambda text: None, depth=1))

    def key(self) -> Reading[str | None]:
        """Read a key and its colon."""
        yield from self._stream.skip_space()
        key = (yield from self._stream.run(_BARE)) or (yield from self.text())
        return key if key is not None and (yield from self._stream.accept(":")) else None

    def text(self) -> Reading[str | None]:
        """Read a string and decode it."""
        pieces: list[str] = []
        if (quote := (yield from self._quote())) and (yield from self._string(pieces.append, quote)):
            return replace_surrogates(json.loads("".join(pieces)))
        return None

    def _value(self, sink: Sink, depth: int) -> Reading[bool]:
        stream, start = self._stream, self._stream.position
        if quote := (yield from self._quote()):
            return (yield from self._string(sink, quote))
        for opener, closer in ("{}", "[]") if depth < _MAX_DEPTH else ():
            if (yield from stream.accept(opener)):
                sink(opener)
                if whole := (yield from self._elements(sink, closer, depth + 1)):
                    sink(closer)
                return whole
        yield from stream.skip_space()
        word = yield from stream.run(_BARE)
        if (yield from stream.at_end()):
            return False
        if valid := word in _WORDS or bool(_NUMBER.fullmatch(word) and math.isfinite(float(word))):
            sink(_WORDS.get(word, word))
        else:
            stream.position = start
        return valid

    def _elements(self, sink: Sink, closer: str, depth: int) -> Reading[bool]:
        separator = ""
        while not (yield from self._stream.accept(closer)):
            label = ""
            if closer == "}":
                if (key := (yield from self.key())) is None:
                    return False
                label = json.dumps(key, ensure_ascii=False) + ": "
            sink(separator + label)
            separator = ", "
            if not (yield from self._value(sink, depth)):
                return False
            if not (yield from self._stream.accept(",")):
                return (yield from self._stream.accept(closer))
        return True

    def _quote(self) -> Reading[str | None]:
        for quote in _UNESCAPED:
            if (yield from self._stream.accept(quote)):
                return quote
        return None

    def _string(self, sink: Sink, quote: str) -> Reading[bool]:
        """Copy a string from after its opening quote. Bare line ends and stray backslashes are escaped."""
        stream = self._stream
        sink('"')
        while True:
            yield from stream.run(_UNESCAPED[quote], lambda text: sink(json.dumps(text, ensure_ascii=False)[1:-1]))
            if (following := (yield from stream.peek())) != "\\":
                break
            length = 6 if (yield from stream.peek(2)) == "\\u" else 2
            if len(ahead := (yield from stream.peek(length))) < length:
                stream.position = stream.length
                return False
            escape = "'" if ahead == "\\'" and quote == "'" else ahead if _ESCAPE.match(ahead) else None
            sink(escape or "\\\\")
            stream.position += length if escape else 1
        if following:
            stream.position += 1
            sink('"')
        return bool(following)
