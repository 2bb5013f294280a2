"""Reasoning in the opaque strings that clients hand back: `encrypted_content` and `signature`.

The server remembers nothing, so the string is the reasoning itself, behind a format version. It is not secret.
Strings from other servers are not an error; they hold no reasoning that we can use.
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
