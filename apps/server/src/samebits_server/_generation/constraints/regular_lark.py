"""Turns a client's Lark grammar into one regex, if it has no recursion, as that of Codex's `apply_patch` has none.

A regex can be enforced inside a JSON string, where the text is escaped, and a grammar cannot.
"""

import json
import re

from .regexes import UnsupportedRegexError, escape

_STRING = r'"(?:\\.|[^"\\\n])*+"'
_PIECE = re.compile(
    rf"(?P<skipped>(?://|#)[^\n]*|->\s*\w+|\s)|(?P<first>{_STRING})\s*\.\.\s*(?P<last>{_STRING})"
    rf"|(?P<string>{_STRING})(?P<any_case>i\b)?|/(?P<regex>(?:\\.|[^/\\\n])++)/(?P<flags>[a-z]*)"
    r"|(?P<name>[A-Za-z_][\w-]*\w|[A-Za-z_])|~\s*(?P<fewest>\d+)(?:\s*\.\.\s*(?P<most>\d+))?"
    r"|(?P<operator>[][()|?*+]|\{\d+(?:,\d*)?\})|."
)
_DEFINITION = re.compile(r"^[ \t]*+(?:[?!]?([A-Za-z_][\w-]*+)[ \t]*:|(%\w+))", re.MULTILINE)
_IMPORT = re.compile(r"\s*common\.(\w+)(?:\s*->\s*(\w+))?\s*+(?:(?://|#)[^\n]*+\s*+)*+")
_NUMBER = r"(?:\d+\.?\d*|\.\d+)(?:[eE][+-]?\d+)?"
_COMMON = {
    "LF": r"\n",
    "CR": r"\r",
    "NEWLINE": r"(?:\r?\n)+",
    "WS": r"[ \t\f\r\n]+",
    "WS_INLINE": r"[ \t]+",
    "DIGIT": r"\d",
    "HEXDIGIT": "[0-9a-fA-F]",
    "INT": r"\d+",
    "SIGNED_INT": r"[+-]?\d+",
    "NUMBER": _NUMBER,
    "SIGNED_NUMBER": f"[+-]?{_NUMBER}",
    "LETTER": "[A-Za-z]",
    "WORD": "[A-Za-z]+",
    "CNAME": r"[A-Za-z_]\w*",
}
_LONGEST = 30_000


def as_regex(grammar: str) -> str:
    """The regex is for `regexes.translate`. Raises `UnsupportedRegexError` if there is none."""
    bodies: dict[str, str] = {}
    regexes: dict[str, str] = {}
    pieces = _DEFINITION.split(grammar)[1:]
    for name, directive, body in zip(pieces[::3], pieces[1::3], pieces[2::3], strict=True):
        if name:
            bodies[name] = body
        elif directive == "%import" and (imported := _IMPORT.fullmatch(body)) and imported[1] in _COMMON:
            regexes[imported[2] or imported[1]] = _COMMON[imported[1]]
        else:
            raise UnsupportedRegexError(f"it uses {directive}")

    def expand(name: str) -> str:
        if name not in regexes:
            if name not in bodies:  # A rule is taken out while it is being expanded.
                raise UnsupportedRegexError("a rule is recursive or missing")
            parts, length = [], 0
            for piece in _PIECE.finditer(bodies.pop(name)):
                parts.append(f"(?:{expand(piece['name'])})" if piece["name"] else _regex(piece))
                if (length := length + len(parts[-1])) > _LONGEST:
                    raise UnsupportedRegexError("it is too large")
            regexes[name] = "".join(parts)
        return regexes[name]

    try:
        return expand("start")
    except (RecursionError, json.JSONDecodeError):
        raise UnsupportedRegexError("it is nested too deeply or has a malformed string") from None


def _regex(piece: re.Match[str]) -> str:
    if piece["skipped"]:
        return ""
    if piece["first"]:
        return f"[{escape(json.loads(piece['first']))}-{escape(json.loads(piece['last']))}]"
    if piece["string"]:
        return f"(?{piece['any_case'] or ''}:{escape(json.loads(piece['string']))})"
    if piece["regex"]:
        return f"(?{piece['flags']}:{piece['regex']})"
    if piece["fewest"]:
        return f"{{{piece['fewest']},{piece['most'] or piece['fewest']}}}"
    if piece["operator"]:
        return {"[": "(?:(?:", "]": ")?)", "(": "(?:"}.get(piece[0], piece[0])
    raise UnsupportedRegexError(f"it uses {piece[0]!a}")
