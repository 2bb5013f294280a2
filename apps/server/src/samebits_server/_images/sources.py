"""Takes an image's file out of a request, where it is in base64 or in a data URL."""

import base64
import binascii
import re
from urllib.parse import unquote_to_bytes

from samebits_chat_templates import ChatError, ImagePart

from .._limits import IMAGE_BYTES

_SCHEME = re.compile(r"\s*([a-z][a-z0-9+.-]{0,31}):", re.IGNORECASE)
_DATA_HEADER = re.compile(r"\s*data:([^,]{0,256}),", re.IGNORECASE)
_FROM_URL_SAFE = bytes.maketrans(b"-_", b"+/")


def is_remote(part: ImagePart) -> bool:
    """Whether it is any URL but a data URL. Base64 has no colon."""
    return (scheme := _SCHEME.match(part.data)) is not None and scheme[1].lower() != "data"


def inline_file(part: ImagePart) -> bytes:
    """Base64 may have line breaks, either alphabet, and no padding. A data URL's media type is ignored."""
    header = _DATA_HEADER.match(part.data)
    data = unquote_to_bytes(part.data[header.end() if header else 0 :])
    if header and "base64" not in header[1].lower():
        check_size(len(data), part)
        return data
    digits = data.translate(_FROM_URL_SAFE, b" \t\r\n").rstrip(b"=")
    check_size(len(digits) * 3 // 4, part)
    try:
        return base64.b64decode(digits + b"=" * (-len(digits) % 4), validate=True)
    except binascii.Error:
        raise ChatError("the image is not valid base64, and paths of files are not read", part.source) from None


def check_size(size: int, part: ImagePart) -> None:
    if size > IMAGE_BYTES:
        raise ChatError(f"the image is larger than the limit of {IMAGE_BYTES} bytes", part.source)
