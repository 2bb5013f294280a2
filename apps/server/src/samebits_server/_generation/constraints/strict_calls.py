"""Constrains the calls that a model opens of its own accord. Between them there is no mask.

A call opens with `<tool_call>`, or in XML with `<function=` at the start of a line. It is constrained wherever it
stands, in reasoning and in Markdown fences too, since only the text after it decides whether it is a real call.
The exception is `<tool_call>` directly after a backtick, which the parser always takes for a mention.
"""

import re
from typing import NamedTuple

from samebits_chat_templates import Syntax

from .arguments import FUNCTION_OPEN
from .masks import Mask, Vocabulary
from .matcher import CompiledGrammar, GrammarMatcher

_TAIL_BYTES = 64
_LINE_START = rb"(?:^|[\n>])\s*"
"""A reply also starts afresh after a tag, such as `</think>`."""


class _State(NamedTuple):
    tail: bytes = b""
    """The last bytes since the last call."""
    call: GrammarMatcher | None = None


class StrictCalls:
    def __init__(self, grammar: CompiledGrammar, vocabulary: Vocabulary, syntax: Syntax) -> None:
        self._grammar = grammar
        self._vocabulary = vocabulary
        self._index = vocabulary.index
        self._open_token = self._index.tokenizer.added_tokens.get(syntax.call_open)
        patterns = {syntax.call_open: b"(?<!`)"} if self._open_token is None else {}
        patterns |= {FUNCTION_OPEN: _LINE_START} if syntax.calls == "xml" else {}
        self._tags = {
            tag.encode(): re.compile(before + b"(" + re.escape(tag.encode()) + b")") for tag, before in patterns.items()
        }
        self._overshooting = {
            start: (tag, tokens) for tag in self._tags for start, tokens in self._index.overshooting[tag].items()
        }
        self._starts = tuple(self._overshooting)
        self._states = [_State()]

    def allowed(self) -> Mask | None:
        tail, call = self._states[-1]
        if call is not None:
            return call.allowed()
        if not tail.endswith(self._starts):
            return None
        # A token such as `=get` would finish the tag and begin the call, so it has to fit the grammar already.
        forbidden: list[int] = []
        for start, (tag, tokens) in self._overshooting.items():
            if tail.endswith(start) and self._opening(tail, tag[len(start) :]):
                call = self._begin(start)
                forbidden += [token for token in tokens if not call.allows(token)]
        return self._vocabulary.all_but(forbidden)

    def accept(self, token: int) -> None:
        (tail, call), spelling = self._states[-1], self._index.spelling(token)
        if call is not None:
            call.accept(token)
        elif token == self._open_token and not tail.endswith(b"`"):
            call = self._grammar.start()
            call.accept(token)
        elif opening := self._opening(tail, spelling):
            call = self._begin(opening)
        if call is None:
            self._states.append(_State((tail + spelling)[-_TAIL_BYTES:]))
        else:
            self._states.append(_State(call=None if call.complete else call))

    def rollback(self, tokens: int) -> None:
        for _ in range(tokens):
            self._states.pop()
            if (call := self._states[-1].call) is not None:
                call.rollback(1)

    def _opening(self, tail: bytes, added: bytes) -> bytes | None:
        """The text from the tag on, if the added bytes complete a tag that opens a call."""
        text = tail + added
        for tag, pattern in self._tags.items():
            if tag in text:
                for match in pattern.finditer(text):
                    if match.end() > len(tail):
                        return text[match.start(1) :]
        return None

    def _begin(self, text: bytes) -> GrammarMatcher:
        call = self._grammar.start()
        call.accept_all(self._index.byte_tokens[byte] for byte in text)
        return call
