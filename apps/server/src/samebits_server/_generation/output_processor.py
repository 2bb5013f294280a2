"""Turns the tokens of one choice into blocks of reasoning, text and tool calls. There is no I/O here.

Tokens are processed one at a time, so the result depends only on the tokens and never on how they were batched.
A finished choice takes no more: tokens that the engine generated after a stop string are dropped.
"""

import enum
import functools
import hashlib
import json
from array import array
from collections.abc import Iterable
from typing import Any

import attrs

from samebits_chat_templates import (
    CallArguments,
    CallStart,
    ChatTemplate,
    Delta,
    Detokenizer,
    Message,
    ReasoningDelta,
    TextDelta,
    TokenParser,
    ToolCall,
)
from samebits_engine import Started, Token

from .request import GenerationRequest


class BlockKind(enum.Enum):
    REASONING = enum.auto()
    TEXT = enum.auto()
    TOOL_CALL = enum.auto()


class StopReason(enum.StrEnum):
    END_TURN = "end of turn"
    TOOL_CALLS = "tool calls"
    STOP_STRING = "stop string"
    LENGTH = "length"
    ABORTED = "aborted"
    WEIGHTS_UPDATED = "weights updated"


_CUT_SHORT = (StopReason.LENGTH, StopReason.ABORTED, StopReason.WEIGHTS_UPDATED)


@attrs.define
class Block:
    """Consecutive output of one kind. The text of a tool call is its arguments, as JSON."""

    index: int
    kind: BlockKind
    start: int
    end: int
    """`tokens[start:end]` of the choice produced the block."""
    name: str = ""
    call_id: str = ""
    parts: list[str] = attrs.field(factory=list)
    truncated: bool = False
    """It is unfinished: the output was cut short in it, or it is a call that turned out malformed."""

    @property
    def text(self) -> str:
        return "".join(self.parts)


@attrs.frozen
class BlockStart:
    block: Block


@attrs.frozen
class BlockDelta:
    block: Block
    text: str


@attrs.frozen
class BlockStop:
    block: Block


BlockEvent = BlockStart | BlockDelta | BlockStop


class _RawParser:
    """For a raw prompt, whose output is all text."""

    def __init__(self, detokenizer: Detokenizer) -> None:
        self._detokenizer = detokenizer

    @property
    def stopped(self) -> str | None:
        return self._detokenizer.stopped

    def push(self, token_id: int) -> list[Delta]:
        return [TextDelta(text)] if (text := self._detokenizer.push(token_id)) else []

    def finish(self, *, cut_short: bool) -> list[Delta]:
        return [TextDelta(text)] if (text := self._detokenizer.finish()) else []


def _parser(request: GenerationRequest, template: ChatTemplate) -> TokenParser | _RawParser:
    options: dict[str, Any] = {
        "skip_special": request.skip_special,
        "include_stop": request.include_stop,
        "min_tokens": request.sampling.min_tokens,
    }
    if request.conversation is None:
        return _RawParser(Detokenizer(template.tokenizer, request.stop, **options))
    return template.token_parser(*request.conversation, request.stop, structured=request.structured, **options)


