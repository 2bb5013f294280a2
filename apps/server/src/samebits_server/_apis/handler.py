"""What a wire format has to supply, and the parts that all of them share.

A format only words things. It is made, and `whole` is called, in a worker thread; the stream's methods run on the
event loop, once for each token, and have to be quick.
"""

import abc
import json
import time
import uuid
from collections.abc import Iterator, Sequence
from typing import ClassVar

import attrs

from samebits_engine import Token

from .._errors import ApiError
from .._generation.generation import ChoiceUpdate, Generation
from .._generation.output_processor import Choice
from .._generation.request import GenerationRequest
from .._generation.service import ModelService
from .._http.body import Fields
from .._http.responses import Json, to_json


def named_event(name: str, /, **fields: object) -> str:
    return f"event: {name}\ndata: {to_json({'type': name} | fields)}\n\n"


def parse_arguments(text: str) -> Json:
    """A call that was cut short has none: a part of them could do what the whole would not."""
    try:
        arguments: Json = json.loads(text)
    except ValueError:
        return {}
    return arguments


class ApiHandler(abc.ABC):
    id_prefix: ClassVar[str]
    streams_context_overflow: ClassVar[bool] = False
    """Whether a stream tells of a prompt that is too long in an event, and not by its HTTP status."""

    def __init__(self, service: ModelService, body: Fields) -> None:
        self.service = service
        self.id = self.id_prefix + uuid.uuid4().hex
        self.created = int(time.time())
        self.streamed = body.flag("stream")
        self.wants_token_ids = body.flag("return_token_ids")
        self.wants_logprobs = False
        self.request = self.parse_request(body)
        self.generation = Generation(self.request, service)

    @abc.abstractmethod
    def parse_request(self, body: Fields) -> GenerationRequest:
        """Turn the request into an order, and remember how it wants to be answered."""

    @abc.abstractmethod
    def full_response(self) -> Json:
        """The reply of a finished generation that was not streamed."""

    def stream_start(self) -> Iterator[str]:
        """The events that are sent before the engine has said anything."""
        return iter(())

    @abc.abstractmethod
    def stream_update(self, update: ChoiceUpdate) -> Iterator[str]: ...

    @abc.abstractmethod
    def stream_ping(self) -> Iterator[str]:
        """Something that this API's clients take for a sign of life."""

    @abc.abstractmethod
    def stream_end(self) -> Iterator[str]: ...

    @abc.abstractmethod
    def stream_error(self, error: ApiError) -> Iterator[str]:
        """The end of a stream that cannot go on."""

    def extension_fields(self) -> Json:
        """What every finished reply adds to its API: how to repeat it, and where its prompt came from."""
        report = self.generation.cache_report
        return {
            "system_fingerprint": self.service.engine.fingerprint,
            "seed": self.request.sampling.seed,
            "cache_report": report and attrs.asdict(report, filter=lambda _, value: value is not None),
        }

    def token_details(self, choice: Choice) -> Json:
        """For the APIs that have no place of their own for them."""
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
