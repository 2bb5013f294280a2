"""The streaming parsers for a reply: one for text, and one for token ids.

However the output is chunked, the deltas join to the same result.
"""

import functools
from collections.abc import Sequence
from typing import Any

import attrs

from .._chat import Tool
from .._stop_strings import StopStrings
from .._surrogates import replace_surrogates
from .._syntax import Syntax
from .._tokenizer.detokenizer import Detokenizer
from .._tokenizer.tokenizer import Tokenizer
from .deltas import Delta, ReasoningDelta, TextDelta
from .reply_parser import ReplyParser
from .stream import as_token

_MARKER_FIELDS = ("reasoning_open", "reasoning_close", "call_open", "call_close")


class OutputParser:
    """Parses the text of one reply.

    `in_reasoning`: the prompt has opened a reasoning block. `continues`: the reply continues a prefill, so leading
    white space is kept. `structured`: the answer is either tool calls or structured output, in which tags are text.
    """

    def __init__(
        self,
        syntax: Syntax,
        tools: Sequence[Tool] = (),
        *,
        in_reasoning: bool = False,
        continues: bool = False,
        structured: bool = False,
    ) -> None:
        self._parser = ReplyParser(
            syntax, tools, StopStrings(), in_reasoning=in_reasoning, continues=continues, structured=structured
        )

    def push(self, text: str) -> list[Delta]:
        self._parser.stream.append(replace_surrogates(text))
        return self._parser.take_deltas()

    def finish(self, *, cut_short: bool = False) -> list[Delta]:
        """End the reply. `cut_short`: the model did not end it, so a call that is still open is unfinished."""
        self._parser.stream.end(cut_short=cut_short)
        return self._parser.take_deltas()


class TokenParser:
    """Detokenizes and parses one reply. Make one with `ChatTemplate.token_parser`.

    Where the vocabulary has a token for a marker such as `</think>`, the same text in other tokens is plain text.
    """

    def __init__(
        self,
        tokenizer: Tokenizer,
        syntax: Syntax,
        tools: Sequence[Tool],
        stops: StopStrings,
        *,
        skip_special: bool,
        min_tokens: int,
        **reply: bool,
    ) -> None:
        markers = {name: text for name in _MARKER_FIELDS if (text := getattr(syntax, name)) in tokenizer.added_tokens}
        stored: dict[str, Any] = {name: as_token(text) for name, text in markers.items()}
        self._markers = {tokenizer.added_tokens[text]: text for text in markers.values()}
        self._skipped = tokenizer.special_ids - self._markers.keys() if skip_special else frozenset()
        self._detokenizer = Detokenizer(tokenizer, skip_special=False)
        self._parser = ReplyParser(attrs.evolve(syntax, **stored), tools, stops, **reply)
        self._tokenizer = tokenizer
        self._kept_special: set[str] = set()
        """Special tokens that came while a call was being read. Dropping them might have changed an argument."""
        self._stops = stops
        self._tokens_until_stops = min_tokens

    @property
    def stopped(self) -> str | None:
        """The stop string that ended the reply."""
        return self._stops.found

    def push(self, token_id: int) -> list[Delta]:
        self._tokens_until_stops -= 1
        self._stops.enabled = self._tokens_until_stops < 0
        if token_id in self._skipped:
            if not self._parser.may_be_in_call:
                return []
            self._kept_special.add(self._tokenizer.decode([token_id]))
        text = self._detokenizer.push(token_id)
        if marker := self._markers.get(token_id):
            text = text.removesuffix(marker) + as_token(marker)
        self._parser.stream.append(text)
        return self._take_deltas()

    def finish(self, *, cut_short: bool = False) -> list[Delta]:
        """As `OutputParser.finish`."""
        self._parser.stream.append(self._detokenizer.finish())
        self._parser.stream.end(cut_short=cut_short)
        return self._take_deltas()

    def _take_deltas(self) -> list[Delta]:
        deltas = self._parser.take_deltas()
        if self._kept_special:
            deltas = [kept for delta in deltas if (kept := self._without_special(delta))]
            if not self._parser.may_be_in_call:
                self._kept_special.clear()
        return deltas

    def _without_special(self, delta: Delta) -> Delta | None:
        if not isinstance(delta, TextDelta | ReasoningDelta):
            return delta
        text = functools.reduce(lambda text, special: text.replace(special, ""), self._kept_special, delta.text)
        return type(delta)(text) if text else None
