"""The interface that each API implements, and the parts that all of them share.

A handler serves one request, and only parses it and formats the reply. Its constructor runs in a worker thread. The
rest runs on the event loop, `stream_update` once for each token, and must be fast: what grows with the number of tokens
goes in a `lazy_list`. The `stream_` methods yield the text of events, in pieces.
"""

import abc
import json
import operator
import time
import uuid
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from typing import ClassVar

import attrs

from samebits_chat_templates import Chat, Field
from samebits_engine import CacheReport, Token

from .._errors import ApiError
from .._generation.generation import ChoiceUpdate, Generation
from .._generation.output_processor import Block, Choice, StopReason
from .._generation.reply_size import ReplySize
from .._generation.request import GenerationRequest
from .._generation.service import ModelService
from .._http.memory import Holding
from .._http.responses import Json, json_pieces, lazy_list
from .logprobs import LogprobFormat
from .unsupported_fields import check_template_fields, refuse_unsupported

INTERRUPTIONS: dict[StopReason | None, str] = {
    StopReason.ABORTED: "abort",
    StopReason.WEIGHTS_UPDATED: "weights_updated",
}
"""How every API names what has ended a reply from outside."""


class StreamedRefusal(ApiError):
    """A refusal that is sent as the events of a stream, and not as an HTTP status. It counts as a failed reply."""

    def __init__(self, cause: ApiError, reply_id: str, events: str) -> None:
        super().__init__(str(cause), status=cause.status, param=cause.param, code=cause.code)
        self.reply_id, self.events = reply_id, events


def data_event(data: Json) -> Iterator[str]:
    yield "data: "
    yield from json_pieces(data)
    yield "\n\n"


def named_event(name: str, /, **fields: object) -> Iterator[str]:
    yield f"event: {name}\n"
    yield from data_event({"type": name} | fields)


def token_ids(tokens: Sequence[Token]) -> object:
    return lazy_list(operator.attrgetter("id"), tokens)


def report_fields(report: CacheReport | None) -> Json | None:
    """Images are counted only where there are some."""
    if report is None:
        return None
    left_out = () if report.images else ("images", "encoded_images")
    return attrs.asdict(report, filter=lambda field, value: value is not None and field.name not in left_out)


def parse_arguments(text: str) -> Json:
    """A truncated tool call gets no arguments, because running it with only some of them could do harm."""
    try:
        arguments: Json = json.loads(text)
    except ValueError:
        return {}
    return arguments


def freeform_input(call: Block) -> str:
    """The raw text that a custom tool takes."""
    text = parse_arguments(call.text).get("input", "")
    return text if isinstance(text, str) else json.dumps(text, ensure_ascii=False)


def refuse_several_choices(body: Field) -> None:
    if body["n"].optional_integer() not in (None, 1):
        raise body["n"].error("must be 1, since a reply of this API has one choice; chat completions can have more")


class ApiHandler(abc.ABC):
    id_prefix: ClassVar[str]
    supported_fields: ClassVar[Collection[str]] = ()
    """Those that this API takes although the others refuse them."""

    def __init__(self, service: ModelService, body: Field) -> None:
        self.service = service
        self.id = self.id_prefix + uuid.uuid4().hex
        self.created = int(time.time())
        self.streamed = body["stream"].flag()
        self.wants_token_ids = body["return_token_ids"].flag()
        self.wants_logprobs = False
        self.logprobs = LogprobFormat(service.tokenizer, 0, body["return_tokens_as_token_ids"].flag())
        self.client_id = next(
            (given for name in ("request_id", "rid") if isinstance(given := body[name].value, str)), None
        )
        self.model = service.name
        refuse_unsupported(body, self.supported_fields)
        self.request = self.parse_request(body)
        self.model = self.request.adapter or service.name
        self.generation = Generation(self.request, service)

    @abc.abstractmethod
    def parse_request(self, body: Field) -> GenerationRequest:
        """Build the generation request, and keep the options that shape the reply."""

    @property
    def prompt_copies(self) -> int:
        """How often the reply may have each prompt, as text, ids or scores."""
        return 1

    @property
    def prompt_ids(self) -> Sequence[Collection[str]]:
        """For each prompt, the ids by which it can be aborted."""
        return [(self.id, self.client_id or self.id)] * len(self.request.engine_requests)

    def check_reply_size(self, memory: Holding) -> ReplySize:
        """Refuse a reply that is sure to be too large. The result counts its tokens as they come."""
        size = ReplySize(self.request, memory, self.service.max_reply_tokens, self.service.engine.context_limit)
        size.check_before_start(self.prompt_copies)
        return size

    def read_chat(self, body: Field, convert: Callable[..., Chat]) -> Chat:
        check_template_fields(body, self.service.template)
        return self.service.read_chat(body, convert)

    def read_alternatives(self, field: Field) -> int:
        """Keep how many alternatives the reply lists for each token, and return how many the engine must report."""
        self.logprobs = attrs.evolve(self.logprobs, alternatives=self.service.sampling.read_top_logprobs(field))
        return self.logprobs.engine_alternatives

    @abc.abstractmethod
    def full_response(self) -> object:
        """The reply of a finished generation that was not streamed."""

    def stream_start(self) -> Iterator[str]:
        """The events that are sent before the engine's first output."""
        return iter(())

    def stream_updates(self, updates: Iterable[ChoiceUpdate]) -> Iterator[str]:
        """The events for all that the engine has reported at once."""
        return (piece for update in updates for piece in self.stream_update(update))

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
        fields = {
            "system_fingerprint": self.generation.fingerprint,
            "seed": self.request.sampling.seed,
            "cache_report": report_fields(self.generation.cache_report),
        }
        reasons = (INTERRUPTIONS.get(choice.stop_reason) for choice in self.generation.choices)
        return fields | {"interrupted": reason} if (reason := next(filter(None, reasons), None)) else fields

    def token_details(self, choice: Choice) -> Json:
        """Token ids and log-probabilities, for the APIs that have no standard field for them."""
        details: Json = {}
        if self.wants_token_ids:
            details["prompt_token_ids"] = lazy_list(int, choice.engine_request.prompt)
            details["token_ids"] = token_ids(choice.tokens)
        if self.wants_logprobs:
            details["logprobs"] = self.logprobs.entries(choice.tokens)
        return details
