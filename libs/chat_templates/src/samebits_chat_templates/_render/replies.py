"""Prepares the assistant's messages, so that a reply that comes back is rendered as it was written and stays text.

A reply's text may hold the markup that a model writes inside a reply, such as `<think>` and `<tool_call>`, since some
clients keep it there. It may not start or end a turn. The names and arguments of its calls hold no markup at all,
unless a call's id says that the model used such tokens.
"""

import copy
import re

import attrs

from .._chat import Message, ToolCall
from .._spelling import Spelling
from .._syntax import MARKERS, REASONING_CLOSE, REASONING_OPEN, RESULT_CLOSE, RESULT_OPEN
from .._tokenizer.prompt_encoder import PromptEncoder, any_of
from .._tokenizer.tokenizer import Tokenizer
from .capabilities import Capabilities

_CLOSER = any_of([REASONING_CLOSE])
_MENTIONS_CLOSER = re.compile(rf"""\w {REASONING_CLOSE}[ .,:;]|[`'"(]{REASONING_CLOSE}[`'")]""")


class ReplyEscaper:
    def __init__(self, tokenizer: Tokenizer, encoder: PromptEncoder, capabilities: Capabilities) -> None:
        def tokens_in(text: str) -> set[str]:
            ids = set(encoder.encode(text).token_ids)
            return {token for token, token_id in added.items() if token_id in ids}

        added = {token: token_id for token, token_id in tokenizer.added_tokens.items() if not token.isspace()}
        special = {token for token, token_id in added.items() if token_id in tokenizer.special_ids}
        markup = special | tokens_in(capabilities.sample_chat) | (added.keys() & {*MARKERS, RESULT_OPEN, RESULT_CLOSE})
        markup |= tokens_in(capabilities.sample_image)
        inside_reply = tokens_in(capabilities.sample_replies) - tokens_in(capabilities.after_reply) | set(MARKERS)
        # Some templates, such as Olmo's, end the last reply with the EOS token, and earlier ones with another.
        inside_reply -= {token for token, token_id in added.items() if token_id == tokenizer.eos_id}
        self._encoder = encoder
        self._syntax = capabilities.syntax
        self._markup = any_of(markup)
        self._turn_markup = any_of(markup - inside_reply)

    def using(self, encoder: PromptEncoder) -> "ReplyEscaper":
        escaper = copy.copy(self)
        escaper._encoder = encoder
        return escaper

    def escaped(self, message: Message, *, thinking: bool) -> Message:
        """`thinking` is false if the request turns reasoning off."""
        content, reasoning = self._escape(message.content), message.reasoning and self._escape(message.reasoning)
        if self._syntax.reasoning_close:
            kept = _end_of_inline_reasoning(content, needs_opener=bool(reasoning) or not thinking)
            content = content[:kept] + self._encoder.escape(content[kept:], _CLOSER)
            is_closed_by_client = not content and (reasoning or "").rstrip().endswith(f"\n{REASONING_CLOSE}")
            reasoning = reasoning and (reasoning if is_closed_by_client else self._encoder.escape(reasoning, _CLOSER))
        name = message.name and self._encoder.escape(message.name)
        return Message("assistant", content, reasoning, tuple(map(self._call, message.calls)), name=name)

    def _escape(self, text: str) -> str:
        return self._encoder.escape(text, self._turn_markup)

    def _call(self, call: ToolCall) -> ToolCall:
        spelling, escape = Spelling.of(call.id), self._encoder.escape
        arguments = spelling.apply(call.arguments, xml=self._syntax.calls == "xml")
        markup = self._turn_markup if spelling.marker_tokens else self._markup
        return attrs.evolve(
            call,
            id=escape(call.id),
            name=escape(call.name, self._markup),
            arguments=self._encoder.escape_json(arguments, markup),
        )


def _end_of_inline_reasoning(content: str, *, needs_opener: bool) -> int:
    """Templates take all that is before a `</think>` for reasoning. That is wrong if the answer only mentions it."""
    if (start := content.find(REASONING_CLOSE)) < 0:
        return 0
    end = start + len(REASONING_CLOSE)
    is_mention = needs_opener or _MENTIONS_CLOSER.search(content, max(start - 2, 0), end + 1)
    return 0 if is_mention and not content.lstrip().startswith(REASONING_OPEN) else end
