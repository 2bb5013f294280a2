"""Combines a constraint's token mask with `allowed_token_ids` and `min_tokens`, so that a back end sees one mask."""

import copy
from collections.abc import Collection

import attrs
import numpy as np
from numpy.typing import NDArray

from .._api.errors import RequestError
from .._api.requests import Sampling
from .._backend import BackendInfo

Mask = NDArray[np.int32]


class TokenMasks:
    """The masks of one `Sampling`. All sequences that use it share them."""

    def __init__(self, sampling: Sampling, info: BackendInfo) -> None:
        self._vocabulary = info.vocabulary
        self._words = -(-info.vocabulary // 32)
        self.stop_tokens = frozenset(sampling.stop_token_ids).union(() if sampling.ignore_eos else info.end_tokens)
        self.sampling = _for_back_end(sampling)
        self._listed: Mask | None = None
        if sampling.allowed_token_ids is not None:
            if (highest := max(sampling.allowed_token_ids)) >= info.vocabulary:
                raise RequestError(
                    f"allowed_token_ids holds token {highest}, but the vocabulary has {info.vocabulary} tokens"
                )
            self._listed = self._mask_of(sampling.allowed_token_ids)
        self._not_stopping = self._mask_of(self.stop_tokens, invert=True) if sampling.min_tokens else None

    @staticmethod
    def key(sampling: Sampling) -> tuple[int, int, bool, bool]:
        """Equal for the copies of one `Sampling` that have the same masks, such as those with other seeds."""
        return id(sampling.stop_token_ids), id(sampling.allowed_token_ids), sampling.ignore_eos, sampling.min_tokens > 0

    def shared_with(self, sampling: Sampling) -> "TokenMasks":
        """These masks, for a `Sampling` with the same key."""
        shared = copy.copy(self)
        shared.sampling = _for_back_end(sampling)
        return shared

    def combine(self, constrained: Mask | None, generated: int) -> Mask | None:
        """The mask for the token after `generated` output tokens. None allows all."""
        mask = self._listed if constrained is None else self._padded(constrained)
        if mask is not None and constrained is not None and self._listed is not None:
            mask = mask & self._listed
            if not mask.any():
                raise RequestError("allowed_token_ids holds none of the tokens that the output must continue with")
        if self._not_stopping is None or generated >= self.sampling.min_tokens:
            return mask
        continuing = self._not_stopping if mask is None else mask & self._not_stopping
        return continuing if continuing.any() else mask

    def _mask_of(self, tokens: Collection[int], *, invert: bool = False) -> Mask:
        bits = np.zeros(self._words * 32, bool)
        bits[: self._vocabulary] = invert
        bits[[token for token in tokens if token < self._vocabulary]] = not invert
        return np.packbits(bits, bitorder="little").view(np.int32)

    def _padded(self, mask: Mask) -> Mask:
        """A tokenizer can be smaller than its model's vocabulary; the tokens that a mask leaves out are forbidden."""
        if not isinstance(mask, np.ndarray) or mask.dtype != np.int32 or mask.ndim != 1:
            raise TypeError("a token mask must be a one-dimensional array of int32")
        missing = self._words - len(mask)
        return np.pad(mask, (0, missing)) if missing > 0 else np.ascontiguousarray(mask[: self._words])


def _for_back_end(sampling: Sampling) -> Sampling:
    """Without the sets of tokens, which would be sent to every rank at every step."""
    if not sampling.stop_token_ids and sampling.allowed_token_ids is None:
        return sampling
    return attrs.evolve(sampling, stop_token_ids=(), allowed_token_ids=None)
