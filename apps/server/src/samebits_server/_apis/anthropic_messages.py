"""POST /v1/messages: Anthropic's Messages API.

`message_start` is sent after the prefill, so that its usage is right, unless a ping is due first.
The usage in `message_delta` is always right.
"""

from collections.abc import Iterator

from samebits_chat_templates import Field, from_anthropic, seal_reasoning

from .._errors import ApiError
from .._generation.generation import ChoiceUpdate
from .._generation.output_processor import Block, BlockDelta, BlockEvent, BlockKind, BlockStart, BlockStop, StopReason
from .._generation.request import GenerationRequest
from .._generation.sampling_params import read_max_tokens
from .._http.responses import Json
from .handler import ApiHandler, named_event, parse_arguments, refuse_several_choices

_ERROR_TYPES = {
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    413: "request_too_large",
    429: "rate_limit_error",
}
_STOP_REASONS = {
    None: None,
    StopReason.END_TURN: "end_turn",
    StopReason.TOOL_CALLS: "tool_use",
    StopReason.STOP_STRING: "stop_sequence",
    StopReason.LENGTH: "max_tokens",
    # Anthropic's word for a turn that the server has interrupted, and that the client may send back to continue it.
    StopReason.ABORTED: "pause_turn",
    StopReason.WEIGHTS_UPDATED: "pause_turn",
}
_DELTAS = {
    BlockKind.REASONING: ("thinking_delta", "thinking"),
    BlockKind.TEXT: ("text_delta", "text"),
    BlockKind.TOOL_CALL: ("input_json_delta", "partial_json"),
}


def error_body(error: ApiError) -> Json:
    kind = "api_error" if error.status >= 500 else _ERROR_TYPES.get(error.status, "invalid_request_error")
    return {"type": "error", "error": {"type": kind, "message": str(error)}}


class MessagesHandler(ApiHandler):
    id_prefix = "msg_"

    def parse_request(self, body: Field) -> GenerationRequest:
        refuse_several_choices(body)
        chat = self.read_chat(body, from_anthropic)
        top_logprobs = self.read_alternatives(body["top_logprobs"])
        sampling = self.service.sampling.read(
            body, max_tokens=read_max_tokens(body, "max_tokens"), top_logprobs=top_logprobs
        )
        self.wants_logprobs = body["logprobs"].flag() or top_logprobs > 0
        self._start_sent = False
        return self.service.prepare_chat(chat, sampling, body, stop_field="stop_sequences")

    def full_response(self) -> Json:
        [choice] = self.generation.choices
        content = [_content_block(block, block.text) for block in choice.blocks]
        return self._message(content) | self.extension_fields() | self.token_details(choice)

    def stream_update(self, update: ChoiceUpdate) -> Iterator[str]:
        yield from self._message_start()
        for event in update.block_events:
            yield from _block_events(event)

    def stream_ping(self) -> Iterator[str]:
        yield from self._message_start()
        yield from named_event("ping")

    def stream_end(self) -> Iterator[str]:
        details = self.extension_fields() | self.token_details(self.generation.choices[0])
        yield from named_event("message_delta", delta=self._stop(), usage=self._usage(), **details)
        yield from named_event("message_stop")

    def stream_error(self, error: ApiError) -> Iterator[str]:
        yield from named_event("error", **error_body(error))

    def _message_start(self) -> Iterator[str]:
        if not self._start_sent:
            self._start_sent = True
            yield from named_event("message_start", message=self._message([]))

    def _message(self, content: list[Json]) -> Json:
        identity = {"id": self.id, "type": "message", "role": "assistant", "model": self.model}
        return {**identity, "content": content, **self._stop(), "usage": self._usage()}

    def _stop(self) -> Json:
        [choice] = self.generation.choices
        reason = _STOP_REASONS[choice.stop_reason]
        if choice.stop_reason is StopReason.LENGTH and len(choice.tokens) != self.request.sampling.max_tokens:
            reason = "model_context_window_exceeded"
        return {"stop_reason": reason, "stop_sequence": choice.stop_string}

    def _usage(self) -> Json:
        """The three input counts add up to the prompt. Writing the cache is free, so cache creation is always 0."""
        cached = self.generation.cached_tokens
        return {
            "input_tokens": self.request.prompt_tokens - cached,
            "cache_read_input_tokens": cached,
            "cache_creation_input_tokens": 0,
            "output_tokens": self.generation.output_tokens,
        }


def _content_block(block: Block, text: str) -> Json:
    match block.kind:
        case BlockKind.REASONING:
            return {"type": "thinking", "thinking": text, "signature": text and seal_reasoning(text)}
        case BlockKind.TEXT:
            return {"type": "text", "text": text}
        case BlockKind.TOOL_CALL:
            arguments = parse_arguments(text)
            return {"type": "tool_use", "id": f"toolu_{block.call_id}", "name": block.name, "input": arguments}


def _block_events(event: BlockEvent) -> Iterator[str]:
    block = event.block
    match event:
        case BlockDelta():
            kind, field = _DELTAS[block.kind]
            yield from named_event("content_block_delta", index=block.index, delta={"type": kind, field: event.text})
        case BlockStart():
            yield from named_event("content_block_start", index=block.index, content_block=_content_block(block, ""))
        case BlockStop():
            if block.kind is BlockKind.REASONING:
                signature = {"type": "signature_delta", "signature": seal_reasoning(block.text)}
                yield from named_event("content_block_delta", index=block.index, delta=signature)
            yield from named_event("content_block_stop", index=block.index)
