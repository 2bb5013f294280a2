"""Parsers for flag values: counts, sizes, origins, adapters and URLs."""

import argparse
import contextlib
import json
import math
import re
from typing import TYPE_CHECKING

from ._errors import CommandError

if TYPE_CHECKING:
    import httpx

_SIZE = re.compile(r"(\d+(?:\.\d+)?) ?(?:([KMGT])i?)?B?", re.IGNORECASE)
_ORIGIN = re.compile(r"\*|null|[a-z][a-z0-9+.-]*://[a-z0-9_.:*\[\]-]*")
_DEFAULT_PORT = re.compile(r"(http://.*):80|(https://.*):443")


def count(text: str) -> int:
    if not (text.isdecimal() and int(text) > 0):
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number above 0")
    return int(text)


def size(text: str) -> int:
    if not (match := _SIZE.fullmatch(text.strip())):
        raise argparse.ArgumentTypeError(f"{text!r} is not a size such as 512M or 4G")
    power: int = 1024 ** " KMGT".index((match[2] or " ").upper())
    return int(float(match[1]) * power)


def positive(text: str) -> float:
    try:
        if 0 < (value := float(text)) < math.inf:
            return value
    except ValueError:
        pass
    raise argparse.ArgumentTypeError(f"{text!r} is not a positive number")


def origins(text: str) -> list[str]:
    """One origin, or a JSON list of them as vLLM takes it. They are returned as browsers write them."""
    listed = [text]
    if text.lstrip().startswith("["):
        try:
            listed = [str(origin) for origin in json.loads(text)]
        except ValueError:
            raise argparse.ArgumentTypeError(f"{text!r} is not a JSON list of origins") from None
    return [_origin(origin) for origin in listed]


def _origin(text: str) -> str:
    origin = text.strip().lower()
    origin = origin if origin.endswith("://") else origin.removesuffix("/")
    if not _ORIGIN.fullmatch(origin):
        raise argparse.ArgumentTypeError(f"{text!r} is not an origin such as https://app.example:8443, with no path")
    bare = _DEFAULT_PORT.fullmatch(origin)
    return bare[1] or bare[2] if bare else origin


def adapter(text: str) -> tuple[str, str]:
    """A name and a path, from NAME=PATH or from a JSON object as vLLM takes it."""
    name, _, path = text.partition("=")
    if text.lstrip().startswith("{"):
        name = path = ""
        with contextlib.suppress(ValueError, KeyError):
            name, path = (str(json.loads(text)[key]) for key in ("name", "path"))
    if not (name.strip() and path):
        raise argparse.ArgumentTypeError(f"{text!r} is not NAME=PATH")
    return name, path


def server_url(text: str, name: str, route: str = "") -> "httpx.URL":
    """The URL of `route` on the server at `text`. Errors show `name`, because `text` may hold a password."""
    import httpx  # Slow to import, and most servers call no other.

    with contextlib.suppress(httpx.InvalidURL):
        url = httpx.URL(text.rstrip("/").removesuffix("/v1") + route)
        if url.scheme in ("http", "https") and url.host and 0 <= (url.port or 0) < 2**16:
            return url
    raise CommandError(f"{name} is not a URL such as http://127.0.0.1:8000")
