"""The interface that each API implements, and the parts that all of them share.

A handler serves one request, and only parses it and formats the reply. Its constructor and `full_response` run in a
worker thread. The `stream_` methods run on the event loop, `stream_update` once for each token, and must be fast.
"""

import abc
import json
import time
import uuid
from collections.abc import Iterator, Sequence
from typing import ClassVar

import attrs

from samebits_chat_templates import Field
from samebits_engine import Token

from .._errors import ApiError
from .._generation.generation import ChoiceUpdate, Generation
from .._generation.output_processor import Choice
from .._generation.request import GenerationRequest
from .._generation.service import ModelService
from .._http.responses import Json, to_json


def named_event(name: str, /, **fields: object) -> str:
    return f"event: {name}\ndata: {to_json({'type': name} | fields)}\n\n"


def parse_arguments(text: str) -> Json:
    """A truncated tool call gets no arguments, because running it with only some of them could do harm."""
    try:
        arguments: Json = json.loads(text)
    except ValueError:
        return {}
    return arguments


class ApiHandler(abc.ABC):
    id_prefix: ClassVar[str]
    streams_context_overflow: ClassVar[bool] = False
    """Whether a stream reports a prompt that is too long as an event instead of an HTTP status."""

    def __init__(self, service: ModelService, body: Field) -> None:
        self.service = service
        self.id = self.id_prefix + uuid.uuid4().hex
        self.created = int(time.time())
        self.streamed = body["stream"].flag()
        self.wants_token_ids = body["return_token_ids"].flag()
        self.wants_logprobs = False
        self.request = self.parse_request(body)
        self.generation = Generation(self.request, service)

    @abc.abstractmethod
    def parse_request(self, body: Field) -> GenerationRequest:
        """Build the generation request, and keep the options that shape the reply."""

    @abc.abstractmethod
    def full_response(self) -> Json:
        """The reply of a finished generation that was not streamed."""

    def stream_start(self) -> Iterator[str]:
        """The events that are sent before the engine's first output."""
        return iter(())

    @abc.abstractmethod
    def stream_update(self, update: ChoiceUpdate) -> Iterator[str]: ...

    @abc.abstractmethod
    def stream_ping(self) -> Iterator[str]:
        """A keep-alive that this API's clients recognise."""

    @abc.abstractmethod
    def stream_end(self) -> Iterator[str]: ...

    @abc.abstractmethod
    def stream_error(self, error: ApiError) -> Iterator[str]:
        """The last events of a stream that has failed."""

    def extension_fields(self) -> Json:
        """Added to every API's reply: the fingerprint and seed that reproduce it, and its cache report."""
        report = self.generation.cache_report
        return {
            "system_fingerprint": self.service.engine.fingerprint,
            "seed": self.request.sampling.seed,
            "cache_report": report and attrs.asdict(report, filter=lambda _, value: value is not None),
        }

    def token_details(self, choice: Choice) -> Json:
        """Token ids and log-probabilities, for the APIs that have no standard field for them."""
        details: Json = {}
        if self.wants_token_ids:
            details["token_ids"] = [token.id for token in choice.tokens]
        if self.wants_logprobs:
            details["logprobs"] = self.logprob_entries(choice.tokens)
        return details

    def logprob_entries(self, tokens: Sequence[Token]) -> list[Json]:
        return [
            self._logprob_entry(token.id, token.logprob)
            | {"top_logprobs": [self._logprob_entry(*pair) for pair in token.top]}
            for token in tokens
        ]

    def _logprob_entry(self, token: int, logprob: float) -> Json:
        spelling = self.service.tokenizer.token_bytes(token)
        return {"token": spelling.decode(errors="replace"), "logprob": logprob, "bytes": list(spelling)}
