"""Images as the engine takes them: decoded, and at a size that the model can read."""

import copy
import hashlib
import math
import struct
from collections.abc import Callable

import attrs

from .errors import RequestError
from .validators import checked, instance, integer

_WIDEST_ASPECT_RATIO = 200


@attrs.frozen
class Image:
    pixels: bytes = attrs.field(repr=False, eq=False)
    """Red, green and blue for each pixel, row by row, as from Pillow's `tobytes`."""
    width: int
    height: int
    digest: bytes = attrs.field(init=False, repr=False)
    """The SHA-256 of the size and the pixels."""
    _load: Callable[[], bytes] | None = attrs.field(default=None, init=False, repr=False, eq=False)

    def __attrs_post_init__(self) -> None:
        side = integer(1, 2**24)
        checked(self, RequestError, pixels=instance(bytes), width=side, height=side)
        if len(self.pixels) != (size := 3 * self.width * self.height):
            raise RequestError(f"an RGB image of {self.width} x {self.height} has {size} bytes, not {len(self.pixels)}")
        digest = hashlib.sha256(struct.pack("<II", self.width, self.height))
        digest.update(self.pixels)
        object.__setattr__(self, "digest", digest.digest())

    def without_pixels(self, load: Callable[[], bytes]) -> "Image":
        """The same image with empty `pixels`, which is cheap to keep for later requests.

        Only if the tower has to encode it does the engine call `load` for them, in a thread of its own.
        """
        light = copy.copy(self)
        object.__setattr__(light, "pixels", b"")
        object.__setattr__(light, "_load", load)
        return light


def with_pixels(image: Image) -> Image:
    """Undoes `without_pixels`."""
    whole = image if image._load is None else Image(image._load(), image.width, image.height)
    if whole != image:
        raise ValueError("the pixels that were loaded are not those that the image had")
    return whole


@attrs.frozen(kw_only=True)
class VisionInfo:
    """How a model takes images."""

    image_token: int
    """The placeholder that stands in a prompt for each of an image's tokens."""
    token_pixels: int
    """The side of the square that one token covers."""
    min_pixels: int
    max_pixels: int
    fingerprint: str
    """A hash of all that images add to the model's own fingerprint: the tower, and the positions of its tokens."""

    def size_for(self, width: int, height: int) -> tuple[int, int]:
        """The width and height to which `transformers` scales an image of this size, with a bicubic filter."""
        if min(width, height) < 1 or max(width, height) > _WIDEST_ASPECT_RATIO * min(width, height):
            raise RequestError(
                f"the image is {width} x {height}, but one side can be at most {_WIDEST_ASPECT_RATIO} times the other"
            )
        unit, sides = self.token_pixels, (width, height)
        columns, rows = (round(side / unit) for side in sides)
        if columns * rows * unit**2 > self.max_pixels:
            shrink = math.sqrt(width * height / self.max_pixels)
            columns, rows = (max(1, math.floor(side / shrink / unit)) for side in sides)
        elif columns * rows * unit**2 < self.min_pixels:
            stretch = math.sqrt(self.min_pixels / (width * height))
            columns, rows = (math.ceil(side * stretch / unit) for side in sides)
        return columns * unit, rows * unit

    def tokens(self, image: Image) -> int:
        """How many placeholders stand for an image."""
        return (image.width // self.token_pixels) * (image.height // self.token_pixels)


def most_tokens(vision: VisionInfo) -> int:
    """A bound on what `size_for` gives, which may round an image up past `max_pixels` by a row and a column."""
    tokens = vision.max_pixels // vision.token_pixels**2
    return tokens + math.ceil(math.sqrt(_WIDEST_ASPECT_RATIO * (tokens + 1))) + math.isqrt(tokens) + 2
