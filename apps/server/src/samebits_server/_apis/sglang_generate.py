"""POST /generate: SGLang's own API, on text or token ids.

One prompt with one choice gets an object, and anything else a list. Each chunk of a stream repeats all of its choice so
far, so there is one for each batch of tokens, and a client that falls behind gets only the latest.
"""

from collections.abc import Collection, Iterable, Iterator, Sequence
from typing import Any

import attrs

from samebits_chat_templates import Field, ImagePart
from samebits_engine import Token

from .._errors import ApiError
from .._generation.generation import ChoiceUpdate
from .._generation.output_processor import BlockKind, Choice, StopReason
from .._generation.request import GenerationRequest
from .._generation.sampling_params import read_max_tokens
from .._http.responses import Json, lazy_list
from .._limits import NAME_CHARACTERS, check_limit
from .handler import INTERRUPTIONS, ApiHandler, data_event, report_fields, token_ids
from .logprobs import finite
from .openai_common import error_body
from .openai_completions import read_prompts
from .unsupported_fields import read_sampling_params

_DEFAULT_MAX_TOKENS = 128


class SglangGenerateHandler(ApiHandler):
    id_prefix = "gen-"
    supported_fields = ("lora_path", "image_data")

    def parse_request(self, body: Field) -> GenerationRequest:
        parameters = read_sampling_params(body)
        self.wants_logprobs = body["return_logprob"].flag()
        self._unsent: dict[int, ChoiceUpdate] = {}
        self._with_text = body["return_text_in_logprobs"].flag()
        self._first_scored = self._read_first_scored(body["logprob_start_len"])
        max_tokens = read_max_tokens(parameters, "max_new_tokens")
        if "max_new_tokens" not in (parameters.optional_mapping() or {}):  # Null is no limit.
            max_tokens = _DEFAULT_MAX_TOKENS
        sampling = self.service.sampling.read(
            parameters,
            max_tokens=max_tokens,
            n=parameters["n"].optional_integer(),
            top_logprobs=self.read_alternatives(body["top_logprobs_num"]),
        )
        field, prompts = self._read_prompts(body)
        self._is_list = prompts[0] is not field.value or sampling.n > 1
        self._rids = _read_rids(body["rid"], len(prompts))
        images = _read_images(body["image_data"], None if prompts[0] is field.value else len(prompts))
        if isinstance(prompts[0], str):
            prompts = self.service.encode(prompts, body, must_fit=True)
        score = self._first_scored is not None
        request = self.service.prepare_prompts(
            prompts, sampling, body, score=score, field=field, parameters=parameters, images=images
        )
        return self._with_adapter(request, body["lora_path"])

    @property
    def prompt_copies(self) -> int:
        return 0 if self._first_scored is None else self.request.sampling.n

    @property
    def prompt_ids(self) -> Sequence[Collection[str]]:
        return [(self.id, rid) for rid in self._rids] if self._rids else super().prompt_ids

    def full_response(self) -> object:
        choices = self.generation.choices
        return lazy_list(self._output, choices, batch=1) if self._is_list else self._output(choices[0])

    def stream_updates(self, updates: Iterable[ChoiceUpdate]) -> Iterator[str]:
        self._unsent |= {update.choice.index: update for update in updates if not update.first}
        if self.generation.behind and not self.generation.finished:
            return iter(())
        latest, self._unsent = self._unsent, {}
        return super().stream_updates(latest.values())

    def stream_update(self, update: ChoiceUpdate) -> Iterator[str]:
        return data_event(self._output(update.choice) | ({"index": update.choice.index} if self._is_list else {}))

    def stream_ping(self) -> Iterator[str]:
        yield "\n"

    def stream_end(self) -> Iterator[str]:
        yield "data: [DONE]\n\n"

    def stream_error(self, error: ApiError) -> Iterator[str]:
        yield from data_event(error_body(error))
        yield from self.stream_end()

    def _read_prompts(self, body: Field) -> tuple[Field, list[Any]]:
        text, ids = body["text"], body["input_ids"]
        if text.given == ids.given:
            raise body.error("must have either text or input_ids")
        return (field := text if text.given else ids), read_prompts(field)

    def _read_first_scored(self, field: Field) -> int | None:
        """The position from which the prompt's scores are listed. -1 asks for none."""
        start = field.optional_integer()
        if start is not None and start < -1:
            raise field.mismatch("-1 or more")
        if start in (None, -1) or not self.wants_logprobs:
            return None
        if self.streamed:
            raise field.error("cannot be streamed")
        return start

    def _with_adapter(self, request: GenerationRequest, field: Field) -> GenerationRequest:
        """SGLang's `lora_path` is the name of a loaded adapter. Unlike `model`, it cannot mean the base model."""
        if not (name := field.optional_text()):
            return request
        requests = tuple(attrs.evolve(each, adapter=name) for each in request.engine_requests)
        return attrs.evolve(request, engine_requests=requests)

    def _output(self, choice: Choice) -> Json:
        prompt = choice.index // self.request.sampling.n
        report = choice.started.cache_report if choice.started else None
        meta: Json = {
            "id": self._rids[prompt] if self._rids else self.id,
            "finish_reason": _finish_reason(choice),
            "prompt_tokens": len(choice.engine_request.prompt),
            "completion_tokens": len(choice.tokens),
            "cached_tokens": report.cached_tokens if report else 0,
            "weight_version": self.service.live.version_of(self.generation.fingerprint),
            "system_fingerprint": self.generation.fingerprint,
            "seed": self.request.sampling.seed,
            "cache_report": report_fields(report),
        }
        if self.wants_logprobs:
            meta |= self._scores("input", self._prompt_scores(choice)) | self._scores("output", choice.tokens)
        return {"text": self._text(choice), "output_ids": token_ids(choice.tokens), "meta_info": meta}

    def _text(self, choice: Choice) -> str:
        """With `no_stop_trim`, a stop token is kept, as a stop string is."""
        text, request = choice.text(BlockKind.TEXT), self.request
        if choice.stop_reason is StopReason.END_TURN and request.include_stop and choice.tokens:
            last = choice.tokens[-1].id
            if not (request.skip_special and last in self.service.tokenizer.special_ids):
                text += self._spelling(last)
        return text

    def _prompt_scores(self, choice: Choice) -> Sequence[Token | int]:
        """Nothing predicts a prompt's first token, so it is only an id."""
        if self._first_scored is None or choice.started is None:
            return []
        scores: list[Token | int] = [choice.engine_request.prompt[0], *choice.started.prompt_scores]
        return scores[self._first_scored :]

    def _scores(self, part: str, tokens: Sequence[Token | int]) -> Json:
        def own(token: Token | int) -> object:
            return self._entry(token, None) if isinstance(token, int) else self._entry(token.id, token.logprob)

        def likeliest(token: Token | int) -> object:
            return None if isinstance(token, int) else [self._entry(other, finite(value)) for other, value in token.top]

        scores: Json = {f"{part}_token_logprobs": lazy_list(own, tokens)}
        if self.logprobs.alternatives:
            scores[f"{part}_top_logprobs"] = lazy_list(likeliest, tokens, self.logprobs.batch)
        return scores

    def _entry(self, token: int, logprob: float | None) -> tuple[float | None, int, str | None]:
        return logprob, token, self._spelling(token) if self._with_text else None

    def _spelling(self, token: int) -> str:
        return self.service.tokenizer.token_bytes(token).decode(errors="replace")


