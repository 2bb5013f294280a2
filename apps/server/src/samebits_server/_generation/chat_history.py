"""Remembers recent chats, to say where and why a later turn does not repeat one's tokens.

The engine sees only tokens, so to it all that follows a changed tool list is new. Here a chat is recognised by its
messages. This feeds only the cache report: rendering never depends on it. Messages are kept as hashes.

All images have the same placeholders, so here the first of each is replaced by a number made from its pixels.
"""

import json
import threading
from array import array
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence

import attrs
import numpy as np

from samebits_chat_templates import Chat, ImagePart, Message, Prompt, Tokenizer
from samebits_engine import Divergence, Image

_MAX_TOKENS = 2**22
_MAX_MESSAGES = 2**17
_MAX_TURNS = 4096
_CANDIDATES = 4
_COMPARED_TOKENS = 16
_IMAGE_BIT = 2**31
"""No token id has it."""


@attrs.frozen(eq=False, kw_only=True)
class Turn:
    """A chat and its tokens. In the history, both include the reply."""

    salt: str
    tools: int
    system_prompt: int
    options: int
    messages: tuple[int, ...]
    """Those after the system prompt."""
    opening: int | None
    """The first of them, whatever its images show. None if it has none."""
    tokens: "array[int]"

    @classmethod
    def of(cls, chat: Chat, prompt: Prompt, salt: str, images: Mapping[int, Image]) -> "Turn":
        head = next((index for index, each in enumerate(chat.messages) if each.role != "system"), len(chat.messages))
        body = chat.messages[head : len(chat.messages) - chat.prefill]
        digests = {prompt.images[position]: image.digest for position, image in images.items()}
        tokens = array("I", prompt.token_ids)
        for position, image in images.items():
            tokens[position] = _IMAGE_BIT | int.from_bytes(image.digest[:4])
        return cls(
            salt=salt,
            tools=hash(str([tool.definition for tool in chat.tools])),
            system_prompt=hash(tuple(_hash(message, salt) for message in chat.messages[:head])),
            options=hash((chat.thinking, chat.effort, str(chat.template_kwargs))),
            messages=tuple(_hash(message, salt, digests) for message in body),
            opening=_hash(body[0], salt) if body and body[0].images else None,
            tokens=tokens,
        )

    @property
    def keys(self) -> tuple[int, ...]:
        """The hashes by which it is found."""
        return self.messages if self.opening is None else (self.opening, *self.messages)

    def starts_like(self, other: "Turn") -> bool:
        return self.keys[0] == other.keys[0]

    def with_reply(self, reply: Message, output: Iterable[int]) -> "Turn":
        messages = (*self.messages, _hash(reply, self.salt))
        return attrs.evolve(self, messages=messages, tokens=self.tokens + array("I", output))


