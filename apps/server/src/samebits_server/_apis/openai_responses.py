"""POST /v1/responses: OpenAI's Responses API, without its stored state.

Two details are there for Codex. Its idle timer ignores comments, so a ping is a `response.in_progress` event.
It recognises a prompt that is too long only in a `response.failed` event, so a stream reports it that way.
"""

import itertools
from collections.abc import Iterator

from samebits_chat_templates import Field, from_openai_responses, seal_reasoning

from .._errors import TOO_LONG, ApiError
from .._generation.generation import ChoiceUpdate
from .._generation.output_processor import Block, BlockDelta, BlockKind, BlockStart, BlockStop, StopReason
from .._generation.request import GenerationRequest
from .._generation.sampling_params import read_max_tokens
from .._http.responses import Encoded, Json, to_json
from .._limits import ECHOED_BYTES, check_limit
from .handler import INTERRUPTIONS, ApiHandler, StreamedRefusal, freeform_input, named_event, refuse_several_choices

_ECHOED_FIELDS: Json = {
    "instructions": None,
    "max_output_tokens": None,
    "metadata": None,
    "parallel_tool_calls": True,
    "reasoning": None,
    "text": {"format": {"type": "text"}},
    "tool_choice": "auto",
    "tools": [],
}
_INCOMPLETE = INTERRUPTIONS | {StopReason.LENGTH: "max_output_tokens"}
_ITEM_PREFIXES = {BlockKind.REASONING: "rs", BlockKind.TEXT: "msg", BlockKind.TOOL_CALL: "fc"}
_TEXT_TYPES = {BlockKind.REASONING: "reasoning_text", BlockKind.TEXT: "output_text"}


