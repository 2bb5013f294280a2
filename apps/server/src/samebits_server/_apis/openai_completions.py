"""POST /v1/completions: raw prompts, as text or token ids, and their scoring.

A stream has one chunk for each token, even for one that adds no text.
"""

import functools
import math
from collections import Counter
from collections.abc import Sequence
from typing import Any

from samebits_chat_templates import Field
from samebits_engine import Token

from .._generation.generation import ChoiceUpdate
from .._generation.output_processor import BlockDelta, BlockKind, Choice
from .._generation.request import GenerationRequest
from .._generation.sampling_params import read_max_tokens
from .._http.responses import Json, lazy_list
from .._limits import CHOICES, check_limit
from .openai_common import OpenAIHandler

_DEFAULT_MAX_TOKENS = 16


class CompletionsHandler(OpenAIHandler):
    id_prefix = "cmpl-"
    response_object = chunk_object = "text_completion"

    def parse_request(self, body: Field) -> GenerationRequest:
        score = self.read_prompt_logprobs(body)
        self.wants_logprobs = body["logprobs"].optional_integer() is not None
        self._echo = body["echo"].flag()
        self._offsets = Counter[int]()
        self._begun: set[int] = set()
        self._kept, sampled = _read_choice_counts(body, self.streamed)
        max_tokens = read_max_tokens(body, "max_tokens", "max_completion_tokens")
        sampling = self.service.sampling.read(
            body,
            max_tokens=_DEFAULT_MAX_TOKENS if max_tokens is None else max_tokens,
            n=sampled,
            top_logprobs=self.read_alternatives(body["logprobs"]),
        )
        prompts = read_prompts(body["prompt"])
        token_ids = self.service.encode(prompts, body, must_fit=True) if isinstance(prompts[0], str) else prompts
        score = score or (self._echo and self.wants_logprobs)
        request = self.service.prepare_prompts(
            token_ids, sampling, body, score=score, field=body["prompt"], parameters=body
        )
        self._echoed = self._texts_as_read(prompts, token_ids, request) if self._echo else []
        return request

    @property
    def prompt_copies(self) -> int:
        repeats = self._echo or self.wants_token_ids or self.logprobs.prompt_alternatives is not None
        return self._kept if repeats else 0

    def response_choices(self) -> object:
        def whole(index: int) -> Json:
            choice = best[index]
            fields = self._choice(choice, choice.text(BlockKind.TEXT), choice.tokens, echo=self._echo)
            return fields | {"index": index} | self.prompt_fields(choice)

        best = self._best_choices()
        return lazy_list(whole, range(len(best)), batch=1)

    def chunk_choice(self, update: ChoiceUpdate) -> Json | None:
        if update.first and not self._echo:
            return None
        text = "".join(event.text for event in update.block_events if isinstance(event, BlockDelta))
        chunk = self._choice(update.choice, text, [update.token] if update.token else [], echo=update.first)
        if update.choice.index not in self._begun:
            self._begun.add(update.choice.index)
            chunk |= self.prompt_fields(update.choice)
        return chunk

    def _texts_as_read(self, prompts: list[Any], token_ids: list[Any], request: GenerationRequest) -> list[str]:
        """`echo` returns what the model read, so a text that was truncated is decoded, as token ids are."""
        read = [each.prompt for each in request.engine_requests]
        changed = [
            i for i, given in enumerate(prompts) if not isinstance(given, str) or len(read[i]) < len(token_ids[i])
        ]
        decoded = dict(zip(changed, self.service.decode(read[index] for index in changed), strict=True))
        return [decoded.get(index, given) for index, given in enumerate(prompts)]

    def _best_choices(self) -> list[Choice]:
        choices, sampled = self.generation.choices, self.request.sampling.n
        if sampled == self._kept:
            return choices
        groups = (choices[start : start + sampled] for start in range(0, len(choices), sampled))
        return [choice for group in groups for choice in sorted(group, key=_mean_negative_logprob)[: self._kept]]

    def _choice(self, choice: Choice, text: str, tokens: Sequence[Token], *, echo: bool) -> Json:
        if echo:
            text = self._echoed[choice.index // self.request.sampling.n] + text
        logprobs = self._logprobs(choice, tokens, echo=echo) if self.wants_logprobs else None
        return {"text": text, "logprobs": logprobs} | self.choice_fields(choice, tokens)

    def _logprobs(self, choice: Choice, tokens: Sequence[Token], *, echo: bool) -> Json:
        ids = [token.id for token in tokens]
        scored: Sequence[Token | None] = tokens
        if echo and choice.started:
            ids = [*choice.engine_request.prompt, *ids]
            scored = [None, *choice.started.prompt_scores, *tokens]  # Nothing predicts a prompt's first token.
        return {
            "tokens": lazy_list(self._token_name, ids),
            "text_offset": lazy_list(functools.partial(self._advance, choice), ids),
            "token_logprobs": lazy_list(lambda token: token and token.logprob, scored),
            "top_logprobs": lazy_list(lambda token: token and self._alternatives(token), scored, self.logprobs.batch),
        }

    def _alternatives(self, token: Token) -> dict[str, float]:
        return {
            self._token_name(other): logprob
            for other, logprob in (*self.logprobs.top(token), (token.id, token.logprob))
        }

    def _token_name(self, token: int) -> str:
        """Names are keys of `top_logprobs`, so tokens that are not valid UTF-8 need distinct names too."""
        spelling = b"" if self.logprobs.ids_as_names else self.service.tokenizer.token_bytes(token)
        try:
            return spelling.decode() or f"token_id:{token}"
        except UnicodeDecodeError:
            return "bytes:" + "".join(f"\\x{byte:02x}" for byte in spelling)

    def _advance(self, choice: Choice, token: int) -> int:
        """Return the token's character offset in the text, and move the offset past the characters that begin in it."""
        offset = self._offsets[choice.index]
        self._offsets[choice.index] += sum(byte & 0xC0 != 0x80 for byte in self.service.tokenizer.token_bytes(token))
        return offset


def read_prompts(field: Field) -> list[Any]:
    """All strings, or all lists of token ids."""
    prompt = field.value
    if isinstance(prompt, str) or _is_token_ids(prompt):
        return [prompt]
    if not isinstance(prompt, list) or not (all(isinstance(p, str) for p in prompt) or all(map(_is_token_ids, prompt))):
        raise field.error("must be a string, a list of token ids, or a list of either")
    check_limit("the number of prompts", len(prompt), CHOICES, param=field.path)
    return list(prompt)


def _is_token_ids(value: object) -> bool:
    return isinstance(value, list) and set(map(type, value)) <= {int}


def _read_choice_counts(body: Field, streamed: bool) -> tuple[int, int]:
    """How many choices are returned for each prompt, and how many are sampled."""
    n, best_of = body["n"].optional_integer(), body["best_of"].optional_integer()
    kept = 1 if n is None else n
    if best_of is None or best_of == kept:
        return kept, kept
    if not 0 < kept < best_of:
        raise body["best_of"].error("must be at least n, and n at least 1")
    check_limit("best_of", best_of, CHOICES, param="best_of")
    if streamed:
        raise body["best_of"].error("cannot be streamed when it is more than n")
    return kept, best_of


def _mean_negative_logprob(choice: Choice) -> float:
    return -math.fsum(token.logprob for token in choice.tokens) / max(len(choice.tokens), 1)
