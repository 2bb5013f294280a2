r"""Closes a model's reasoning once it has used its budget of tokens. Until then there is no mask.

The closing text is the `\n</think>\n\n` that templates render, so that the next turn's prompt repeats the reply's
tokens. Templates trim the reasoning, and tokenizers merge a newline with the punctuation before it, so after such a
token the reasoning may run on for a few more. A call inside the reasoning may be a real one, so it is never cut, and
the reasoning is closed only if other text follows it.
"""

import codecs
import enum
import re
from typing import NamedTuple

import attrs

from samebits_chat_templates import Chat, ChatTemplate, Field, Prompt, Syntax

from .masks import Mask, Vocabulary
from .token_index import ADDED_MARK

_CALL_HEAD = re.compile(rb'\s*(?:<function=[^<>\n]+>\s*<[p/]|\{\s*"(?:name|arguments)")')
_START_OF_CALL_HEAD = re.compile(rb'\s*(?:<[a-z]{0,8}|<function=[^<>\n]*(?:>\s*<?)?|\{\s*(?:"[a-z]{0,9})?)?')
_PYTHON_HEAD = re.compile(rb"\s*[^\s()<]+\(\s*(?:\)|[^\s()=<]+=)")
_START_OF_PYTHON_HEAD = re.compile(rb"\s*(?:[^\s()<]+(?:\(\s*[^\s()=<]*)?)?")
_TAIL_BYTES = 160
_GRACE_TOKENS = 4
_UNLIMITED = -1


class _Phase(enum.Enum):
    START = enum.auto()
    """The model may open its reasoning."""
    REASONING = enum.auto()
    CALL_OPENED = enum.auto()
    """After `<tool_call>`, which may be only a mention of the tag."""
    CALL = enum.auto()
    AFTER_CALL = enum.auto()
    CLOSING = enum.auto()
    """The closing tag has been written at the budget, and the blank line after it has not."""
    CLOSED = enum.auto()
    """The budget has closed the reasoning, and the answer is to start."""
    ANSWER = enum.auto()


class _State(NamedTuple):
    phase: _Phase
    used: int = 0
    tail: bytes = b""
    """The last bytes of this phase."""
    overrun: int = 0
    """How many tokens of prose have gone beyond the budget."""


class Written(NamedTuple):
    """The reasoning that a prompt ends in, after its opening tag, and how many of its tokens count."""

    text: str
    tokens: int


def written_reasoning(prompt: Prompt, template: ChatTemplate) -> Written | None:
    if not prompt.reasoning_open:
        return None
    text = prompt.text.rpartition(template.syntax.reasoning_open or "")[2]
    return Written(text, len(template.tokenizer.encode(text.lstrip(), add_special_tokens=False)))


def read_budget(body: Field) -> Field | None:
    """The field that holds the budget, as vLLM, llama.cpp, Anthropic, OpenRouter or SGLang spell it."""
    names = ("thinking_token_budget", "reasoning_budget_tokens", "thinking_budget_tokens", "thinking_budget")
    nested = {"thinking": "budget_tokens", "reasoning": "max_tokens", "custom_params": "thinking_budget"}
    given, fields = body.optional_mapping() or {}, [body[name] for name in names]
    fields += [body[name][key] for name, key in nested.items() if _holds(given.get(name), key)]
    fields = [field for field in fields if field.optional_integer() not in (None, _UNLIMITED)]
    for field in fields:
        if field.integer() < 0:
            raise field.mismatch("0 or more, or -1 for no limit")
        if field.integer() != fields[0].integer():
            raise field.error(f"differs from {fields[0].path}; give one thinking budget")
    return fields[0] if fields else None


def without_spent_reasoning(chat: Chat, body: Field) -> Chat:
    """A budget of 0 turns reasoning off in the prompt, where the template has a switch for that.

    Templates render empty reasoning with a blank line, which is one token. A reply could not repeat it, because the
    prompt that opens the reasoning ends in half of it.
    """
    budget = read_budget(body)
    return attrs.evolve(chat, thinking=False) if budget and budget.integer() == 0 and not chat.prefill else chat


def _holds(value: object, key: str) -> bool:
    return isinstance(value, dict) and key in value


