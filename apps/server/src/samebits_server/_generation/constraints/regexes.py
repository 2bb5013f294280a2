r"""Translates regular expressions, as JavaScript and Python write them, to llguidance's dialect.

The result matches a whole text and has no anchors. Every character but letters and digits is escaped, so it can stand
between slashes in a grammar. `\d` and `\w` are ASCII, as JSON Schema specifies.
"""

import re
from collections.abc import Iterator

import attrs

ANY_TEXT = "(?s:.*)"

_HEX = "[0-9a-fA-F]"
_ESCAPE = rf"\\(?:[pP]\{{[\w=^ -]+\}}|[ux]\{{{_HEX}{{1,6}}\}}|u{_HEX}{{4}}|x{_HEX}{{2}}|c[A-Za-z]|.)"
_GROUP = r"\((?:\?(?:[is]*:|P?<[A-Za-z_]\w*>|<?.))?"
_QUANTIFIER = re.compile(r"([*+?]|\{(?:[0-9]+(?:,[0-9]*)?|,[0-9]+)\})\??")
_PIECE = re.compile(rf"\[(?:\\.|[^\]\\])*+\]|{_ESCAPE}|{_GROUP}|{_QUANTIFIER.pattern}|.", re.DOTALL)
_MEMBER = re.compile(rf"{_ESCAPE}|.", re.DOTALL)
_CLASSES = {"d": "[0-9]", "D": "[^0-9]", "w": "[0-9A-Za-z_]", "W": "[^0-9A-Za-z_]", "s": r"\s", "S": r"\S"}
_CONTROLS = {"n": "\n", "r": "\r", "t": "\t", "f": "\f", "v": "\v", "0": "\0"}
_STARTS, _ENDS = ("^", r"\A"), ("$", r"\Z", r"\z")
_DEPTH = 50


class UnsupportedRegexError(ValueError):
    """The message completes the sentence "It cannot be enforced, because ..."."""


@attrs.frozen
class _Group:
    flags: str
    branches: list[list["_Item"]]


@attrs.define
class _Item:
    atom: str | _Group
    quantifier: str = ""


def translate(pattern: str, *, search: bool) -> str:
    """With `search`, the pattern may match anywhere in the text unless it is anchored, as in JSON Schema."""
    flags = re.match(r"\(\?([is]+)\)", pattern)
    pieces = (match[0] for match in _PIECE.finditer(pattern, flags.end() if flags else 0))
    padding = ANY_TEXT if search else ""
    return _write(_read(pieces, flags[1] if flags else "", depth=0), padding, padding)


def escape(text: str) -> str:
    """A regex that matches just this text."""
    return "".join(letter if letter.isascii() and letter.isalnum() else rf"\x{{{ord(letter):x}}}" for letter in text)


def _read(pieces: Iterator[str], flags: str, depth: int) -> _Group:
    if depth > _DEPTH:
        raise UnsupportedRegexError("its groups are nested too deeply")
    group = _Group(flags, [[]])
    for piece in pieces:
        branch = group.branches[-1]
        if piece == ")" and depth:
            return group
        if piece == "|":
            group.branches.append([])
        elif piece.startswith("("):
            branch.append(_Item(_read(pieces, _flags(piece), depth + 1)))
        elif quantifier := _QUANTIFIER.fullmatch(piece):
            if not branch or branch[-1].quantifier:
                raise UnsupportedRegexError("a quantifier has nothing to repeat")
            branch[-1].quantifier = quantifier[1].replace("{,", "{0,")
        elif piece in (")", "[", "\\"):
            raise UnsupportedRegexError(f"it has a stray {piece}")
        else:
            branch.append(_Item(piece))
    if depth:
        raise UnsupportedRegexError("a group is not closed")
    return group


def _flags(opener: str) -> str:
    if opener == "(" or re.fullmatch(r"\(\?P?<\w+>", opener):
        return ""
    if flags := re.fullmatch(r"\(\?([is]*):", opener):
        return flags[1]
    raise UnsupportedRegexError(f"lookaround and other groups that start with {opener!a} are not supported")


def _write(group: _Group, before: str | None, after: str | None) -> str:
    """`before` and `after` are what may surround a branch that has no anchor, or None in the middle of the pattern."""
    return f"(?{group.flags}:{'|'.join(_write_branch(branch, before, after) for branch in group.branches)})"


def _write_branch(items: list[_Item], before: str | None, after: str | None) -> str:
    if items and before is not None and items[0].atom in _STARTS and not items[0].quantifier:
        items, before = items[1:], ""
    if items and after is not None and items[-1].atom in _ENDS and not items[-1].quantifier:
        items, after = items[:-1], ""
    parts = []
    for index, item in enumerate(items):
        start, end = before if index == 0 else None, after if index == len(items) - 1 else None
        if isinstance(item.atom, _Group) and not item.quantifier:
            parts.append(_write(item.atom, start, end))
        else:
            atom = _write(item.atom, None, None) if isinstance(item.atom, _Group) else _write_atom(item.atom)
            parts.append((start or "") + atom + item.quantifier + (end or ""))
    return "".join(parts) if items else before or after or ""


def _write_atom(atom: str) -> str:
    if atom in _STARTS + _ENDS:
        raise UnsupportedRegexError("an anchor is supported only at the start or the end")
    if atom.startswith("["):
        return _write_class(atom[1:-1])
    return "." if atom == "." else _write_member(atom)


def _write_class(inside: str) -> str:
    if re.search(r"\[:\^?[a-z]+:$", inside):
        raise UnsupportedRegexError("POSIX classes are not supported")
    negated = inside.startswith("^")
    members = _MEMBER.findall(inside, negated)
    if not members:
        return r"[\s\S]" if negated else r"[^\s\S]"
    written = [_write_member("\b" if member == r"\b" else member) for member in members]
    single = [not text.startswith(("[", r"\s", r"\S", r"\p", r"\P")) for text in written]
    index = 1
    while index < len(members) - 1:
        is_range = members[index] == "-" and single[index - 1] and single[index + 1]
        if is_range:
            written[index] = "-"
        index += 3 if is_range else 1
    return f"[{'^' if negated else ''}{''.join(written)}]"


def _write_member(member: str) -> str:
    """One character, or a class that is written as an escape."""
    if len(member) == 1:
        return escape(member)
    kind, rest = member[1], member[2:]
    if kind in _CLASSES:
        return _CLASSES[kind]
    if kind in "pP" and rest:
        return member
    if kind in "ux" and rest:
        return rf"\x{{{rest.strip('{}')}}}"
    if kind == "c" and rest:
        return escape(chr(ord(rest) % 32))
    if kind.isascii() and kind.isalnum() and kind not in _CONTROLS:
        raise UnsupportedRegexError(f"{member} is not supported, nor is any word boundary or backreference")
    return escape(_CONTROLS.get(kind, kind))
