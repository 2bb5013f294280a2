"""POST /v1/chat/completions, with reasoning in `reasoning_content`."""

from collections.abc import Sequence

from samebits_chat_templates import Field, from_openai_chat
from samebits_engine import Token

from .._generation.generation import ChoiceUpdate
from .._generation.output_processor import Block, BlockDelta, BlockKind, BlockStart, Choice
from .._generation.request import GenerationRequest
from .._generation.sampling_params import read_count, read_sampling, read_top_logprobs
from .._http.responses import Json
from .openai_common import OpenAIHandler


class ChatCompletionsHandler(OpenAIHandler):
    id_prefix = "chatcmpl-"
    response_object = "chat.completion"
    chunk_object = "chat.completion.chunk"

    def parse_request(self, body: Field) -> GenerationRequest:
        if body["functions"].value:
            raise body["functions"].error("is not supported; use tools")
        if "audio" in body["modalities"].texts():
            raise body["modalities"].error("may only be text")
        chat = from_openai_chat(body.value)
        max_tokens = read_count(body["max_completion_tokens"])
        sampling = read_sampling(
            body,
            max_tokens=read_count(body["max_tokens"]) if max_tokens is None else max_tokens,
            n=body["n"].optional_integer(),
            top_logprobs=read_top_logprobs(body["top_logprobs"]),
        )
        self.wants_logprobs = body["logprobs"].flag() or sampling.top_logprobs > 0
        return self.service.prepare_chat(chat, sampling, body)

    def response_choices(self) -> list[Json]:
        return [
            {"message": _message(choice)} | self._fields(choice, choice.tokens) for choice in self.generation.choices
        ]

    def chunk_choice(self, update: ChoiceUpdate) -> Json | None:
        delta = {"role": "assistant", "content": ""} if update.first else _delta(update)
        if not (delta or update.choice.stop_reason or self.wants_logprobs or self.wants_token_ids):
            return None
        return {"delta": delta} | self._fields(update.choice, [update.token] if update.token else [])

    def _fields(self, choice: Choice, tokens: Sequence[Token]) -> Json:
        logprobs = {"content": self.logprob_entries(tokens)} if self.wants_logprobs else None
        return {"logprobs": logprobs} | self.choice_fields(choice, tokens)


def _message(choice: Choice) -> Json:
    message: Json = {"role": "assistant", "content": choice.text(BlockKind.TEXT), "refusal": None}
    if reasoning := choice.text(BlockKind.REASONING):
        message["reasoning_content"] = reasoning
    if choice.calls:
        message["content"] = message["content"] or None
        message["tool_calls"] = [_call(block, block.text) for block in choice.calls]
    return message


def _delta(update: ChoiceUpdate) -> Json:
    delta: Json = {}
    calls: dict[int, Json] = {}
    for event in update.block_events:
        block = event.block
        match event:
            case BlockStart() if block.kind is BlockKind.TOOL_CALL:
                calls[block.index] = _call(block, "")
            case BlockDelta() if block.kind is BlockKind.TOOL_CALL:
                calls.setdefault(block.index, {"function": {"arguments": ""}})["function"]["arguments"] += event.text
            case BlockDelta():
                field = "content" if block.kind is BlockKind.TEXT else "reasoning_content"
                delta[field] = delta.get(field, "") + event.text
    if calls:
        numbered = enumerate(update.choice.calls)
        delta["tool_calls"] = [{"index": index} | calls[call.index] for index, call in numbered if call.index in calls]
    return delta


def _call(block: Block, arguments: str) -> Json:
    return {"id": f"call_{block.call_id}", "type": "function", "function": {"name": block.name, "arguments": arguments}}