def _read_rids(field: Field, prompts: int) -> list[str]:
    """The client's id for each prompt, if it gave any. One id names them all."""
    check_limit("the length of the id", max(map(len, field.texts()), default=0), NAME_CHARACTERS, param=field.path)
    if isinstance(field.value, str):
        return [field.value] * prompts
    if field.given and len(field.texts()) != prompts:
        raise field.error("must have one id for each prompt")
    return field.texts()


def _read_images(field: Field, batch: int | None) -> list[list[ImagePart]]:
    """The images of each prompt. `batch` is the length of a list of prompts, for which one image stands for all."""
    if not field.value:
        return []
    entries = field.items() if batch and isinstance(field.value, list) else [field] * (batch or 1)
    if len(entries) != (batch or 1):
        raise field.error("must have one entry for each prompt")
    listed = [entry.items() if isinstance(entry.value, list | None) else [entry] for entry in entries]
    return [
        [ImagePart((each["url"] if isinstance(each.value, dict) else each).name(), source=each.path) for each in own]
        for own in listed
    ]


def _finish_reason(choice: Choice) -> Json | None:
    match choice.stop_reason:
        case None:
            return None
        case StopReason.LENGTH:
            return {"type": "length", "length": len(choice.tokens)}
        case StopReason.ABORTED | StopReason.WEIGHTS_UPDATED:
            return {"type": "abort", "message": INTERRUPTIONS[choice.stop_reason]}
        case _:
            return {"type": "stop", "matched": choice.stop_string or choice.tokens[-1].id}
