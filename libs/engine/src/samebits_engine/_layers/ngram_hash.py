"""Which rows of its table an n-gram embedding reads for a token. All of it is integer arithmetic on the host.

Each *head* hashes the n-gram that ends at the token into its own range of rows, whose size is a prime. An n-gram
reaches back neither past the start of the text nor past an end token: what is missing counts as end tokens.
"""

import itertools
import math
from typing import Self

import attrs
import numpy as np
from numpy.typing import NDArray

from .._api.validators import instance, integer, naturals
from .._checkpoint.hf_config import HfConfig

_LONGEST_NGRAM, _MOST_HEADS, _MOST_ROWS = 16, 256, 1 << 32
_LARGEST_INT64, _UINT64 = (1 << 63) - 1, (1 << 64) - 1
_GOLDEN_GAMMA, _SEED_STEP = 0x9E3779B97F4A7C15, 10007


@attrs.frozen(kw_only=True)
class NgramHash:
    multipliers: tuple[int, ...]
    """For the token, the one before it, and so on."""
    sizes: tuple[int, ...]
    """The rows of each head: first the heads for 2-grams, then as many for 3-grams, and so on."""
    end_token: int

    @classmethod
    def read(cls, hf: HfConfig, index: int) -> Self:
        """That of the model's n-gram embedding number `index`. A GGUF file gives the constants, and not their seed."""
        length = hf.get("ngram_size", integer(2, _LONGEST_NGRAM), 3)
        heads, vocabulary = (length - 1) * hf.size("heads_per_ngram", 8, most=_MOST_HEADS), hf.size("vocab_size")
        listed = hf.values.get("eos_token_id")
        ends = hf.get("eos_token_id", naturals) if isinstance(listed, list) else [hf.get("eos_token_id", integer(0))]
        if not ends or ends[0] >= vocabulary:
            raise hf.error(f"the n-gram embedding needs a token of the vocabulary as its eos_token_id, not {listed}")
        if given := hf.get("ngram_hash", instance(tuple), ()):
            return cls(multipliers=given[0], sizes=given[1], end_token=ends[0])
        seed = hf.get("seed", integer(-_LARGEST_INT64, _LARGEST_INT64), 1234) + _SEED_STEP * index
        half = _LARGEST_INT64 // vocabulary // 2  # So that no product with a token overflows.
        draws = (_splitmix64(seed + _GOLDEN_GAMMA * (place + 2)) for place in range(length))
        primes = filter(_is_prime, itertools.count(hf.size("ngram_vocab_size_base", 20_000_000, most=_MOST_ROWS)))
        return cls(
            multipliers=tuple(2 * (draw % half) + 1 for draw in draws),
            sizes=tuple(itertools.islice(primes, index * heads, (index + 1) * heads)),
            end_token=ends[0],
        )

    @property
    def length(self) -> int:
        """Of the longest n-gram."""
        return len(self.multipliers)

    @property
    def offsets(self) -> tuple[int, ...]:
        """The first row of each head."""
        return tuple(itertools.accumulate(self.sizes[:-1], initial=0))

    def rows(self, ngrams: NDArray[np.int64]) -> NDArray[np.int64]:
        """[tokens, heads], from [tokens, length] with the newest token first. -1 stands for none, before the text."""
        ended = (ngrams == self.end_token) | (ngrams < 0)
        ended[:, 1:] = np.logical_or.accumulate(ended[:, 1:], axis=1)
        mixed = np.bitwise_xor.accumulate(np.where(ended, self.end_token, ngrams) * self.multipliers, axis=1)
        by_head = mixed[:, 1:].repeat(len(self.sizes) // (self.length - 1), axis=1)
        return np.asarray(by_head % self.sizes + self.offsets)


def _splitmix64(state: int) -> int:
    """The output function of Steele, Lea and Flood's generator."""
    state &= _UINT64
    for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB)):
        state = (state ^ state >> shift) * factor & _UINT64
    return state ^ state >> 31


def _is_prime(number: int) -> bool:
    return number > 1 and all(number % divisor for divisor in range(2, math.isqrt(number) + 1))
