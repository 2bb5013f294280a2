"""Reads the sampling parameters of a request. Every API takes the same ones; the engine checks their ranges."""

import secrets
from typing import Any

from samebits_engine import Sampling

from .._http.body import Fields
from .._limits import STOP_CHARACTERS, STOP_STRINGS, TOP_LOGPROBS, check_limit

_NUMBERS = ("temperature", "top_p", "min_p", "presence_penalty", "frequency_penalty", "repetition_penalty")
_SEEDS = 2**53  # A random seed has to survive a client that reads every number as a double.


def read_sampling(body: Fields, *, max_tokens: int | None, n: int | None = None, top_logprobs: int = 0) -> Sampling:
    """The keyword arguments are the parameters whose names differ between the APIs."""
    top_k, seed = body.integer("top_k"), body.integer("seed")
    given: dict[str, Any] = {name: body.number(name) for name in _NUMBERS}
    given |= {"n": n, "top_k": 0 if top_k == -1 else top_k}  # vLLM's clients write -1 for "every token".
    return Sampling(
        **{name: value for name, value in given.items() if value is not None},
        max_tokens=max_tokens,
        top_logprobs=top_logprobs,
        seed=secrets.randbelow(_SEEDS) if seed is None else seed,
        logit_bias=_read_bias(body.nested("logit_bias")),
        stop_token_ids=frozenset(body.integers("stop_token_ids")),
        ignore_eos=body.flag("ignore_eos"),
    )


def read_count(body: Fields, name: str) -> int | None:
    """The range is checked here, so that the error names the field as this API does."""
    count = body.integer(name)
    if count is not None and count < 0:
        body.refuse(name, "must be 0 or more")
    return count


def read_top_logprobs(body: Fields, name: str) -> int:
    count = read_count(body, name) or 0
    check_limit(name, count, TOP_LOGPROBS, param=name)
    return count


def read_stop_strings(body: Fields, name: str) -> tuple[str, ...]:
    strings = body.texts(name)
    check_limit("the number of stop strings", len(strings), STOP_STRINGS, param=name)
    check_limit("the length of a stop string", max(map(len, strings), default=0), STOP_CHARACTERS, param=name)
    if "" in strings:
        body.refuse(name, "must not hold an empty string")
    return tuple(strings)


def _read_bias(biases: Fields) -> dict[int, float]:
    for key in biases.values:
        if not (key.isdecimal() and len(key) < 10):
            biases.refuse(key, "is not a token id")
    return {int(key): biases.number(key) or 0.0 for key in biases.values}