class Choice:
    def __init__(self, index: int, request: GenerationRequest, template: ChatTemplate) -> None:
        self.index = index
        self.engine_request = request.engine_requests[index // request.sampling.n]
        self.started: Started | None = None
        self.tokens: list[Token] = []
        self.blocks: list[Block] = []
        self.calls: list[Block] = []
        self.stop_reason: StopReason | None = None
        self.streamed = False
        """Blocks are sent as they grow, so none can be taken back."""
        self._parser = _parser(request, template)
        self._hashed = 0
        self._one_call = request.conversation is not None and not request.conversation[0].parallel_calls

    @property
    def stop_string(self) -> str | None:
        return self._parser.stopped

    @property
    def reasoning_tokens(self) -> int:
        return sum(block.end - block.start for block in self.blocks if block.kind is BlockKind.REASONING)

    def text(self, kind: BlockKind) -> str:
        return "".join(block.text for block in self.blocks if block.kind is kind)

    def message(self) -> Message:
        """The reply as a client would send it back."""
        calls = (ToolCall("", call.name, json.loads(call.text)) for call in self._whole_calls())
        return Message("assistant", self.text(BlockKind.TEXT), self.text(BlockKind.REASONING), tuple(calls))

    def add_token(self, token: Token) -> list[BlockEvent]:
        self.tokens.append(token)
        if token.id in self.engine_request.sampling.stop_token_ids:
            return self.finish(StopReason.END_TURN)
        events = self._apply(self._parser.push(token.id))
        if self.stop_reason is None and self.stop_string is not None:
            events += self.finish(StopReason.STOP_STRING)
        return events

    def finish(self, reason: StopReason) -> list[BlockEvent]:
        events = self._apply(self._parser.finish(cut_short=reason is not StopReason.END_TURN))
        if self.stop_reason is not None:
            return events
        return events + self._set_stop_reason(reason if self.stop_string is None else StopReason.STOP_STRING)

    def _apply(self, deltas: Iterable[Delta]) -> list[BlockEvent]:
        events: list[BlockEvent] = []
        for delta in deltas:
            match delta:
                case TextDelta():
                    events += self._extend(BlockKind.TEXT, delta.text)
                case ReasoningDelta():
                    events += self._extend(BlockKind.REASONING, delta.text)
                case CallArguments(cut_short=True):
                    events += self._abandon_call(delta)
                case CallArguments():
                    events += self._extend(BlockKind.TOOL_CALL, delta.text)
                case CallStart() if self._one_call and self._has_whole_call():
                    return events + self._set_stop_reason(StopReason.END_TURN)
                case CallStart():
                    events += self._open(BlockKind.TOOL_CALL, name=delta.name, call_id=self._call_id(delta))
                    self.calls.append(self.blocks[-1])
        return events

    def _abandon_call(self, closing: CallArguments) -> list[BlockEvent]:
        """The call's JSON stays unfinished, so that no client runs half a command. A malformed call becomes text."""
        call, events = self.blocks[-1], []
        call.truncated = True
        if closing.malformed is None:
            return []
        if self.streamed:
            # Some clients read unfinished JSON as far as it goes. For them, each argument is overwritten with null.
            nulls = "".join(f", {json.dumps(key)}: null" for key in json.loads(call.text + closing.text))
            events = self._extend(BlockKind.TOOL_CALL, f"{closing.text[:-1]}{nulls},")
        else:
            del self.blocks[-1], self.calls[-1]
        return events + self._extend(BlockKind.TEXT, closing.malformed)

    def _whole_calls(self) -> list[Block]:
        """Not a call that is still being written, as when the client has left."""
        unfinished = self.blocks[-1] if self.blocks and self.stop_reason is None else None
        return [call for call in self.calls if not call.truncated and call is not unfinished]

    def _has_whole_call(self) -> bool:
        return not all(call.truncated for call in self.calls)

    def _extend(self, kind: BlockKind, text: str) -> list[BlockEvent]:
        events = [] if self.blocks and self.blocks[-1].kind is kind else self._open(kind)
        block = self.blocks[-1]
        block.parts.append(text)
        block.end = len(self.tokens)
        return [*events, BlockDelta(block, text)]

    def _open(self, kind: BlockKind, *, name: str = "", call_id: str = "") -> list[BlockEvent]:
        events = self._close()
        start = self.blocks[-1].end if self.blocks else 0
        self.blocks.append(Block(len(self.blocks), kind, start, len(self.tokens), name, call_id))
        return [*events, BlockStart(self.blocks[-1])]

    def _close(self) -> list[BlockEvent]:
        return [BlockStop(self.blocks[-1])] if self.blocks else []

    def _set_stop_reason(self, reason: StopReason) -> list[BlockEvent]:
        called = reason is StopReason.END_TURN and self._has_whole_call()
        self.stop_reason = StopReason.TOOL_CALLS if called else reason
        if reason in _CUT_SHORT and self.blocks and self.blocks[-1].kind is not BlockKind.TOOL_CALL:
            self.blocks[-1].truncated = True
        return self._close()

    def _call_id(self, call: CallStart) -> str:
        """Deterministic, because some templates print the id: a random one would change the next turn's prompt."""
        self._history.update(array("q", [call.index, *(token.id for token in self.tokens[self._hashed :])]))
        self._hashed = len(self.tokens)
        return self._history.hexdigest()[:12] + call.id_suffix

    @functools.cached_property
    def _history(self) -> "hashlib._Hash":
        return hashlib.sha256(array("q", self.engine_request.prompt))
