"""Reads the sampling parameters of a request. Every API takes the same ones; the engine checks their ranges."""

import hashlib
import secrets
from collections import Counter
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Any, Literal

import attrs

from samebits_chat_templates import Field
from samebits_engine import Sampling

from .._errors import ApiError
from .._limits import STOP_CHARACTERS, STOP_STRINGS, TOP_LOGPROBS, check_limit

_NUMBERS = ("temperature", "top_p", "min_p", "presence_penalty", "frequency_penalty", "repetition_penalty")
_SEEDS = 2**53  # A random seed has to survive a client that reads every number as a double.
_SEEDS_FOR_REPEATS = range(7_777_770_000_000_000, 7_777_780_000_000_000)


@attrs.frozen
class SamplingReader:
    vocabulary: int
    defaults: Mapping[str, Any] = attrs.field(factory=dict)
    """Keyword arguments of `Sampling`, for what a request leaves out."""
    max_logprobs: int = TOP_LOGPROBS
    logprobs_mode: Literal["raw_logprobs", "processed_logprobs"] = "raw_logprobs"

    def read(self, body: Field, *, max_tokens: int | None, n: int | None = None, top_logprobs: int = 0) -> Sampling:
        """The keyword arguments are the parameters whose names differ between the APIs."""
        top_k, seed = body["top_k"].optional_integer(), seed_field(body).optional_integer()
        given: dict[str, Any] = {name: body[name].optional_number() for name in _NUMBERS}
        given |= {
            "n": n,
            "top_k": 0 if top_k == -1 else top_k,  # vLLM's clients write -1 for "every token".
            "logit_bias": _read_bias(body["logit_bias"]),
            "stop_token_ids": frozenset(body["stop_token_ids"].integers()),
            "min_tokens": read_count(_either(body["min_tokens"], body["min_new_tokens"])),
            "allowed_token_ids": body["allowed_token_ids"].integers() if body["allowed_token_ids"].given else None,
        }
        for name in ("logit_bias", "stop_token_ids", "allowed_token_ids"):
            self.check_tokens(body[name], given[name] or ())
        given = {**self.defaults, **{name: value for name, value in given.items() if value is not None}}
        return Sampling(
            **given,
            max_tokens=max_tokens,
            top_logprobs=top_logprobs,
            logprobs_mode=self.logprobs_mode,
            seed=secrets.randbelow(_SEEDS) if seed is None else seed,
            ignore_eos=body["ignore_eos"].flag(),
        )

    def read_top_logprobs(self, field: Field) -> int:
        count = read_count(field) or 0
        if count > self.vocabulary:
            raise field.error(f"is {count}, but the vocabulary has {self.vocabulary} tokens")
        if count > self.max_logprobs:
            message = f"{field.path} is {count}, but the limit is {self.max_logprobs}; --max-logprobs raises it"
            raise ApiError(message, param=field.path)
        return count

    def check_tokens(self, field: Field, tokens: Collection[int]) -> None:
        for token in (min(tokens, default=0), max(tokens, default=0)):
            if not 0 <= token < self.vocabulary:
                shown = token if token.bit_length() <= 128 else "a huge integer"
                raise field.error(f"holds {shown}, but token ids are from 0 to {self.vocabulary - 1}")


def seed_field(body: Field) -> Field:
    return _either(body["seed"], body["sampling_seed"])


def _either(usual: Field, sglang: Field) -> Field:
    return sglang if sglang.given and not usual.given else usual


def sampling_for_each(prompts: Sequence[Sequence[int]], sampling: Sampling, *, seeded: bool) -> Iterator[Sampling]:
    """Under a client's own seed, equal prompts give equal samples. Without one, each repeat gets a derived seed.

    Sending back the seed of that reply must give it again, so such a seed is drawn from a range of its own.
    """
    if not seeded and len(set(prompts)) < len(prompts):
        sampling = attrs.evolve(sampling, seed=secrets.choice(_SEEDS_FOR_REPEATS))
    seen, derives = Counter[Sequence[int]](), (sampling.seed or 0) in _SEEDS_FOR_REPEATS
    for prompt in prompts:
        if derives and (repeat := seen[prompt]):
            digest = hashlib.sha256(f"{sampling.seed} repeat {repeat}".encode()).digest()
            yield attrs.evolve(sampling, seed=int.from_bytes(digest[:8]))
        else:
            yield sampling
        seen[prompt] += 1


def read_count(field: Field) -> int | None:
    """The range is checked here, so that the error names the field as this API does."""
    count = field.optional_integer()
    if count is not None and count < 0:
        raise field.mismatch("0 or more")
    return count


def read_max_tokens(body: Field, *names: str) -> int | None:
    """The first of the API's own `names` that is given, or else llama.cpp's `n_predict`, where -1 is no limit."""
    counts = [read_count(body[name]) for name in names]
    if (predicted := body["n_predict"].optional_integer()) is not None and predicted >= 0:
        counts.append(predicted)
    return next((count for count in counts if count is not None), None)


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
