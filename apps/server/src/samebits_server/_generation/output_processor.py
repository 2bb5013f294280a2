"""One choice of a reply: token events in, blocks of reasoning, text and calls out. There is no I/O here.

Tokens are taken one at a time, so a choice depends on its tokens alone and never on how they were batched.
Once it has ended, it takes nothing more: what the engine made before it heard of a stop string is dropped.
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

from .request import Order


class Kind(enum.Enum):
    REASONING = enum.auto()
    TEXT = enum.auto()
    CALL = enum.auto()


class Ending(enum.StrEnum):
    TURN = "end of turn"
    CALLS = "tool calls"
    STOP_STRING = "stop string"
    LENGTH = "length"


@attrs.define
class Block:
    """A run of output of one kind. The text of a call is its arguments, as JSON."""

    index: int
    kind: Kind
    start: int
    end: int
    """With `start`, the slice of the choice's tokens that brought the block."""
    name: str = ""
    call_id: str = ""
    parts: list[str] = attrs.field(factory=list)

    @property
    def text(self) -> str:
        return "".join(self.parts)


@attrs.frozen
class Opened:
    block: Block


@attrs.frozen
class Grew:
    block: Block
    text: str


@attrs.frozen
class Closed:
    block: Block


Change = Opened | Grew | Closed


class Choice:
    def __init__(self, index: int, order: Order, template: ChatTemplate) -> None:
        self.index = index
        self.request = order.requests[index // order.sampling.n]
        self.started: Started | None = None
        self.tokens: list[Token] = []
        self.blocks: list[Block] = []
        self.calls: list[Block] = []
        self.ending: Ending | None = None
        self._detokenizer = Detokenizer(
            template.tokenizer, order.stop, skip_special=order.skip_special, include_stop=order.include_stop
        )
        self._parser = template.parser(*order.conversation) if order.conversation else None
        self._one_call = order.conversation is not None and not order.conversation[0].parallel_calls

    @property
    def stop_string(self) -> str | None:
        return self._detokenizer.stopped

    @property
    def reasoning_tokens(self) -> int:
        return sum(block.end - block.start for block in self.blocks if block.kind is Kind.REASONING)

    def text(self, kind: Kind) -> str:
        return "".join(block.text for block in self.blocks if block.kind is kind)

    def take(self, token: Token) -> list[Change]:
        self.tokens.append(token)
        if token.id in self.request.sampling.stop_token_ids:
            return self.end(Ending.TURN)
        changes = self._apply(self._parse(self._detokenizer.push(token.id)))
        if self.ending is None and self.stop_string is not None:
            changes += self.end(Ending.STOP_STRING)
        return changes

    def end(self, ending: Ending) -> list[Change]:
        deltas = self._parse(self._detokenizer.finish())
        if self.stop_string is not None:
            ending = Ending.STOP_STRING
        if self._parser is not None:
            # The parser would close a call that was cut short, and a client would then run half a command.
            deltas += [d for d in self._parser.finish() if ending is Ending.TURN or not isinstance(d, CallArguments)]
        changes = self._apply(deltas)
        return changes if self.ending else changes + self._conclude(ending)

    def _parse(self, text: str) -> list[Delta]:
        if not text:
            return []
        return self._parser.push(text) if self._parser else [TextDelta(text)]

    def _apply(self, deltas: Iterable[Delta]) -> list[Change]:
        changes: list[Change] = []
        for delta in deltas:
            match delta:
                case TextDelta():
                    changes += self._extend(Kind.TEXT, delta.text)
                case ReasoningDelta():
                    changes += self._extend(Kind.REASONING, delta.text)
                case CallArguments():
                    changes += self._extend(Kind.CALL, delta.text)
                case CallStart() if self.calls and self._one_call:
                    return changes + self._conclude(Ending.TURN)
                case CallStart():
                    changes += self._open(Kind.CALL, name=delta.name, call_id=self._call_id())
                    self.calls.append(self.blocks[-1])
        return changes

    def _extend(self, kind: Kind, text: str) -> list[Change]:
        changes = [] if self.blocks and self.blocks[-1].kind is kind else self._open(kind)
        block = self.blocks[-1]
        block.parts.append(text)
        block.end = len(self.tokens)
        return [*changes, Grew(block, text)]

    def _open(self, kind: Kind, *, name: str = "", call_id: str = "") -> list[Change]:
        changes = self._close()
        start = self.blocks[-1].end if self.blocks else 0
        self.blocks.append(Block(len(self.blocks), kind, start, len(self.tokens), name, call_id))
        return [*changes, Opened(self.blocks[-1])]

    def _close(self) -> list[Change]:
        return [Closed(self.blocks[-1])] if self.blocks else []

    def _conclude(self, ending: Ending) -> list[Change]:
        self.ending = Ending.CALLS if ending is Ending.TURN and self.calls else ending
        return self._close()

    def _call_id(self) -> str:
        """Some templates print the id, so a random one would change the next turn's tokens, and so its answer."""
        history = array("q", [len(self.calls), *self.request.prompt, *(token.id for token in self.tokens)])
        return hashlib.sha256(history).hexdigest()[:24]