class ResponsesHandler(ApiHandler):
    id_prefix = "resp_"

    def parse_request(self, body: Field) -> GenerationRequest:
        refuse_several_choices(body)
        if body["truncation"].value != "disabled":
            body["truncation"].skip()  # A prompt that is too long is refused all the same, so that its client compacts.
        chat = self.read_chat(body, from_openai_responses)
        top_logprobs = self.read_alternatives(body["top_logprobs"])
        max_tokens = read_max_tokens(body, "max_output_tokens")
        if body["prompt_cache_options"]["prewarm"].flag():
            max_tokens = 0
        sampling = self.service.sampling.read(body, max_tokens=max_tokens, top_logprobs=top_logprobs)
        self._shows_reasoning = body["include_reasoning"].flag(default=True)
        self._output_indices: dict[int, int] = {}
        self._tokens_sent = 0
        self.wants_logprobs = "message.output_text.logprobs" in body["include"].texts() or top_logprobs > 0
        self._echoed = _read_echoed(body) | {"temperature": sampling.temperature, "top_p": sampling.top_p}
        self._tools = {tool.name: tool for tool in chat.callable_tools}
        self._sequence = itertools.count()
        try:
            request = self.service.prepare_chat(chat, sampling, body)
        except ApiError as error:
            if self.streamed and error.code == TOO_LONG:
                raise self._streamed_refusal(error) from None
            raise
        check_limit("the size of the fields that a response repeats, in bytes,", self._echoed_bytes, ECHOED_BYTES)
        return request

    @property
    def _echoed_bytes(self) -> int:
        return sum(len(value.text) for value in self._echoed.values() if isinstance(value, Encoded))

    def _streamed_refusal(self, error: ApiError) -> StreamedRefusal:
        """A refusal holds no part of the memory budget, so it repeats none of the request's fields."""
        self._echoed |= _ECHOED_FIELDS
        return StreamedRefusal(error, self.id, "".join([*self.stream_start(), *self.stream_error(error)]))

    def full_response(self) -> Json:
        [choice] = self.generation.choices
        response = self._response("completed") | self.extension_fields() | self.token_details(choice)
        if reason := _INCOMPLETE.get(choice.stop_reason):
            response |= {"status": "incomplete", "incomplete_details": {"reason": reason}}
        output = [self._finished_item(block) for block in choice.blocks if self._is_shown(block)]
        return response | {"output": output, "usage": self._usage()}

    def stream_start(self) -> Iterator[str]:
        yield from self._event("response.created", response=self._response("in_progress"))
        yield from self.stream_ping()

    def stream_update(self, update: ChoiceUpdate) -> Iterator[str]:
        for event in update.block_events:
            if not self._is_shown(event.block):
                continue
            match event:
                case BlockDelta():
                    yield from self._delta_events(event.block, event.text)
                case BlockStart():
                    yield from self._start_events(event.block)
                case BlockStop():
                    yield from self._stop_events(event.block)

    def stream_ping(self) -> Iterator[str]:
        yield from self._event("response.in_progress", response=self._response("in_progress"))

    def stream_end(self) -> Iterator[str]:
        response = self.full_response()
        yield from self._event(f"response.{response['status']}", response=response)

    def stream_error(self, error: ApiError) -> Iterator[str]:
        """A bad request must not get `server_error`, or the client would retry it."""
        code = error.code or ("server_error" if error.status >= 500 else "invalid_prompt")
        cause = {"code": code, "message": str(error)}
        yield from self._event("response.failed", response=self._response("failed") | {"error": cause})

    def _response(self, status: str) -> Json:
        return self._echoed | {
            "id": self.id,
            "object": "response",
            "created_at": self.created,
            "model": self.model,
            "status": status,
            "store": False,
            "error": None,
            "incomplete_details": None,
            "output": [],
            "usage": None,
        }

    def _usage(self) -> Json:
        prompt, output = self.request.prompt_tokens, self.generation.output_tokens
        return {
            "input_tokens": prompt,
            "input_tokens_details": {"cached_tokens": self.generation.cached_tokens, "cache_write_tokens": 0},
            "output_tokens": output,
            "output_tokens_details": {"reasoning_tokens": self.generation.reasoning_tokens},
            "total_tokens": prompt + output,
        }

    # Items

    def _item_id(self, block: Block) -> str:
        return f"{_ITEM_PREFIXES[block.kind]}_{self.id.removeprefix(self.id_prefix)}_{block.index}"

    def _is_shown(self, block: Block) -> bool:
        return self._shows_reasoning or block.kind is not BlockKind.REASONING

    def _logprobs(self, block: Block, start: int) -> object:
        [choice] = self.generation.choices
        wanted = self.wants_logprobs and block.kind is BlockKind.TEXT
        return self.logprobs.entries(choice.tokens[start : block.end]) if wanted else []

    def _is_freeform(self, block: Block) -> bool:
        return block.name in self._tools and self._tools[block.name].freeform

    def _empty_item(self, block: Block) -> Json:
        item: Json = {"id": self._item_id(block), "status": "in_progress"}
        if block.kind is BlockKind.REASONING:
            return item | {"type": "reasoning", "summary": [], "content": []}
        if block.kind is BlockKind.TEXT:
            return item | {"type": "message", "role": "assistant", "content": []}
        item |= {"call_id": f"call_{block.call_id}", "name": block.name}
        if (tool := self._tools.get(block.name)) and tool.namespace:
            item |= {"name": tool.local_name, "namespace": tool.namespace}
        if self._is_freeform(block):
            return item | {"type": "custom_tool_call", "input": ""}
        return item | {"type": "function_call", "arguments": ""}

    def _finished_item(self, block: Block) -> Json:
        item = self._empty_item(block) | {"status": "incomplete" if block.truncated else "completed"}
        if block.kind is BlockKind.REASONING:
            return item | {"content": [_part(block, block.text)], "encrypted_content": seal_reasoning(block.text)}
        if block.kind is BlockKind.TEXT:
            return item | {"content": [_part(block, block.text) | {"logprobs": self._logprobs(block, block.start)}]}
        if self._is_freeform(block):
            return item | {"input": freeform_input(block)}
        return item | {"arguments": block.text}

    # Events

    def _start_events(self, block: Block) -> Iterator[str]:
        self._output_indices[block.index] = index = len(self._output_indices)
        self._tokens_sent = block.start
        yield from self._event("response.output_item.added", output_index=index, item=self._empty_item(block))
        if block.kind is not BlockKind.TOOL_CALL:
            yield from self._item_event("content_part.added", block, content_index=0, part=_part(block, ""))

    def _delta_events(self, block: Block, text: str) -> Iterator[str]:
        if block.kind is not BlockKind.TOOL_CALL:
            # The parser may hold text back, so a delta has all the tokens since the one before.
            logprobs, self._tokens_sent = self._logprobs(block, self._tokens_sent), block.end
            name = f"{_TEXT_TYPES[block.kind]}.delta"
            yield from self._item_event(name, block, content_index=0, delta=text, logprobs=logprobs)
        elif not self._is_freeform(block):
            yield from self._item_event("function_call_arguments.delta", block, delta=text)

    def _stop_events(self, block: Block) -> Iterator[str]:
        item = self._finished_item(block)
        if block.kind is not BlockKind.TOOL_CALL:
            [part] = item["content"]
            done = {"text": part["text"], "logprobs": part.get("logprobs", [])}
            yield from self._item_event(f"{part['type']}.done", block, content_index=0, **done)
            yield from self._item_event("content_part.done", block, content_index=0, part=part)
        elif self._is_freeform(block):
            yield from self._item_event("custom_tool_call_input.delta", block, delta=item["input"])
            yield from self._item_event("custom_tool_call_input.done", block, input=item["input"])
        else:
            yield from self._item_event("function_call_arguments.done", block, name=item["name"], arguments=block.text)
        yield from self._event("response.output_item.done", output_index=self._output_indices[block.index], item=item)

    def _item_event(self, name: str, block: Block, /, **fields: object) -> Iterator[str]:
        index = self._output_indices[block.index]
        return self._event(f"response.{name}", item_id=self._item_id(block), output_index=index, **fields)

    def _event(self, name: str, /, **fields: object) -> Iterator[str]:
        return named_event(name, sequence_number=next(self._sequence), **fields)


def _read_echoed(body: Field) -> Json:
    """They are in every ping of a stream, so they are encoded once."""
    given = {name: value for name, value in body.mapping().items() if name in _ECHOED_FIELDS and value is not None}
    return _ECHOED_FIELDS | {name: Encoded(to_json(value)) for name, value in given.items()}


def _part(block: Block, text: str) -> Json:
    part = {"type": _TEXT_TYPES[block.kind], "text": text}
    return {**part, "annotations": [], "logprobs": []} if block.kind is BlockKind.TEXT else part
