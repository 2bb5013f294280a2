"""POST /v1/messages: Anthropic's Messages API.

`message_start` waits for the prompt to be read, so that its usage is right, unless a ping is due first.
The usage in `message_delta` is always right.
"""

from collections.abc import Iterator

from samebits_chat_templates import from_anthropic, seal_reasoning

from .._errors import ApiError
from .._generation.generation import Update
from .._generation.output_processor import Block, Change, Closed, Ending, Grew, Kind, Opened
from .._generation.request import Order
from .._generation.sampling_params import read_count, read_sampling, read_top_logprobs
from .._http.body import Fields
from .._http.responses import Json
from .handler import Reply, named_event, parse_arguments

_ERROR_TYPES = {401: "authentication_error", 404: "not_found_error", 413: "request_too_large", 429: "rate_limit_error"}
_STOP_REASONS = {
    None: None,
    Ending.TURN: "end_turn",
    Ending.CALLS: "tool_use",
    Ending.STOP_STRING: "stop_sequence",
    Ending.LENGTH: "max_tokens",
}
_DELTAS = {
    Kind.REASONING: ("thinking_delta", "thinking"),
    Kind.TEXT: ("text_delta", "text"),
    Kind.CALL: ("input_json_delta", "partial_json"),
}


def error_body(error: ApiError) -> Json:
    kind = "api_error" if error.status >= 500 else _ERROR_TYPES.get(error.status, "invalid_request_error")
    return {"type": "error", "error": {"type": kind, "message": str(error)}}


class MessageReply(Reply):
    id_prefix = "msg_"

    def read(self, body: Fields) -> Order:
        chat = from_anthropic(body.values)
        top_logprobs = read_top_logprobs(body, "top_logprobs")
        sampling = read_sampling(body, max_tokens=read_count(body, "max_tokens"), top_logprobs=top_logprobs)
        self.wants_logprobs = body.flag("logprobs") or top_logprobs > 0
        self._announced = False
        return self.service.order_chat(chat, sampling, body, stop_field="stop_sequences")

    def whole(self) -> Json:
        [choice] = self.generation.choices
        content = [_content_block(block, block.text) for block in choice.blocks]
        return self._message(content) | self.provenance() | self.token_details(choice)

    def progress(self, update: Update) -> Iterator[str]:
        yield from self._announce()
        for change in update.changes:
            yield from _block_events(change)

    def ping(self) -> Iterator[str]:
        yield from self._announce()
        yield named_event("ping")

    def closing(self) -> Iterator[str]:
        details = self.provenance() | self.token_details(self.generation.choices[0])
        yield named_event("message_delta", delta=self._stop(), usage=self._usage(), **details)
        yield named_event("message_stop")

    def failure(self, error: ApiError) -> Iterator[str]:
        yield named_event("error", **error_body(error))

    def _announce(self) -> Iterator[str]:
        if not self._announced:
            self._announced = True
            yield named_event("message_start", message=self._message([]))

    def _message(self, content: list[Json]) -> Json:
        identity = {"id": self.id, "type": "message", "role": "assistant", "model": self.service.name}
        return {**identity, "content": content, **self._stop(), "usage": self._usage()}

    def _stop(self) -> Json:
        [choice] = self.generation.choices
        reason = _STOP_REASONS[choice.ending]
        if choice.ending is Ending.LENGTH and len(choice.tokens) != self.order.sampling.max_tokens:
            reason = "model_context_window_exceeded"
        return {"stop_reason": reason, "stop_sequence": choice.stop_string}

    def _usage(self) -> Json:
        """The three input counts add up to the prompt. Caching costs nothing extra, so none counts as created."""
        cached = self.generation.cached_tokens
        return {
            "input_tokens": self.order.prompt_tokens - cached,
            "cache_read_input_tokens": cached,
            "cache_creation_input_tokens": 0,
            "output_tokens": self.generation.output_tokens,
        }


def _content_block(block: Block, text: str) -> Json:
    match block.kind:
        case Kind.REASONING:
            return {"type": "thinking", "thinking": text, "signature": text and seal_reasoning(text)}
        case Kind.TEXT:
            return {"type": "text", "text": text}
        case Kind.CALL:
            arguments = parse_arguments(text)
            return {"type": "tool_use", "id": f"toolu_{block.call_id}", "name": block.name, "input": arguments}


def _block_events(change: Change) -> Iterator[str]:
    block = change.block
    match change:
        case Grew():
            kind, field = _DELTAS[block.kind]
            yield named_event("content_block_delta", index=block.index, delta={"type": kind, field: change.text})
        case Opened():
            yield named_event("content_block_start", index=block.index, content_block=_content_block(block, ""))
        case Closed():
            if block.kind is Kind.REASONING:
                signature = {"type": "signature_delta", "signature": seal_reasoning(block.text)}
                yield named_event("content_block_delta", index=block.index, delta=signature)
            yield named_event("content_block_stop", index=block.index)
