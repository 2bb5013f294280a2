"""POST /v1/chat/completions, with reasoning in `reasoning_content`."""

from collections.abc import Sequence

from samebits_chat_templates import from_openai_chat
from samebits_engine import Token

from .._generation.generation import Update
from .._generation.output_processor import Block, Choice, Grew, Kind, Opened
from .._generation.request import Order
from .._generation.sampling_params import read_count, read_sampling, read_top_logprobs
from .._http.body import Fields
from .._http.responses import Json
from .openai_common import ChoicesReply


class ChatReply(ChoicesReply):
    id_prefix = "chatcmpl-"
    whole_object = "chat.completion"
    chunk_object = "chat.completion.chunk"

    def read(self, body: Fields) -> Order:
        if body.values.get("functions"):
            body.refuse("functions", "is not supported; use tools")
        if "audio" in body.texts("modalities"):
            body.refuse("modalities", "may only be text")
        chat = from_openai_chat(body.values)
        max_tokens = read_count(body, "max_completion_tokens")
        sampling = read_sampling(
            body,
            max_tokens=read_count(body, "max_tokens") if max_tokens is None else max_tokens,
            n=body.integer("n"),
            top_logprobs=read_top_logprobs(body, "top_logprobs"),
        )
        self.wants_logprobs = body.flag("logprobs") or sampling.top_logprobs > 0
        return self.service.order_chat(chat, sampling, body)

    def whole_choices(self) -> list[Json]:
        return [
            {"message": _message(choice)} | self._fields(choice, choice.tokens) for choice in self.generation.choices
        ]

    def chunk_choice(self, update: Update) -> Json | None:
        delta = {"role": "assistant", "content": ""} if update.first else _delta(update)
        if not (delta or update.choice.ending or self.wants_logprobs or self.wants_token_ids):
            return None
        return {"delta": delta} | self._fields(update.choice, [update.token] if update.token else [])

    def _fields(self, choice: Choice, tokens: Sequence[Token]) -> Json:
        logprobs = {"content": self.logprob_entries(tokens)} if self.wants_logprobs else None
        return {"logprobs": logprobs} | self.choice_fields(choice, tokens)


def _message(choice: Choice) -> Json:
    message: Json = {"role": "assistant", "content": choice.text(Kind.TEXT), "refusal": None}
    if reasoning := choice.text(Kind.REASONING):
        message["reasoning_content"] = reasoning
    if choice.calls:
        message["content"] = message["content"] or None
        message["tool_calls"] = [_call(block, block.text) for block in choice.calls]
    return message


def _delta(update: Update) -> Json:
    delta: Json = {}
    calls: dict[int, Json] = {}
    for change in update.changes:
        block = change.block
        match change:
            case Opened() if block.kind is Kind.CALL:
                calls[block.index] = _call(block, "")
            case Grew() if block.kind is Kind.CALL:
                calls.setdefault(block.index, {"function": {"arguments": ""}})["function"]["arguments"] += change.text
            case Grew():
                field = "content" if block.kind is Kind.TEXT else "reasoning_content"
                delta[field] = delta.get(field, "") + change.text
    if calls:
        numbered = enumerate(update.choice.calls)
        delta["tool_calls"] = [{"index": index} | calls[call.index] for index, call in numbered if call.index in calls]
    return delta


def _call(block: Block, arguments: str) -> Json:
    return {"id": f"call_{block.call_id}", "type": "function", "function": {"name": block.name, "arguments": arguments}}
