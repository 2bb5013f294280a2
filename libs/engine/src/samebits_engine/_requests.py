"""What callers hand to the engine. Values are checked when they are made."""

from collections.abc import Callable, Mapping
from typing import Protocol

import attrs
import numpy as np
from numpy.typing import NDArray


class RequestError(ValueError):
    """A request cannot be served; the message names the cause. Other requests are unaffected."""


class PromptTooLongError(RequestError):
    """The prompt leaves no room in the context."""

    def __init__(self, tokens: int, limit: int) -> None:
        super().__init__(f"the prompt has {tokens} tokens, but the context holds {limit}, the output included")
        self.tokens = tokens
        self.limit = limit


@attrs.frozen(kw_only=True)
class Sampling:
    """How tokens are chosen. Noise is a pure function of (seed, choice, position, token id)."""

    max_tokens: int | None = None
    """None, or more than fits, runs to the end of the context. 0 only reads the prompt."""
    temperature: float = 1.0
    """0 is greedy."""
    top_p: float = 1.0
    top_k: int = 0
    """0 keeps every token."""
    min_p: float = 0.0
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    """This and `presence_penalty` count output tokens only."""
    repetition_penalty: float = 1.0
    """Applies to tokens of the prompt and of the output."""
    logit_bias: Mapping[int, float] = attrs.field(factory=dict)
    seed: int | None = None
    """Taken modulo 2**64. None draws one, which `Started` reports."""
    n: int = 1
    top_logprobs: int = 0
    """How many of the likeliest tokens are listed beside each token."""
    stop_token_ids: frozenset[int] = attrs.field(factory=frozenset, converter=frozenset[int])
    ignore_eos: bool = False
    """Run on past the model's own end tokens, though not past `stop_token_ids`."""


class Constraint(Protocol):
    """Steers one choice, token by token. It is called from the engine's thread."""

    def allowed(self) -> NDArray[np.int32] | None:
        """The tokens that may come next, or None for all: token t is bit t % 32 of word t // 32."""

    def accept(self, token: int) -> None:
        """Move past a chosen token."""

    def rollback(self, tokens: int) -> None:
        """Undo the last `tokens` calls of `accept`."""


@attrs.frozen
class Request:
    """A prompt, and what to do with it."""

    prompt: tuple[int, ...] = attrs.field(converter=tuple[int, ...])
    sampling: Sampling = attrs.field(factory=Sampling)
    fork: int | None = attrs.field(default=None, kw_only=True)
    """How many leading tokens the next turn will repeat: the position just before the generation prompt."""
    anchors: tuple[int, ...] = attrs.field(default=(), converter=tuple[int, ...], kw_only=True)
    """Other positions from which later prompts will branch, such as the end of the system prompt."""
    cache_salt: str = attrs.field(default="", kw_only=True)
    """Requests share cached state only if their salts are equal."""
    score_prompt: bool = attrs.field(default=False, kw_only=True)
    """Report the log-probability of each prompt token after the first. The whole prompt is computed."""
    constraint: Callable[[], Constraint] | None = attrs.field(default=None, kw_only=True)
    """Makes a fresh constraint for each choice."""
