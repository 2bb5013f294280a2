"""What callers hand to the engine. Values are checked when they are made."""

from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any, Protocol

import attrs
import numpy as np
from numpy.typing import NDArray

from .errors import RequestError
from .events import Divergence
from .images import Image
from .validators import INT32_MAX, checked, instance, integer, naturals, number, one_of, optional, refuse


# These can be as large as the vocabulary. Their types say that they have been checked, so that copies of a `Sampling`
# can share them and need not read them again.
class _Biases(dict[int, float]): ...


class _TokenSet(frozenset[int]):
    def __repr__(self) -> str:
        return repr(frozenset(self))


def _biases(value: Any, name: str) -> _Biases:
    if isinstance(value, _Biases):
        return value
    token, bias = integer(0, INT32_MAX), number(-100, 100)
    items = instance(Mapping)(value, name).items()
    return _Biases((token(key, f"a key of {name}"), bias(amount, f"{name}[{key}]")) for key, amount in items)


def _some_tokens(value: Any, name: str) -> tuple[int, ...]:
    return naturals(value, name) or refuse(name, "at least one token", value)


def _token_set(value: Any, name: str) -> _TokenSet:
    return value if isinstance(value, _TokenSet) else _TokenSet(naturals(value, name))


def _some_token_set(value: Any, name: str) -> _TokenSet:
    return _token_set(value, name) or refuse(name, "at least one token", value)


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
    stop_token_ids: Collection[int] = frozenset()
    ignore_eos: bool = False
    """Run on past the model's own end tokens, though not past `stop_token_ids`."""
    min_tokens: int = 0
    """No stop token is sampled until the output has this many tokens, unless nothing else is allowed."""
    allowed_token_ids: Collection[int] | None = None
    """Only these tokens are sampled. None allows all."""
    logprobs_mode: str = "raw_logprobs"
    """`processed_logprobs` reports the distribution that was sampled from. Prompt scores stay raw."""

    def __attrs_post_init__(self) -> None:
        checked(
            self,
            RequestError,
            max_tokens=optional(integer(0)),
            temperature=number(0, 1000),
            top_p=number(0, 1),
            top_k=integer(0, INT32_MAX),
            min_p=number(0, 1),
            presence_penalty=number(-2, 2),
            frequency_penalty=number(-2, 2),
            repetition_penalty=number(0.001, 1000),
            logit_bias=_biases,
            seed=optional(integer()),
            n=integer(1, 1024),
            top_logprobs=integer(0, INT32_MAX),
            stop_token_ids=_token_set,
            ignore_eos=instance(bool),
            min_tokens=integer(0),
            allowed_token_ids=optional(_some_token_set),
            logprobs_mode=one_of("raw_logprobs", "processed_logprobs"),
        )
        if self.max_tokens is not None and self.min_tokens > self.max_tokens:
            raise RequestError(f"min_tokens must be at most max_tokens, which is {self.max_tokens}")


def _images(value: Any, name: str) -> dict[int, Image]:
    items = instance(Mapping)(value, name).items()
    images = {integer(0)(key, f"a key of {name}"): instance(Image)(image, f"{name}[{key}]") for key, image in items}
    return dict(sorted(images.items()))


class Constraint(Protocol):
    """Constrains one choice token by token, as for structured output. It is called from the engine's thread.

    If the request itself is at fault, raise `RequestError`: the choice then ends with `ErrorKind.BAD_REQUEST`.
    """

    def allowed(self) -> NDArray[np.int32] | None:
        """The tokens that may come next, or None for all: token t is bit t % 32 of word t // 32."""

    def accept(self, token: int) -> None:
        """Move past a chosen token."""

    def rollback(self, tokens: int) -> None:
        """Undo the last `tokens` calls of `accept`."""


@attrs.frozen
class Request:
    """A prompt, and what to do with it."""

    prompt: Sequence[int]
    """Token ids, kept as a tuple."""
    sampling: Sampling = attrs.field(factory=Sampling)
    fork: int | None = attrs.field(default=None, kw_only=True)
    """How many leading tokens the next turn will repeat: the position just before the generation prompt."""
    anchors: Sequence[int] = attrs.field(default=(), kw_only=True)
    """Other positions from which later prompts will branch, such as the end of the system prompt."""
    cache_salt: str = attrs.field(default="", kw_only=True)
    """Requests share cached state only if their salts are equal."""
    score_prompt: bool = attrs.field(default=False, kw_only=True)
    """Report the log-probability of each prompt token after the first. The whole prompt is computed."""
    publish: bool = attrs.field(default=False, kw_only=True)
    """Finish only once the prompt is in the store up to its fork, or to its end if it has none."""
    constraint: Callable[[], Constraint] | None = attrs.field(default=None, kw_only=True)
    """Makes a fresh constraint for each choice."""
    divergence: Divergence | None = attrs.field(default=None, kw_only=True)
    """For the cache report: the tokens that it covers count as `prefix_changed` instead of `new`."""
    priority: int = attrs.field(default=0, kw_only=True)
    """As in vLLM, requests with lower values start first and are preempted last."""
    tool_call_token: int | None = attrs.field(default=None, kw_only=True)
    """The token that closes a tool call. Eviction expects the next turn sooner after a reply that ends with it."""
    adapter: str | None = attrs.field(default=None, kw_only=True)
    """The name of a loaded LoRA adapter. None is the base model."""
    images: Mapping[int, Image] = attrs.field(factory=dict, kw_only=True, hash=False)
    """By the position of each one's first token. From there on, the prompt has `VisionInfo.tokens` placeholders."""

    def __attrs_post_init__(self) -> None:
        checked(self, RequestError, prompt=_some_tokens)
        position = integer(0, len(self.prompt))
        checked(
            self,
            RequestError,
            sampling=instance(Sampling),
            fork=optional(position),
            anchors=lambda value, name: tuple(position(anchor, "an anchor") for anchor in naturals(value, name)),
            images=_images,
            cache_salt=instance(str),
            adapter=optional(instance(str)),
            score_prompt=instance(bool),
            publish=instance(bool),
            tool_call_token=optional(integer(0)),
            priority=integer(-(2**63), 2**63 - 1),
            divergence=optional(instance(Divergence)),
            constraint=optional(lambda value, name: value if callable(value) else refuse(name, "callable", value)),
        )
