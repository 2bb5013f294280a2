"""Bounds the size of one reply, and takes its memory from the budget that all requests share.

A reply's size is counted in tokens, and each alternative that is listed beside a token counts as one more. What is
certain to be in it is checked before anything runs. `max_tokens` reserves nothing, since most outputs end long before
it: the output is counted as it comes, and a reply that passes the limit fails. It is never cut short in silence.
"""

from .._errors import ApiError
from .._http.memory import Holding
from .._limits import REPEATED_TOKENS, check_limit
from .request import GenerationRequest

_TOKEN_BYTES = 200
"""A token with its log-probability and its text, as Python objects. An alternative takes a little less."""


class ReplySize:
    def __init__(self, request: GenerationRequest, memory: Holding, limit: int, context: int) -> None:
        self._request, self._memory, self._limit, self._context = request, memory, limit, context
        self._per_token = 1 + request.sampling.top_logprobs
        self._scored = request.prompt_tokens * self._per_token if request.engine_requests[0].score_prompt else 0
        self._size = self._before_output = 0
        self._paid_for = 0
        """The largest size for which memory has been taken."""

    @property
    def bytes_of_scores(self) -> int:
        """The choices of a prompt share its scores."""
        return self._scored * _TOKEN_BYTES

    def check_before_start(self, prompt_copies: int) -> None:
        """`prompt_copies` is how often the reply has each prompt, as text, ids or scores."""
        request = self._request
        check_limit("the number of prompt tokens in the reply", request.prompt_tokens * prompt_copies, REPEATED_TOKENS)
        self._size = self._before_output = self._paid_for = self._scored * prompt_copies
        outputs = sum(self._shortest_output(len(each.prompt)) for each in request.engine_requests)
        if (certain := self._size + outputs * request.sampling.n * self._per_token) > self._limit:
            raise self._too_large(f"would have {certain}")

    def add(self, tokens: int) -> None:
        """Count generated tokens. A reply is large once it exceeds what a single plain answer can be."""
        self._size += tokens * self._per_token
        if self._size > self._limit:
            raise self._too_large("has grown to too many")
        if self._size > self._paid_for:
            self._memory.grow((self._size - self._paid_for) * _TOKEN_BYTES, large=self._size > self._context)
            self._paid_for = self._size

    def drop_output(self) -> None:
        """The reply starts again, and keeps the memory that it has taken."""
        self._size = self._before_output

    def _shortest_output(self, prompt_tokens: int) -> int:
        sampling, room = self._request.sampling, self._context - prompt_tokens
        if not sampling.ignore_eos or sampling.stop_token_ids or self._request.stop or self._request.conversation:
            return min(sampling.min_tokens, room)
        return room if sampling.max_tokens is None else min(sampling.max_tokens, room)

    def _too_large(self, size: str) -> ApiError:
        return ApiError(
            f"the reply {size} tokens, counting each choice and each listed alternative, but the limit is "
            f"{self._limit}; ask for fewer choices, tokens or log-probabilities, or raise --max-reply-tokens"
        )
