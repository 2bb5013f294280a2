"""Where a prompt's images lie, and the RoPE positions that they give its tokens (m-RoPE).

An image's tokens are its squares, row by row. Each has the position of the image's start as its time, and that plus its
row and its column as its height and width. The text after it goes on from the highest of those.
"""

import bisect
from array import array
from collections.abc import Mapping, Sequence
from typing import Self

import attrs
import numpy as np

from .._api.images import Image, VisionInfo
from .._api.requests import Request
from .._backend import ImageInputs
from .._cache.image_keys import ImageIds, image_key


@attrs.frozen(kw_only=True)
class PlacedImage:
    image: Image
    key: str
    start: int
    end: int
    columns: int
    rope_start: int
    rope_delta: int
    """The RoPE position of the text that follows it, less that text's index."""

    @property
    def tokens(self) -> int:
        return self.end - self.start


@attrs.frozen
class PromptImages:
    placed: Sequence[PlacedImage] = ()

    @classmethod
    def of(cls, request: Request, vision: VisionInfo) -> Self:
        placed, delta = [], 0
        for start, image in request.images.items():
            end, rope_start = start + vision.tokens(image), start + delta
            delta = rope_start + max(image.width, image.height) // vision.token_pixels - end
            key, columns = image_key(image, vision, request.cache_salt), image.width // vision.token_pixels
            placed.append(
                PlacedImage(
                    image=image, key=key, start=start, end=end, columns=columns, rope_start=rope_start, rope_delta=delta
                )
            )
        return cls(placed)

    @property
    def keys(self) -> dict[int, str]:
        return {each.start: each.key for each in self.placed}

    def with_ids(self, prompt: Sequence[int], ids: ImageIds) -> "array[int]":
        """The prompt as the cache knows it."""
        tokens = array("I", prompt)
        for each in self.placed:
            tokens[each.start : each.end] = array("I", [ids.of(each.key)]) * each.tokens
        return tokens

    def within(self, start: int, stop: int) -> Sequence[PlacedImage]:
        """Those that have a token from `start` to `stop`."""
        if not self.placed:
            return ()
        return self.placed[self._ended_by(start) : bisect.bisect_left(self.placed, stop, key=lambda each: each.start)]

    def rope_delta(self, position: int) -> int:
        """For text at this position."""
        ended = self._ended_by(position) if self.placed else 0
        return self.placed[ended - 1].rope_delta if ended else 0

    def inputs(self, start: int, stop: int, embeddings: Mapping[str, bytes]) -> ImageInputs | None:
        """For the tokens from `start` to `stop`, given the embeddings of their images. None if all are text."""
        if not (images := self.within(start, stop)):
            return None
        indices = np.arange(start, stop, dtype=np.int32)
        positions, is_image, rows = np.tile(indices + self.rope_delta(start), (3, 1)), np.zeros(stop - start, bool), []
        for each in images:
            first, last = max(each.start, start) - start, min(each.end, stop) - start
            squares = indices[first:last] - each.start
            positions[:, first:last] = each.rope_start + np.stack([0 * squares, *np.divmod(squares, each.columns)])
            positions[:, last:] = indices[last:] + each.rope_delta
            is_image[first:last] = True
            rows.append(np.frombuffer(embeddings[each.key], np.uint8).reshape(each.tokens, -1)[squares])
        return ImageInputs(positions, is_image, np.concatenate(rows))

    def _ended_by(self, position: int) -> int:
        return bisect.bisect_right(self.placed, position, key=lambda each: each.end)