class ChatHistory:
    """Thread-safe."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer
        self._lock = threading.Lock()
        self._turns: dict[Turn, None] = {}
        """Oldest first."""
        self._by_message: dict[int, Turn] = {}
        """The latest turn that has each message."""
        self._tokens = self._messages = 0

    def record(self, turn: Turn) -> None:
        with self._lock:
            previous = set(filter(None, map(self._by_message.get, turn.messages)))
            self._turns[turn] = None
            self._by_message.update(dict.fromkeys(turn.keys, turn))
            self._tokens, self._messages = self._tokens + len(turn.tokens), self._messages + len(turn.messages)
            for earlier in previous:  # One that is continued can no longer be found.
                if earlier not in map(self._by_message.get, reversed(earlier.messages)):
                    self._forget(earlier)
            while self._tokens > _MAX_TOKENS or self._messages > _MAX_MESSAGES or len(self._turns) > _MAX_TURNS:
                self._forget(next(iter(self._turns)))

    def clear(self) -> None:
        with self._lock:
            for turn in list(self._turns):
                self._forget(turn)

    def divergence(self, turn: Turn, chat: Chat, prompt: Prompt) -> Divergence | None:
        """None if the chat is new, or has all the tokens of its last turn that it should have."""
        if not prompt.message_ends or (earlier := self._last_turn_of(turn)) is None:
            return None
        position = _common_prefix(turn.tokens, earlier.tokens)
        if position == min(len(earlier.tokens), len(turn.tokens)) or position > max(prompt.message_ends):
            return None
        head = len(chat.messages) - chat.prefill - len(turn.messages)
        messages, ends = chat.messages[head:], prompt.message_ends[head:]
        known = set(earlier.messages)
        shared = [index for index, message in enumerate(turn.messages) if message in known]
        pairs = enumerate(zip(turn.messages, earlier.messages, strict=False))
        changed = next((index for index, (new, old) in pairs if new != old), len(ends))
        at = min((index for index, end in enumerate(ends) if end >= position), key=ends.__getitem__, default=0)
        at = min(at, len(earlier.messages) - 1)
        if changed < len(ends) and messages[changed].role == "assistant":
            shared.append(changed)  # Most of an edited reply is as the model wrote it.

        field: str | None = messages[min(at, changed)].source
        if at == 0 and turn.tools != earlier.tools:
            cause, field = "tools", "tools"
        elif at == 0 and turn.system_prompt != earlier.system_prompt:
            cause, field = "system_prompt", chat.messages[0].source if head else None
        elif position in prompt.images and earlier.tokens[position] & _IMAGE_BIT:
            cause, field = "image", prompt.images[position].source
        elif self._same_text(turn.tokens, earlier.tokens, position):
            cause = "tokenization"
        elif changed <= at or at == len(turn.messages):  # The latter is a reply that is continued.
            cause = "message"
        elif turn.tools != earlier.tools:  # Some templates print the tools near the end.
            cause, field = "tools", "tools"
        elif turn.options != earlier.options:
            cause, field = "template_options", None
        else:
            cause = "rendering"
        end = max([position, *(ends[index] for index in shared)])
        return Divergence(position=position, end=end, cause=cause, field=field or None)

    def _last_turn_of(self, turn: Turn) -> Turn | None:
        """The turn with the most messages in common, if it starts alike or has at least half of its own here."""
        with self._lock:
            holders = [self._by_message[message] for message in turn.keys if message in self._by_message]
        most_voted = [earlier for earlier, _ in Counter(holders).most_common(_CANDIDATES)]
        latest = list(dict.fromkeys(reversed(holders)))[:_CANDIDATES]
        own, scores = set(turn.messages), {}
        for earlier in [*latest, *most_voted]:
            shared = sum(message in own for message in earlier.messages)
            if earlier.starts_like(turn) or 2 * shared >= len(earlier.messages):
                scores[earlier] = shared, _common_prefix(turn.tokens, earlier.tokens)
        return max(scores, key=scores.__getitem__, default=None)

    def _same_text(self, first: Sequence[int], second: Sequence[int], position: int) -> bool:
        spellings = (map(self._tokenizer.token_bytes, each[position:][:_COMPARED_TOKENS]) for each in (first, second))
        shorter, longer = sorted(map(b"".join, spellings), key=len)
        return longer.startswith(shorter)

    def _forget(self, turn: Turn) -> None:
        del self._turns[turn]
        self._tokens, self._messages = self._tokens - len(turn.tokens), self._messages - len(turn.messages)
        for message in turn.keys:
            if self._by_message.get(message) is turn:
                del self._by_message[message]


def _common_prefix(first: "array[int]", second: "array[int]") -> int:
    length = min(len(first), len(second))
    differences = np.flatnonzero(np.asarray(first)[:length] != np.asarray(second)[:length])
    return int(differences[0]) if len(differences) else length


def _hash(message: Message, salt: str, digests: Mapping[ImagePart, bytes] | None = None) -> int:
    """Leaves out what clients change in passing: white space at the ends, the order of keys, and ids."""
    calls = json.dumps([(call.name, call.arguments) for call in message.calls], sort_keys=True) if message.calls else ""
    tools = str([tool.definition for tool in message.added_tools]), message.removed_tools
    images = tuple((digests or {}).get(image) for image in message.images)
    return hash((salt, message.role, message.content.strip(), (message.reasoning or "").strip(), calls, tools, images))
