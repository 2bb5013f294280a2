"""Typed access to a request's JSON, where every value knows its own path.

A missing key and a null are the same. A value of the wrong type raises a `ChatError` that names its path.
The fields of one request share a record of the keys that were asked for, from which `unread` lists the others.
"""

import re
import reprlib
import sys
from collections.abc import Iterator, Sequence
from typing import Any, TypeVar

import attrs

from .._errors import ChatError

T = TypeVar("T")
Word = TypeVar("Word", bound=str)


@attrs.define
class _Reads:
    """What has been read of one request. Objects and lists are known by their `id`."""

    opened: dict[int, set[str]] = attrs.field(factory=dict)
    """The keys that were asked for in each object. A list whose items were read is here too, with no keys."""
    closed: set[int] = attrs.field(factory=set)
    """The objects that were used or skipped as a whole."""
    skipped: dict[str, None] = attrs.field(factory=dict)

    def unread(self, value: Any, path: str) -> Iterator[str]:
        if id(value) not in self.opened or id(value) in self.closed:
            return
        if isinstance(value, list):
            for item in value:
                yield from self.unread(item, f"{path}[]")
            return
        for key, item in value.items():
            inner = f"{path}.{key}" if path else key
            if key in self.opened[id(value)]:
                yield from self.unread(item, inner)
            elif item not in (None, "", [], {}):
                yield inner


class Field:
    """A value in a parsed JSON body, as in `Field(body)["stream_options"]["include_usage"].flag()`."""

    __slots__ = ("_key", "_parent", "_reads", "value")

    def __init__(self, value: Any, parent: "Field | None" = None, key: str | int = "") -> None:
        self.value = value
        self._parent = parent
        self._key = key
        self._reads: _Reads = _Reads() if parent is None else parent._reads

    def __getitem__(self, key: str) -> "Field":
        if self.value is None:
            return Field(None, self, key)
        value = self.mapping().get(key)
        asked = self._reads.opened.setdefault(id(self.value), set())
        if value is not None:
            asked.add(key)
        return Field(value, self, key)

    @property
    def given(self) -> bool:
        return self.value is not None

    @property
    def path(self) -> str:
        if self._parent is None:
            return ""
        step = f"[{self._key}]" if isinstance(self._key, int) else f".{self._key}"
        return (self._parent.path + step).removeprefix(".")

    def error(self, problem: str) -> ChatError:
        return ChatError(problem, self.path) if self.path else ChatError(f"the request {problem}")

    def mismatch(self, expected: str) -> ChatError:
        found = f"not {reprlib.repr(self.value)}" if self.given else "but is missing"
        return self.error(f"must be {expected}, {found}")

    def skip(self) -> None:
        """Record that this value, if it is given, has no effect. `unread` then lists it, with its `type`."""
        if self.given:
            kind = self.value.get("type") if isinstance(self.value, dict) else None
            path = re.sub(r"\[\d+]", "[]", self.path)
            self._reads.skipped[f"{path} of type {kind}" if isinstance(kind, str) else path] = None
            self._reads.closed.add(id(self.value))

    def verbatim(self) -> dict[str, Any]:
        """An object that is passed on whole, so that none of its keys is `unread`."""
        self._reads.closed.add(id(self.mapping()))
        return self.mapping()

    def unread(self) -> list[str]:
        """The paths that were skipped or never asked for, without indices, as in `messages[].audio`.

        Empty values are not listed, nor is anything inside an object from which no key was asked for.
        """
        return list(dict.fromkeys([*self._reads.skipped, *self._reads.unread(self.value, self.path)]))

    def text(self) -> str:
        return self._of_type(str, "a string")

    def optional_text(self) -> str | None:
        return self.text() if self.given else None

    def texts(self) -> list[str]:
        """A list of strings, or one string; a missing list has none."""
        return [self.value] if isinstance(self.value, str) else self._list_of(str, "a string or a list of strings")

    def name(self) -> str:
        if not self.text():
            raise self.error("must not be empty")
        return self.text()

    def mapping(self) -> dict[str, Any]:
        return self._of_type(dict, "an object")

    def optional_mapping(self) -> dict[str, Any] | None:
        return self.mapping() if self.given else None

    def flag(self, default: bool = False) -> bool:
        return self._of_type(bool, "true or false") if self.given else default

    def integer(self) -> int:
        """JSON has one type of number, so 2.0 is an integer too."""
        if type(self.value) is not int and not (isinstance(self.value, float) and self.value.is_integer()):
            raise self.mismatch("an integer")
        return int(self.value)

    def optional_integer(self) -> int | None:
        return self.integer() if self.given else None

    def integers(self) -> list[int]:
        """A missing list has none."""
        return self._list_of(int, "a list of integers")

    def optional_number(self) -> float | None:
        if not self.given:
            return None
        if type(self.value) not in (int, float):
            raise self.mismatch("a number")
        if not abs(self.value) <= sys.float_info.max:
            raise self.error("must be a finite number")
        return float(self.value)

    def choice(self, options: Sequence[Word]) -> Word:
        if self.value not in options:
            raise self.mismatch("one of " + ", ".join(options))
        return options[options.index(self.value)]

    def items(self) -> list["Field"]:
        """The elements of a list; a missing list has none."""
        values = self._of_type(list, "a list") if self.given else []
        if values:
            self._reads.opened[id(values)] = set()
        return [Field(value, self, index) for index, value in enumerate(values)]

    def required_items(self) -> list["Field"]:
        if not (items := self.items()):
            raise self.mismatch("a list that is not empty")
        return items

    def _list_of(self, kind: type[T], expected: str) -> list[T]:
        """Types are compared exactly, because Python counts true and false as integers."""
        values: list[T] = self._of_type(list, expected) if self.given else []
        if any(type(value) is not kind for value in values):
            raise self.mismatch(expected)
        return values

    def _of_type(self, kind: type[T], expected: str) -> T:
        if not isinstance(self.value, kind):
            raise self.mismatch(expected)
        return self.value


def as_field(body: object) -> Field:
    """A caller who passes a `Field` can ask it afterwards what was not read."""
    return body if isinstance(body, Field) else Field(body)
