"""Image files, and the parts in which each API sends them. It needs no torch."""

import base64
import io

import numpy as np
from PIL import Image


def picture(width=96, height=64, seed=0, channels=3):
    pixels = np.random.default_rng(seed).integers(256, size=(height, width, channels), dtype=np.uint8)
    return Image.fromarray(pixels)


def saved(image, kind="PNG", **options):
    file = io.BytesIO()
    image.save(file, kind, **options)
    return file.getvalue()


def png(width=96, height=64, seed=0):
    return saved(picture(width, height, seed))


def in_base64(file):
    return base64.b64encode(file).decode()


def data_url(file):
    return f"data:image/png;base64,{in_base64(file)}"


def image_part(file, api="chat"):
    """`file` is bytes, or a URL."""
    url = data_url(file) if isinstance(file, bytes) else file
    if api == "chat":
        return {"type": "image_url", "image_url": {"url": url, "detail": "auto"}}
    if api == "responses":
        return {"type": "input_image", "image_url": url, "detail": "auto"}
    if isinstance(file, bytes):
        return {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": in_base64(file)}}
    return {"type": "image", "source": {"type": "url", "url": url}}


def user_turn(*pieces, api="chat"):
    """A piece is a text, an image's file or a part."""
    kind = "input_text" if api == "responses" else "text"

    def part(piece):
        if isinstance(piece, str):
            return {"type": kind, "text": piece}
        return image_part(piece, api) if isinstance(piece, bytes) else piece

    return {"role": "user", "content": list(map(part, pieces))}
