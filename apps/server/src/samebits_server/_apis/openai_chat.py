"""POST /v1/chat/completions. Reasoning comes twice: in `reasoning_content`, and in vLLM's newer `reasoning`."""

from collections.abc import Iterator, Sequence

from samebits_chat_templates import Field, from_openai_chat
from samebits_engine import Token

from .._generation.generation import ChoiceUpdate
from .._generation.output_processor import Block, BlockDelta, BlockKind, BlockStart, BlockStop, Choice
from .._generation.request import GenerationRequest
from .._generation.sampling_params import read_max_tokens
from .._http.responses import Json, lazy_list
from .handler import freeform_input
from .openai_common import OpenAIHandler


class ChatCompletionsHandler(OpenAIHandler):
    id_prefix = "chatcmpl-"
    response_object = "chat.completion"
    chunk_object = "chat.completion.chunk"

    def parse_request(self, body: Field) -> GenerationRequest:
        chat = self.read_chat(body, from_openai_chat)
        score = self.read_prompt_logprobs(body)
        sampling = self.service.sampling.read(
            body,
            max_tokens=read_max_tokens(body, "max_completion_tokens", "max_tokens"),
            n=body["n"].optional_integer(),
            top_logprobs=self.read_alternatives(body["top_logprobs"]),
        )
        self.wants_logprobs = body["logprobs"].flag() or self.logprobs.alternatives > 0
        self._shows_reasoning = body["include_reasoning"].flag(default=True)
        self._freeform = {tool.name for tool in chat.callable_tools if tool.freeform}
        last = chat.messages[-1]
        self._echoed = last.content if body["echo"].flag() and last.role == "assistant" else ""
        self._prompt_sent = False
        return self.service.prepare_chat(chat, sampling, body, score=score)

    def full_response(self) -> Json:
        return super().full_response() | self.prompt_fields(self.generation.choices[0])

    def response_choices(self) -> object:
        def whole(choice: Choice) -> Json:
            return {"message": self._message(choice)} | self._fields(choice, choice.tokens)

        return lazy_list(whole, self.generation.choices, batch=1)

    def chunk_choice(self, update: ChoiceUpdate) -> Json | None:
        delta = {"role": "assistant", "content": self._echoed} if update.first else self._delta(update)
        if update.choice.started is None:  # It was ended before its prompt had been read, and this is its only chunk.
            delta = {"role": "assistant", "content": ""}
        if not (delta or update.choice.stop_reason or self.wants_logprobs or self.wants_token_ids):
            return None
        return {"delta": delta} | self._fields(update.choice, [update.token] if update.token else [])

    def chunk_fields(self, update: ChoiceUpdate) -> Json:
        fields = {} if self._prompt_sent else self.prompt_fields(update.choice)
        self._prompt_sent = True
        return super().chunk_fields(update) | fields

    def stream_ping(self) -> Iterator[str]:
        """An idle timer above an SDK sees only chunks. A client that asks for usage accepts one with no choices."""
        return self.chunk_without_choices() if self.include_usage else super().stream_ping()

    def _fields(self, choice: Choice, tokens: Sequence[Token]) -> Json:
        logprobs = {"content": self.logprobs.entries(tokens)} if self.wants_logprobs else None
        return {"logprobs": logprobs} | self.choice_fields(choice, tokens)

    def _message(self, choice: Choice) -> Json:
        message: Json = {"role": "assistant", "content": self._echoed + choice.text(BlockKind.TEXT), "refusal": None}
        if choice.calls:
            message["content"] = message["content"] or None
            message["tool_calls"] = [self._call(block, whole=True) for block in choice.calls]
        return message | self._reasoning(choice.text(BlockKind.REASONING))

    def _delta(self, update: ChoiceUpdate) -> Json:
        """A custom tool's input comes in one piece, since it is decoded from the arguments of the finished call."""
        texts = dict.fromkeys(BlockKind, "")
        calls: dict[int, Json] = {}
        for event in update.block_events:
            block = event.block
            match event:
                case BlockDelta() if block.kind is not BlockKind.TOOL_CALL:
                    texts[block.kind] += event.text
                case BlockStart() if block.kind is BlockKind.TOOL_CALL:
                    calls[block.index] = self._call(block, whole=False)
                case BlockDelta() if block.name not in self._freeform:
                    calls.setdefault(block.index, {"function": {"arguments": ""}})["function"]["arguments"] += (
                        event.text
                    )
                case BlockStop() if block.name in self._freeform:
                    calls.setdefault(block.index, {"custom": {}})["custom"]["input"] = freeform_input(block)
        delta = self._reasoning(texts[BlockKind.REASONING])
        if texts[BlockKind.TEXT]:
            delta["content"] = texts[BlockKind.TEXT]
        if calls:
            numbered = enumerate(update.choice.calls)
            delta["tool_calls"] = [{"index": i} | calls[call.index] for i, call in numbered if call.index in calls]
        return delta

    def _reasoning(self, text: str) -> Json:
        return {"reasoning_content": text, "reasoning": text} if text and self._shows_reasoning else {}

    def _call(self, block: Block, *, whole: bool) -> Json:
        if block.name in self._freeform:
            kind, details = "custom", {"input": freeform_input(block) if whole else ""}
        else:
            kind, details = "function", {"arguments": block.text if whole else ""}
        return {"id": f"call_{block.call_id}", "type": kind, kind: {"name": block.name} | details}