class ThinkingBudget:
    """`calls` says whether a call in the reasoning can be a real one."""

    def __init__(
        self, budget: int, vocabulary: Vocabulary, syntax: Syntax, written: Written | None, *, calls: bool
    ) -> None:
        self._budget = budget
        self._vocabulary = vocabulary
        self._index = index = vocabulary.index
        self._opener, self._closer = index.tag(syntax.reasoning_open or ""), index.tag(syntax.reasoning_close or "")
        self._call_open = index.tag(syntax.call_open) if calls else None
        self._call_close = index.tag(syntax.call_close)
        self._head, self._start_of_head = (
            (_PYTHON_HEAD, _START_OF_PYTHON_HEAD) if syntax.calls == "python" else (_CALL_HEAD, _START_OF_CALL_HEAD)
        )
        first = _State(_Phase.START)
        if written is not None:
            first = _State(_Phase.REASONING, written.tokens, written.text.encode()[-_TAIL_BYTES:])
        self._states = [first]

    def allowed(self) -> Mask | None:
        state = self._states[-1]
        if state.phase is _Phase.CLOSING:
            return self._vocabulary.only([self._first_token(state.tail, _rest(state.tail, b"\n\n") or b"\n\n")])
        if self._is_spent(state):
            if tokens := self._completing_tokens(state.tail):
                return self._vocabulary.only(tokens)
            if rest := self._rest_of_closing(state):
                return self._vocabulary.only([self._first_token(state.tail, rest)])
        elif state.phase is not _Phase.CLOSED:
            return None
        return self._vocabulary.all_but(self._vocabulary.end_tokens)

    def accept(self, token: int) -> None:
        state = self._states[-1]
        if state.phase is not _Phase.ANSWER:
            phase, tail = self._advance(state, state.tail + self._index.spelling(token))
            used = state.used + (state.phase is not _Phase.START)
            state = _State(phase, used, tail[-_TAIL_BYTES:], state.overrun + self._is_spent(state))
        self._states.append(state)

    def rollback(self, tokens: int) -> None:
        del self._states[len(self._states) - tokens :]

    def _is_spent(self, state: _State) -> bool:
        return state.phase is _Phase.REASONING and state.used >= self._budget

    def _advance(self, state: _State, text: bytes) -> tuple[_Phase, bytes]:
        """The next phase and its text, where `text` is the state's tail with one more token."""
        phase, start = state.phase, text.lstrip()
        if phase is _Phase.START:
            if start.startswith(self._opener):
                return _Phase.REASONING, start[len(self._opener) :]
            return phase if self._opener.startswith(start) else _Phase.ANSWER, start
        if phase is _Phase.CLOSED:
            return _Phase.ANSWER, b""
        if self._closer in text:
            after = text.rpartition(self._closer)[2]
            if not (self._is_spent(state) or phase is _Phase.CLOSING) or not b"\n\n".startswith(after):
                return _Phase.ANSWER, b""
            return _Phase.CLOSED if after == b"\n\n" else _Phase.CLOSING, text
        if phase is _Phase.CALL:
            _, closed, after = text.partition(self._call_close)
            return (_Phase.AFTER_CALL, after) if closed else (phase, text)
        if self._call_open is None:
            return phase, text
        if self._call_open in text:
            return _Phase.CALL_OPENED, text.partition(self._call_open)[2]
        if phase is _Phase.CALL_OPENED and self._head.match(text):
            return _Phase.CALL, text
        may_start_call = (
            self._start_of_head.fullmatch(text) if phase is _Phase.CALL_OPENED else self._call_open.startswith(start)
        )
        return phase if may_start_call and len(text) < _TAIL_BYTES else _Phase.REASONING, text

    def _completing_tokens(self, tail: bytes) -> list[int]:
        """If the text ends inside a character, the tokens that go on with it and start no other."""
        unfinished = tail[codecs.utf_8_decode(tail, "ignore", False)[1] :]
        if not unfinished:
            return []
        return [token for token, text in self._index.continuations.items() if _is_in_character(unfinished + text)]

    def _rest_of_closing(self, state: _State) -> bytes | None:
        """The text that closes the reasoning from here, or None if that should wait for another token."""
        tail, closer = state.tail, self._closer + b"\n\n"
        if self._budget == 0 and tail in (b"", b"\n", b"\n\n"):
            return (b"\n\n" + closer)[len(tail) :]
        if rest := _rest(tail, b"\n" + closer, shortest=2):
            return rest
        rest = closer if tail.endswith(b"\n") else b"\n" + closer
        last = _text(tail.removesuffix(b"\n"))[-1:]
        is_repeated = last.strip() and self._continuation(tail, rest)
        return rest if is_repeated or state.overrun >= _GRACE_TOKENS else None

    def _continuation(self, tail: bytes, rest: bytes) -> list[int]:
        """The tokens that a prompt has for `rest` after `tail`. There are none if a token would span the two."""
        encode = self._index.tokenizer.encode
        before, both = (encode(_text(text), add_special_tokens=False) for text in (tail, tail + rest))
        return both[len(before) :] if both[: len(before)] == before else []

    def _first_token(self, tail: bytes, rest: bytes) -> int:
        for token in [*self._continuation(tail, rest)[:1], *self._continuation(b"", rest)[:1]]:
            if rest.startswith(self._index.spelling(token)):
                return token
        return self._index.byte_tokens[rest[0]]


def _rest(tail: bytes, whole: bytes, shortest: int = 1) -> bytes | None:
    """What is missing of `whole`, if the tail ends with a start of it."""
    starts = (cut for cut in range(len(whole) - 1, shortest - 1, -1) if tail.endswith(whole[:cut]))
    return next((whole[cut:] for cut in starts), None)


def _text(spelling: bytes) -> str:
    return spelling.replace(ADDED_MARK, b"").decode(errors="replace")


def _is_in_character(text: bytes) -> bool:
    """Whether the bytes are one character, or two bytes or more of one."""
    decoded = ((text + b"\x80" * missing).decode(errors="surrogateescape") for missing in range(3))
    return any(len(character) == 1 for character in decoded)
