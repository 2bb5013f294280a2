"""What OpenAI's completions and chat completions share: the envelope, the chunk stream, usage and errors.

The last event before `[DONE]` always has the usage. Unless `include_usage` was asked for, that is the last
choice's final chunk, because such clients read `choices[0]` of every chunk.

A keep-alive is an empty line, which even readers that parse every other line as JSON skip. It is never a chunk with
a choice, which benchmarks would take for the first token.
"""

import abc
from collections.abc import Iterator, Sequence
from typing import ClassVar

import attrs

from samebits_chat_templates import Field
from samebits_engine import Token

from .._errors import ApiError
from .._generation.generation import ChoiceUpdate
from .._generation.output_processor import Choice, StopReason
from .._generation.service import ModelService
from .._http.responses import Json, lazy_list
from .handler import INTERRUPTIONS, ApiHandler, data_event, token_ids

_FINISH_REASONS = {
    None: None,
    StopReason.END_TURN: "stop",
    StopReason.STOP_STRING: "stop",
    StopReason.TOOL_CALLS: "tool_calls",
    StopReason.LENGTH: "length",
    StopReason.ABORTED: "abort",
    StopReason.WEIGHTS_UPDATED: "abort",
}


def error_body(error: ApiError) -> Json:
    refusal = "rate_limit_error" if error.status == 429 else "invalid_request_error"
    kind = "server_error" if error.status >= 500 else refusal
    return {"error": {"message": str(error), "type": kind, "param": error.param, "code": error.code}}


class OpenAIHandler(ApiHandler):
    response_object: ClassVar[str]
    chunk_object: ClassVar[str]

    def __init__(self, service: ModelService, body: Field) -> None:
        self.include_usage = body["stream_options"]["include_usage"].flag()
        self._continuous_usage = body["stream_options"]["continuous_usage_stats"].flag()
        self._last_choices: list[Json] = []
        super().__init__(service, body)

    @property
    def _chunk(self) -> Json:
        return self.envelope(self.chunk_object)

    @abc.abstractmethod
    def response_choices(self) -> object: ...

    @abc.abstractmethod
    def chunk_choice(self, update: ChoiceUpdate) -> Json | None:
        """None if the update needs no chunk."""

    def read_prompt_logprobs(self, body: Field) -> bool:
        """Whether the prompt is to be scored. Call this before `read_alternatives`."""
        if not (field := body["prompt_logprobs"]).given:
            return False
        if self.streamed:
            raise field.error("cannot be streamed")
        self.logprobs = attrs.evolve(self.logprobs, prompt_alternatives=self.service.sampling.read_top_logprobs(field))
        return True

    def prompt_fields(self, choice: Choice) -> Json:
        fields: Json = {}
        if self.wants_token_ids:
            fields["prompt_token_ids"] = lazy_list(int, choice.engine_request.prompt)
        if self.logprobs.prompt_alternatives is not None and choice.started:
            fields["prompt_logprobs"] = self.logprobs.prompt_entries(choice.started.prompt_scores)
        return fields

    def chunk_fields(self, update: ChoiceUpdate) -> Json:
        """What a chunk has beside its choice. A running usage counts that choice alone, as in vLLM."""
        if not self._continuous_usage:
            return {}
        return {"usage": _token_counts(len(update.choice.engine_request.prompt), len(update.choice.tokens))}

    def choice_fields(self, choice: Choice, tokens: Sequence[Token]) -> Json:
        fields: Json = {"index": choice.index, "finish_reason": _FINISH_REASONS[choice.stop_reason]}
        if choice.stop_reason is StopReason.STOP_STRING:
            fields["stop_reason"] = choice.stop_string
        elif choice.stop_reason is StopReason.WEIGHTS_UPDATED:
            fields["stop_reason"] = INTERRUPTIONS[choice.stop_reason]
        if self.wants_token_ids:
            fields["token_ids"] = token_ids(tokens)
        return fields

    def full_response(self) -> Json:
        return self.envelope(self.response_object) | {"choices": self.response_choices()} | self._summary()

    def stream_update(self, update: ChoiceUpdate) -> Iterator[str]:
        choice = self.chunk_choice(update)
        if choice is None:
            return
        if self.generation.finished and not self.include_usage:
            self._last_choices = [choice]
        else:
            yield from data_event(self._chunk | {"choices": [choice]} | self.chunk_fields(update))

    def stream_ping(self) -> Iterator[str]:
        yield "\n"

    def chunk_without_choices(self) -> Iterator[str]:
        return data_event(self._chunk | {"choices": []})

    def stream_end(self) -> Iterator[str]:
        yield from data_event(self._chunk | {"choices": self._last_choices} | self._summary())
        yield "data: [DONE]\n\n"

    def stream_error(self, error: ApiError) -> Iterator[str]:
        yield from data_event(error_body(error))

    def envelope(self, kind: str) -> Json:
        return {
            "id": self.id,
            "object": kind,
            "created": self.created,
            "model": self.model,
            "system_fingerprint": self.generation.fingerprint,
        }

    def _summary(self) -> Json:
        usage = _token_counts(self.request.prompt_tokens, self.generation.output_tokens) | {
            "prompt_tokens_details": {"cached_tokens": self.generation.cached_tokens},
            "completion_tokens_details": {"reasoning_tokens": self.generation.reasoning_tokens},
        }
        return {"usage": usage} | self.extension_fields()


def _token_counts(prompt: int, output: int) -> Json:
    return {"prompt_tokens": prompt, "completion_tokens": output, "total_tokens": prompt + output}
