"""Decodes PNG, JPEG, WebP and GIF files with Pillow, to the pixels that `transformers` makes of them.

A file's first bytes decide its format, and no other of Pillow's readers ever sees it. An animation gives its first
frame. Colour profiles are ignored. Unlike in `transformers`, 16-bit grey is scaled to 8 bits, and not clipped to white.
"""

import contextlib
import io
import re
from collections.abc import Callable, Iterator
from typing import TypeVar

import numpy as np
from PIL import ExifTags, GifImagePlugin, Image, ImageFile, JpegImagePlugin, PngImagePlugin, WebPImagePlugin

T = TypeVar("T")

WORK_BYTES_PER_PIXEL = 20
"""The most that decoding holds at once. WebP's reader keeps three copies, beside the image and its RGB."""
_BAND_PIXELS = 2**18
_PNG = b"\x89PNG"
_PNG_METADATA = b"iCCP", b"iTXt", b"tEXt", b"zTXt"

_READERS: dict[bytes, type[ImageFile.ImageFile]] = {
    _PNG: PngImagePlugin.PngImageFile,
    rb"\xff\xd8\xff": JpegImagePlugin.JpegImageFile,
    rb"(?s)RIFF....WEBP": WebPImagePlugin.WebPImageFile,
    rb"GIF8[79]a": GifImagePlugin.GifImageFile,
}
# What makes an image upright, for each EXIF orientation.
_TURNS = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}


class UnreadableError(Exception):
    """The message says what is wrong with the file."""


def stored_size(file: bytes) -> tuple[int, int]:
    """The width and height in the file's header, before any rotation. No pixel is decoded."""
    return _despite_metadata(_size, file)


def upright_rgb(file: bytes) -> Image.Image:
    return _despite_metadata(_upright_rgb, file)


def _despite_metadata(read: Callable[[bytes], T], file: bytes) -> T:
    """Pillow refuses a PNG whose text or profile is damaged or unpacks to over 1 MiB, as editors' histories do."""
    try:
        return read(file)
    except UnreadableError:
        if not file.startswith(_PNG) or len(plain := _without_metadata(file)) == len(file):
            raise
    return read(plain)


def _without_metadata(png: bytes) -> bytes:
    kept, start = bytearray(png[:8]), 8
    while start < len(png):
        end = start + 12 + int.from_bytes(png[start : start + 4])
        if png[start + 4 : start + 8] not in _PNG_METADATA:
            kept += png[start:end]
        start = end
    return bytes(kept)


def _size(file: bytes) -> tuple[int, int]:
    with _opened(file) as image:
        return image.size


def _upright_rgb(file: bytes) -> Image.Image:
    with _opened(file) as image:
        image.verify()  # Decoding a PNG skips its checksums, and so can turn damage into other pixels.
    with _opened(file) as image:
        image.load()
        turn, rgb = _turn(image), _rgb(image)
    del image
    return rgb if turn is None else rgb.transpose(turn)


def scaled_pixels(image: Image.Image, size: tuple[int, int]) -> bytes:
    return image.resize(size, Image.Resampling.BICUBIC).tobytes()


@contextlib.contextmanager
def _opened(file: bytes) -> Iterator[ImageFile.ImageFile]:
    reader = next((reader for start, reader in _READERS.items() if re.match(start, file)), None)
    if reader is None:
        raise UnreadableError("the image is not a PNG, JPEG, WebP or GIF file")
    try:
        yield reader(io.BytesIO(file))
    except MemoryError:
        raise
    except Exception as error:  # Pillow raises a dozen kinds for damaged files.
        raise UnreadableError(f"the image is a damaged {reader.format} file: {error}") from None


def _turn(image: Image.Image) -> Image.Transpose | None:
    """Editors often damage EXIF data, and viewers then show the image as it is stored."""
    with contextlib.suppress(Exception):
        return _TURNS.get(image.getexif().get(ExifTags.Base.Orientation, 1))
    return None


def _rgb(image: Image.Image) -> Image.Image:
    """A band of rows at a time, since compositing holds the GIL and takes several copies."""
    rgb, rows = Image.new("RGB", image.size, None), max(1, _BAND_PIXELS // image.width)
    for top in range(0, image.height, rows):
        band = image.crop((0, top, image.width, min(top + rows, image.height)))
        rgb.paste(_over_white(_eight_bits(band)), (0, top))
    return rgb


def _eight_bits(image: Image.Image) -> Image.Image:
    """Pillow itself takes the high byte of 16-bit colour, but not of 16-bit grey."""
    if image.mode != "I;16":
        return image
    levels = np.asarray(image)
    grey = (levels >> 8).astype(np.uint8)
    grey[levels == image.info.get("transparency", -1)] = 255
    return Image.fromarray(grey)


def _over_white(image: Image.Image) -> Image.Image:
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image.convert("RGB")
