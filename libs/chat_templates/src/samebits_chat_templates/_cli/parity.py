"""`samebits-template parity`: tests whether two models or servers give the same tokens.

First the fingerprints are compared, part by part, and then the tokens of each request. A request that only one side
refuses is a difference. One that both refuse shows nothing, and is not counted as agreement.
"""

import json
import os
from collections.abc import Mapping, Sequence
from typing import Any

import httpx

from .._errors import ChatError
from .._prefixes import common_prefix_length
from .._template import ChatTemplate
from .._tokenizer.tokenizer import Tokenizer
from .differences import around
from .inputs import CommandError, Request

_PARTS = ("tokenizer", "template", "options")
_TIMEOUT_SECONDS = 60


class Model:
    def __init__(self, template: ChatTemplate) -> None:
        self._template = template
        self.tokenizer: Tokenizer | None = template.tokenizer

    def fingerprint(self) -> Mapping[str, Any] | None:
        return self._template.fingerprint.as_json()

    def tokens(self, request: Request) -> list[int]:
        return self._template.render(request.chat).token_ids


class Server:
    """Any server with vLLM's `/tokenize`. Only a samebits server also reports a fingerprint."""

    def __init__(self, url: str) -> None:
        self._url = url.rstrip("/").removesuffix("/v1") + "/tokenize"
        self.tokenizer: Tokenizer | None = None

    def fingerprint(self) -> Mapping[str, Any] | None:
        try:
            fingerprint = self._post({"prompt": "Hello"}).get("fingerprint")
        except ChatError as error:
            raise CommandError(f"{self._url} refused a plain prompt: {error}") from error
        return fingerprint if isinstance(fingerprint, dict) else None

    def tokens(self, request: Request) -> list[int]:
        tokens: list[int] = self._post({**request.body, "api": request.api})["tokens"]
        return tokens

    def _post(self, body: Mapping[str, Any]) -> Mapping[str, Any]:
        headers = {b"Content-Type": b"application/json"}
        if key := os.environ.get("SAMEBITS_API_KEY", "").strip():
            headers[b"Authorization"] = f"Bearer {key}".encode()
        try:
            response = httpx.post(self._url, content=json.dumps(body), headers=headers, timeout=_TIMEOUT_SECONDS)
        except (httpx.HTTPError, httpx.InvalidURL) as error:
            raise CommandError(f"cannot reach {self._url}: {error}") from error
        if response.status_code in (400, 413, 422):
            raise ChatError(response.text[:300])
        if response.status_code in (401, 403):
            raise CommandError(f"{self._url} wants another API key: set SAMEBITS_API_KEY")
        try:
            answer = response.json() if response.is_success else None
        except ValueError:
            answer = None
        if not isinstance(answer, dict) or not isinstance(answer.get("tokens"), list):
            raise CommandError(f"{self._url} gave no tokens: status {response.status_code}, {response.text[:300]!r}")
        return answer


Side = Model | Server


def print_report(first: Side, second: Side, requests: Sequence[Request]) -> bool:
    """Print how the two compare, and return whether they agree."""
    same_fingerprint = _compare_fingerprints(first.fingerprint(), second.fingerprint())
    outcomes = [_compare_tokens(first, second, request) for request in requests]
    if all(outcome is None for outcome in outcomes):
        raise CommandError("nothing was compared: both sides refused every request")
    return same_fingerprint and False not in outcomes


def _compare_fingerprints(first: Mapping[str, Any] | None, second: Mapping[str, Any] | None) -> bool:
    if first is None or second is None:
        print(f"fingerprint: not compared, since {'A' if first is None else 'B'} reports none")
        return True
    differing = [part for part in _PARTS if first.get(part) != second.get(part)]
    for part in differing:
        print(f"fingerprint: they differ in the {part}\n  A: {first.get(part)}\n  B: {second.get(part)}")
    if not differing:
        print(f"fingerprint: the same, {first.get('digest')}")
    return not differing


def _compare_tokens(first: Side, second: Side, request: Request) -> bool | None:
    a, b = _tokens_or_refusal(first, request), _tokens_or_refusal(second, request)
    if isinstance(a, ChatError) and isinstance(b, ChatError):
        print(f"{request.name}: not compared, since both refuse it: {a}")
        return None
    if isinstance(a, ChatError) or isinstance(b, ChatError):
        label, refusal = ("A", a) if isinstance(a, ChatError) else ("B", b)
        print(f"{request.name}: only {label} refuses it: {refusal}")
    elif a == b:
        print(f"{request.name}: the same {len(a)} tokens")
    else:
        position = common_prefix_length(a, b)
        print(f"{request.name}: first difference at token {position}, of {len(a)} and {len(b)}")
        for label, token_ids, side, other in (("A", a, first, second), ("B", b, second, first)):
            token = f"id {token_ids[position]}" if position < len(token_ids) else "the end"
            print(f"  {label}: {token}: {around(token_ids, position, side.tokenizer or other.tokenizer)}")
    return a == b


def _tokens_or_refusal(side: Side, request: Request) -> list[int] | ChatError:
    try:
        return side.tokens(request)
    except ChatError as refusal:
        return refusal
