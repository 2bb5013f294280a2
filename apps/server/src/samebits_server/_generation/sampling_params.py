"""Reads the sampling parameters of a request. Every API takes the same ones; the engine checks their ranges."""

import secrets
from typing import Any

from samebits_chat_templates import Field
from samebits_engine import Sampling

from .._limits import STOP_CHARACTERS, STOP_STRINGS, TOP_LOGPROBS, check_limit

_NUMBERS = ("temperature", "top_p", "min_p", "presence_penalty", "frequency_penalty", "repetition_penalty")
_SEEDS = 2**53  # A random seed has to survive a client that reads every number as a double.


def read_sampling(body: Field, *, max_tokens: int | None, n: int | None = None, top_logprobs: int = 0) -> Sampling:
    """The keyword arguments are the parameters whose names differ between the APIs."""
    top_k, seed = body["top_k"].optional_integer(), body["seed"].optional_integer()
    given: dict[str, Any] = {name: body[name].optional_number() for name in _NUMBERS}
    given |= {"n": n, "top_k": 0 if top_k == -1 else top_k}  # vLLM's clients write -1 for "every token".
    return Sampling(
        **{name: value for name, value in given.items() if value is not None},
        max_tokens=max_tokens,
        top_logprobs=top_logprobs,
        seed=secrets.randbelow(_SEEDS) if seed is None else seed,
        logit_bias=_read_bias(body["logit_bias"]),
        stop_token_ids=frozenset(body["stop_token_ids"].integers()),
        ignore_eos=body["ignore_eos"].flag(),
        min_tokens=read_count(body["min_tokens"]) or 0,
        allowed_token_ids=body["allowed_token_ids"].integers() if body["allowed_token_ids"].given else None,
    )


def read_count(field: Field) -> int | None:
    """The range is checked here, so that the error names the field as this API does."""
    count = field.optional_integer()
    if count is not None and count < 0:
        raise field.mismatch("0 or more")
    return count


def read_top_logprobs(field: Field) -> int:
    count = read_count(field) or 0
    check_limit(field.path, count, TOP_LOGPROBS, param=field.path)
    return count


def read_stop_strings(field: Field) -> tuple[str, ...]:
    strings = field.texts()
    check_limit("the number of stop strings", len(strings), STOP_STRINGS, param=field.path)
    check_limit("the length of a stop string", max(map(len, strings), default=0), STOP_CHARACTERS, param=field.path)
    if "" in strings:
        raise field.error("must not hold an empty string")
    return tuple(strings)


def _read_bias(biases: Field) -> dict[int, float]:
    keys = biases.optional_mapping() or {}
    for key in keys:
        if not (key.isdecimal() and len(key) < 10):
            raise biases[key].error("is not a token id")
    return {int(key): biases[key].optional_number() or 0.0 for key in keys}
