"""Closes JSON that was cut short, such as the arguments of a call that ran into the output limit."""

import contextlib
import json
import re

_TOKEN = re.compile(r'"(?:[^"\\]++|\\u[0-9a-fA-F]{4}|\\[^u])*+("?)|[][{}]|[\w.+-]+', re.DOTALL)
_PARTIAL_ESCAPE = re.compile(r"(?:\\(?:u[0-9a-fA-F]{0,3})?)?")
_PARTIAL_NUMBER = re.compile(r"-?[0-9]*\.?[0-9]*(?:[eE][+-]?)?")
_CLOSERS = {"[": "]", "{": "}"}


def close_json(prefix: str) -> tuple[str, str] | None:
    """The part of the prefix that can be kept, and the text that makes it valid. None if no JSON starts like this."""
    open_brackets, last = [], None
    for last in _TOKEN.finditer(prefix):
        if last[1] == "":
            break
        if last[0] in _CLOSERS:
            open_brackets.append(_CLOSERS[last[0]])
        elif open_brackets and last[0] == open_brackets[-1]:
            open_brackets.pop()
    endings = [(prefix, ""), (prefix, "null"), (prefix, ": null"), (prefix.rstrip().removesuffix(","), "")]
    if last and last[1] == "" and _PARTIAL_ESCAPE.fullmatch(prefix, last.end()):
        endings = [(prefix[: last.end()], '"'), (prefix[: last.end()], '": null')]
    elif last and last.end() == len(prefix) and _starts_scalar(last[0]):
        endings.append((prefix[: last.start()], "null"))
    for kept, ending in endings:
        closing = ending + "".join(reversed(open_brackets))
        with contextlib.suppress(ValueError, RecursionError):
            json.loads(kept + closing, strict=False)
            return kept, closing
    return None


def _starts_scalar(text: str) -> bool:
    return any(word.startswith(text) for word in ("true", "false", "null")) or bool(_PARTIAL_NUMBER.fullmatch(text))
