"""The flags for images. Each is stored under the name of its field in `EngineOptions` or `ImageOptions`."""

import argparse
import contextlib
import ipaddress
import json
import re
from pathlib import Path

from .._flag_types import count, size
from .._limits import IMAGES

_HOST_NAME = re.compile(r"[a-z0-9_-]+(?:\.[a-z0-9_-]+)*")


def add_image_flags(parser: argparse.ArgumentParser) -> None:
    flag = parser.add_argument_group("images").add_argument
    flag("--language-model-only", action="store_true", help="do not load the vision tower, and read no images")
    flag("--mmproj", type=Path, metavar="FILE", help="the vision tower of a GGUF model (default: the one beside it)")
    flag("--image-min-tokens", type=count, metavar="N", help="scale up smaller images (default: the checkpoint's)")
    flag("--image-max-tokens", type=count, metavar="N", help="scale down larger images (default: the checkpoint's)")
    flag("--encoder-cache", type=size, metavar="SIZE", help="host memory for encoded images (default: 512M)")
    flag(
        "--limit-mm-per-prompt",
        "--limit-mm-per-prompt.image",
        dest="max_images",
        type=_image_limit,
        metavar="N",
        help=f"the most images in a prompt, also in vLLM's JSON; 0 is --language-model-only (default: {IMAGES})",
    )
    flag(
        "--allowed-media-domains",
        action="extend",
        nargs="+",
        type=_host,
        metavar="HOST",
        help="hosts from which the server may fetch images, such as images.example.com (default: none)",
    )


def resolve_image_flags(arguments: argparse.Namespace) -> None:
    arguments.language_model_only |= arguments.max_images == 0


def _image_limit(text: str) -> int:
    """Also in the forms that vLLM takes. Other media than images are never read, whatever their limit."""
    with contextlib.suppress(ValueError):
        pairs = (pair.split("=") for pair in text.split(","))
        value = {name.strip(): int(number) for name, number in pairs} if "=" in text else json.loads(text)
        if isinstance(value, dict) and value.keys() <= {"image", "video", "audio"}:
            value = value.get("image", IMAGES)
            value = value.get("count", IMAGES) if isinstance(value, dict) else value
        if type(value) is int and value >= 0:
            return value
    raise argparse.ArgumentTypeError(f'{text!r} is not a number of images, such as 8 or {{"image": 8}}')


def _host(text: str) -> str:
    """As it stands in a URL that has been normalised."""
    with contextlib.suppress(ValueError):
        return str(ipaddress.ip_address(text.strip("[]")))
    with contextlib.suppress(UnicodeError):
        if _HOST_NAME.fullmatch(host := text.strip().lower().encode("idna").decode()):
            return host
    raise argparse.ArgumentTypeError(f"{text!r} is not a host such as images.example.com, with no scheme, port or *")
