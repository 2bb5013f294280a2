"""Sends the audit's requests, and reads the reply formats of different servers.

There is no standard way to bypass a prefix cache, so a cold request uses two: a new `cache_salt`, and llama.cpp's
`cache_prompt`. Whether it really was cold is read from the reply, never assumed.
"""

import base64
import io
import random
import uuid
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import attrs

from ..api_client import ApiClient
from .findings import NotObservedError, Token

Json = dict[str, Any]

OUTPUT_TOKENS = 32
_IMAGE_SIDE = 256
_IDS = range(40, 90)  # Printable characters in most vocabularies, and never a control token.
_WORDS = "the a river stone light house went found over under small old and then where every morning road hill green"


@attrs.define
class CacheScope:
    """A group of requests that may hit each other's cache entries. The first of them runs cold."""

    _salt: str = attrs.field(factory=lambda: uuid.uuid4().hex)
    _used: bool = False

    def next_fields(self) -> Json:
        fields = {"cache_salt": self._salt, "cache_prompt": self._used}
        self._used = True
        return fields


@attrs.frozen
class Run:
    tokens: Sequence[Token]
    arrivals: Sequence[float]
    """When each token reached the client."""
    ids: Sequence[int] | None
    cached: int | None
    """`ids` and `cached` are None unless the server reports them."""

    @property
    def halfway(self) -> float:
        return self.arrivals[len(self.arrivals) // 2]


@attrs.frozen
class Usage:
    prompt_tokens: int
    cached: int


@attrs.frozen
class Probe:
    server: ApiClient
    rng: random.Random
    fingerprints: set[str] = attrs.field(factory=set)
    """Those that the replies have named."""
    interruptions: list[str] = attrs.field(factory=list)

    @property
    def disturbance(self) -> str | None:
        """Why its replies cannot be compared, as when a trainer uses the server too."""
        if len(self.fingerprints) > 1:
            return "the server's fingerprint changed during the check"
        return f"the server interrupted a reply: {self.interruptions[0]}" if self.interruptions else None

    def prompt(self, tokens: int) -> list[int]:
        return self.rng.choices(_IDS, k=tokens)

    def message(self, role: str, words: int) -> Json:
        return {"role": role, "content": " ".join(self.rng.choices(_WORDS.split(), k=words))}

    def image(self) -> Json:
        """A part of a message. All have one size, so only their pixels tell them apart."""
        from PIL import Image  # No other check needs it.

        file, size = io.BytesIO(), (_IMAGE_SIDE, _IMAGE_SIDE)
        Image.frombytes("RGB", (8, 8), self.rng.randbytes(3 * 8 * 8)).resize(size).save(file, "PNG")
        url = f"data:image/png;base64,{base64.b64encode(file.getvalue()).decode()}"
        return {"type": "image_url", "image_url": {"url": url}}

    def answer(self, content: Sequence[Json], cache: CacheScope | None = None) -> Run:
        """Like `complete`, for the parts of one user message."""
        messages = [{"role": "user", "content": content}]
        return self._run("/v1/chat/completions", cache, lambda: True, {"messages": messages, "logprobs": True})

    def complete(
        self,
        prompt: Sequence[int],
        cache: CacheScope | None = None,
        keep_reading: Callable[[], bool] = lambda: True,
        **settings: object,
    ) -> Run:
        """Greedy and uncached by default. It disconnects once `keep_reading`, called after each token, is false."""
        return self._run("/v1/completions", cache, keep_reading, {"prompt": prompt, **settings})

    def _run(self, route: str, cache: CacheScope | None, keep_reading: Callable[[], bool], settings: Json) -> Run:
        body: Json = {"max_tokens": OUTPUT_TOKENS, "temperature": 0, "logprobs": 1, "ignore_eos": True}
        body |= {"return_token_ids": True} | (cache or CacheScope()).next_fields() | settings
        tokens: list[Token] = []
        arrivals: list[float] = []
        ids: list[int] = []
        cached, generated = None, None
        for arrival, event in self.server.stream(route, **body):
            self._note(event)
            if usage := event.get("usage"):
                cached, generated = _cached(event), usage.get("completion_tokens")
            for choice in event.get("choices") or ():
                tokens += _tokens(choice)
                ids += _ids(choice)
            arrivals += [arrival] * (len(tokens) - len(arrivals))
            if tokens and not keep_reading():
                break
        if not tokens:
            raise NotObservedError("the server streams no log-probabilities")
        return Run(tokens, arrivals, ids if len(ids) == (generated or len(tokens)) else None, cached)

    def chat(self, messages: Sequence[Json], cache: CacheScope) -> Usage:
        settings = {"max_tokens": 8, "temperature": 0} | cache.next_fields()
        reply = self.server.post("/v1/chat/completions", messages=messages, **settings)
        self._note(reply)
        match reply, _cached(reply):
            case {"usage": {"prompt_tokens": int(prompt_tokens)}}, int(cached):
                return Usage(prompt_tokens, cached)
        raise NotObservedError("the server does not report cached tokens")

    def _note(self, reply: Json) -> None:
        if isinstance(fingerprint := reply.get("system_fingerprint"), str):
            self.fingerprints.add(fingerprint)
        if reason := reply.get("interrupted"):
            self.interruptions.append(ascii(reason)[:40])


def _cached(reply: Json) -> int | None:
    match reply:
        case {"usage": {"prompt_tokens_details": {"cached_tokens": int(cached)}}}:
            return cached
    return None


def _tokens(choice: Json) -> Iterator[Token]:
    match choice.get("logprobs"):
        case {"tokens": list(texts), "token_logprobs": list(logprobs)}:
            yield from map(Token, texts, logprobs)
        case {"content": list(entries)}:  # llama.cpp gives completions the shape of chat completions.
            yield from (Token(entry.get("token"), entry.get("logprob")) for entry in entries)


def _ids(choice: Json) -> list[int]:
    match choice:
        case {"token_ids": list(ids)}:
            return ids
        case {"logprobs": {"content": list(entries)}}:
            return [entry["id"] for entry in entries if "id" in entry]
    return []
