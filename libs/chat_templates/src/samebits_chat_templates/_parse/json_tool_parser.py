"""The parser for Hermes-style JSON tool calls, `{"name": NAME, "arguments": {...}}`, as in Qwen2.5 and Qwen3.

A short call is buffered until it is complete, so that a malformed one can still be returned as text. A long one is
streamed: if it then turns out malformed, its open brackets are closed and the rest is text. Tags inside strings are
part of the strings.
"""

import json
import re

from .._surrogates import replace_surrogates
from .._syntax import Syntax
from .delta_builder import DeltaBuilder
from .stream import Reading, Sink, TextStream

STREAM_FROM = 200
"""A call is streamed once its arguments are longer than this many characters."""

_MAX_DEPTH = 64
_ARGUMENT_KEYS = ("arguments", "parameters")
_UNESCAPED = re.compile(r'[^"\\]*')
_ESCAPE = re.compile(r'\\(?:["\\/bfnrt]|u[0-9a-fA-F]{4})')
_BARE = re.compile(r"[\w.+-]*")
_NUMBER = re.compile(r"-?(?:0|[1-9][0-9]*)(?:\.[0-9]+)?(?:[eE][+-]?[0-9]+)?")
_WORDS = {"true": "true", "false": "false", "null": "null", "True": "true", "False": "false", "None": "null"}


class _Call:
    """One call as far as it has been read."""

    def __init__(self, output: DeltaBuilder) -> None:
        self.name: str | None = None
        self.arguments = ""
        self.streaming = False
        self._output = output

    def write(self, text: str) -> None:
        if self.streaming:
            self._output.arguments(text)
            return
        self.arguments += text
        if self.name and len(self.arguments) > STREAM_FROM and self.arguments.startswith("{"):
            self._send(self.name, self.arguments)

    def send_whole(self) -> bool:
        arguments = self.arguments if self.arguments not in ("", "null") else "{}"
        if arguments.startswith('"'):  # Some models quote the object, as OpenAI's API does.
            arguments = replace_surrogates(json.loads(arguments))
        if not (self.name and _is_object(arguments)):
            return False
        self._send(self.name, arguments)
        return True

    def _send(self, name: str, arguments: str) -> None:
        self.streaming = True
        self._output.call(name)
        self._output.arguments(arguments)


class JsonToolParser:
    """Reads from just after the marker that opens a call."""

    def __init__(self, stream: TextStream, output: DeltaBuilder, syntax: Syntax) -> None:
        self._stream = stream
        self._output = output
        self._syntax = syntax

    def is_call_next(self) -> Reading[bool]:
        """Whether a call follows. Reads nothing."""
        start = self._stream.position
        key = (yield from self._key()) if (yield from self._stream.accept("{")) else None
        self._stream.position = start
        return key in ("name", *_ARGUMENT_KEYS)

    def read(self) -> Reading[bool]:
        """Read one call into the output, or output nothing and return false."""
        stream, call = self._stream, _Call(self._output)
        whole = (yield from stream.accept("{")) and (yield from self._members(call))
        closed = yield from stream.accept(self._syntax.call_close)
        return call.streaming or (whole and (closed or (yield from stream.at_end())) and call.send_whole())

    def _members(self, call: _Call) -> Reading[bool]:
        while (key := (yield from self._key())) is not None:
            pieces: list[str] = []
            is_arguments = key in _ARGUMENT_KEYS and not call.arguments
            if not (yield from self._value(call.write if is_arguments else pieces.append, depth=0)):
                return False
            if key == "name" and pieces[0] == '"':
                call.name = replace_surrogates(json.loads("".join(pieces)))
            if not (yield from self._stream.accept(",")):
                break
        return (yield from self._stream.accept("}"))

    def _key(self) -> Reading[str | None]:
        """Read a key and its colon, or read nothing."""
        start = self._stream.position
        pieces: list[str] = []
        is_string = (yield from self._stream.accept('"')) and (yield from self._string(pieces.append))
        if is_string and (yield from self._stream.accept(":")):
            return replace_surrogates(json.loads("".join(pieces)))
        self._stream.position = start
        return None

    def _value(self, sink: Sink, depth: int) -> Reading[bool]:
        """Copy one value. Even on failure, the sink has received one complete JSON value."""
        stream, start = self._stream, self._stream.position
        if (yield from stream.accept('"')):
            return (yield from self._string(sink))
        for opener, closer in ("{}", "[]") if depth < _MAX_DEPTH else ():
            if (yield from stream.accept(opener)):
                sink(opener)
                whole = yield from self._elements(sink, closer, depth + 1)
                sink(closer)
                return whole
        yield from stream.skip_space()
        word = yield from stream.run(_BARE)
        valid = word in _WORDS or bool(_NUMBER.fullmatch(word))
        sink(_WORDS.get(word, word) if valid else "null")
        if not valid:
            stream.position = start
        return valid

    def _elements(self, sink: Sink, closer: str, depth: int) -> Reading[bool]:
        separator = ""
        while not (yield from self._stream.accept(closer)):
            label = ""
            if closer == "}":
                if (key := (yield from self._key())) is None:
                    return False
                label = json.dumps(key, ensure_ascii=False) + ": "
            sink(separator + label)
            separator = ", "
            if not (yield from self._value(sink, depth)):
                return False
            if not (yield from self._stream.accept(",")):
                return (yield from self._stream.accept(closer))
        return True

    def _string(self, sink: Sink) -> Reading[bool]:
        """Copy a string from after its opening quote. Bare line ends and stray backslashes are escaped."""
        stream = self._stream
        sink('"')
        while True:
            yield from stream.run(_UNESCAPED, lambda text: sink(json.dumps(text, ensure_ascii=False)[1:-1]))
            if (following := (yield from stream.peek())) != "\\":
                break
            length = 6 if (yield from stream.peek(2)) == "\\u" else 2
            escape = _ESCAPE.match((yield from stream.peek(length)))
            sink(escape[0] if escape else "\\\\")
            stream.position += length if escape else 1
        stream.position += len(following)
        sink('"')
        return bool(following)


def _is_object(text: str) -> bool:
    try:
        value = json.loads(text)
        json.dumps(value, allow_nan=False)
    except (ValueError, RecursionError):
        return False
    return isinstance(value, dict)
