"""Packs reasoning into the opaque strings that clients send back: `encrypted_content` and `signature`.

The server is stateless, so the string is the reasoning itself, in base64 after a format version. It is not encrypted.
A string from another server is not an error, and unpacks to no reasoning.
"""

import base64

_VERSION = "samebits1:"


def seal_reasoning(reasoning: str) -> str:
    """An opaque string from which the converters recover `reasoning`."""
    return _VERSION + base64.urlsafe_b64encode(reasoning.encode(errors="replace")).decode()


def unseal_reasoning(sealed: str | None) -> str:
    if sealed is None or not sealed.startswith(_VERSION):
        return ""
    try:
        return base64.urlsafe_b64decode(sealed.removeprefix(_VERSION)).decode()
    except ValueError:
        return ""
