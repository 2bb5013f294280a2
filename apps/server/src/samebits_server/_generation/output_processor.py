"""Turns the tokens of one choice into blocks of reasoning, text and tool calls. There is no I/O here.

Tokens are processed one at a time, so the result depends only on the tokens and never on how they were batched.
A finished choice takes no more: tokens that the engine generated after a stop string are dropped.
"""

import enum
import hashlib
from array import array
from collections.abc import Iterable

import attrs

from samebits_chat_templates import (
    CallArguments,
    CallStart,
    ChatTemplate,
    Delta,
    Detokenizer,
    ReasoningDelta,
    TextDelta,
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
    """The output limit or a stop string has left it unfinished."""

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


class Choice:
    def __init__(self, index: int, request: GenerationRequest, template: ChatTemplate) -> None:
        self.index = index
        self.engine_request = request.engine_requests[index // request.sampling.n]
        self.started: Started | None = None
        self.tokens: list[Token] = []
        self.blocks: list[Block] = []
        self.calls: list[Block] = []
        self.stop_reason: StopReason | None = None
        self._detokenizer = Detokenizer(
            template.tokenizer, request.stop, skip_special=request.skip_special, include_stop=request.include_stop
        )
        self._parser = template.parser(*request.conversation) if request.conversation else None
        self._one_call = request.conversation is not None and not request.conversation[0].parallel_calls

    @property
    def stop_string(self) -> str | None:
        return self._detokenizer.stopped

    @property
    def reasoning_tokens(self) -> int:
        return sum(block.end - block.start for block in self.blocks if block.kind is BlockKind.REASONING)

    def text(self, kind: BlockKind) -> str:
        return "".join(block.text for block in self.blocks if block.kind is kind)

    def add_token(self, token: Token) -> list[BlockEvent]:
        self.tokens.append(token)
        if token.id in self.engine_request.sampling.stop_token_ids:
            return self.finish(StopReason.END_TURN)
        events = self._apply(self._parse(self._detokenizer.push(token.id)))
        if self.stop_reason is None and self.stop_string is not None:
            events += self.finish(StopReason.STOP_STRING)
        return events

    def finish(self, reason: StopReason) -> list[BlockEvent]:
        deltas = self._parse(self._detokenizer.finish())
        if self.stop_string is not None:
            reason = StopReason.STOP_STRING
        if self._parser is not None:
            # The parser would complete the JSON of a truncated call, and a client would run half a command.
            deltas += [
                d for d in self._parser.finish() if reason is StopReason.END_TURN or not isinstance(d, CallArguments)
            ]
        events = self._apply(deltas)
        return events if self.stop_reason else events + self._set_stop_reason(reason)

    def _parse(self, text: str) -> list[Delta]:
        if not text:
            return []
        return self._parser.push(text) if self._parser else [TextDelta(text)]

    def _apply(self, deltas: Iterable[Delta]) -> list[BlockEvent]:
        events: list[BlockEvent] = []
        for delta in deltas:
            match delta:
                case TextDelta():
                    events += self._extend(BlockKind.TEXT, delta.text)
                case ReasoningDelta():
                    events += self._extend(BlockKind.REASONING, delta.text)
                case CallArguments():
                    events += self._extend(BlockKind.TOOL_CALL, delta.text)
                case CallStart() if self.calls and self._one_call:
                    return events + self._set_stop_reason(StopReason.END_TURN)
                case CallStart():
                    events += self._open(BlockKind.TOOL_CALL, name=delta.name, call_id=self._call_id())
                    self.calls.append(self.blocks[-1])
        return events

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
        self.stop_reason = StopReason.TOOL_CALLS if reason is StopReason.END_TURN and self.calls else reason
        if self.blocks and reason is not StopReason.END_TURN:
            self.blocks[-1].truncated = reason is StopReason.LENGTH or self.blocks[-1].kind is BlockKind.TOOL_CALL
        return self._close()

    def _call_id(self) -> str:
        """Deterministic, because some templates print the id: a random one would change the next turn's prompt."""
        history = array("q", [len(self.calls), *self.engine_request.prompt, *(token.id for token in self.tokens)])
        return hashlib.sha256(history).hexdigest()[:24]
