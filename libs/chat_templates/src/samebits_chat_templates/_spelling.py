"""Records in a call's id how the model wrote the call, so that the next prompt repeats the same tokens.

Clients parse arguments and serialise them again, which may reorder keys and loses the difference between `true` and
`True`. They do return the id. So its suffix lists the call's keys in order, each as two letters that hold a hash of
the key and the style of its value. Applying a suffix never changes what the arguments mean, so a wrong one costs
only a cache miss. A long call gets its id when it starts to stream; keys after that point stay as the client sent them.
"""

import json
import re
import string
import zlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from itertools import takewhile
from typing import Any

import attrs

_MAX_KEYS = 10  # With them an id stays within the 40 characters that OpenAI's API takes.
_DIGITS = string.digits + string.ascii_letters
_SUFFIX = re.compile(rf"(?<=[0-9a-f]{{12}})_([ST])((?:[{_DIGITS}]{{2}}){{0,{_MAX_KEYS}}})\Z")
_STYLES: tuple[Callable[[Any], Any], ...] = (
    lambda value: value,  # As the template prints it.
    lambda value: f"{value}.0" if type(value) is int else str(value) if type(value) is float else value,  # 2.0, not 2.
    lambda value: json.dumps(value, ensure_ascii=False),
    lambda value: json.dumps(value, ensure_ascii=False, separators=(",", ":")),
    lambda value: json.dumps(value, ensure_ascii=False, indent=2),
    lambda value: json.dumps(value, ensure_ascii=False, indent=4),
    json.dumps,
    repr,
)
_NESTED = len(_STYLES)
"""In place of a style: this key is inside the value of the last key that has one."""
_HASHES = len(_DIGITS) ** 2 // (_NESTED + 1)


@attrs.define
class Spelling:
    _keys: list[tuple[int, int]] = attrs.field(factory=list)
    """The hash and the style of each."""
    marker_tokens: bool = False
    """Tags such as `</think>` in the values were the model's own tokens, and not spelled out."""

    @classmethod
    def of(cls, call_id: str) -> "Spelling":
        if not (suffix := _SUFFIX.search(call_id)):
            return cls()
        digits = [_DIGITS.index(digit) for digit in suffix[2]]
        codes = [high * len(_DIGITS) + low for high, low in zip(digits[::2], digits[1::2], strict=True)]
        return cls([divmod(code, _NESTED + 1) for code in codes], marker_tokens=suffix[1] == "T")

    @property
    def id_suffix(self) -> str:
        codes = (divmod(key * (_NESTED + 1) + style, len(_DIGITS)) for key, style in self._keys[:_MAX_KEYS])
        return ("_T" if self.marker_tokens else "_S") + "".join(_DIGITS[high] + _DIGITS[low] for high, low in codes)

    def add_key(self, key: str) -> None:
        self._keys.append((_hash(key), 0))

    def add_value(self, value: object, text: str | None) -> None:
        """Record the latest key's value, which is not a string. `text` is what the model wrote, in an XML call."""
        if text is not None:
            style = next((style for style, write in enumerate(_STYLES) if write(value) == text), 0)
            self._keys[-1] = self._keys[-1][0], style
        nested = [_hash(key) for key in dict.fromkeys(_nested_keys(value))]
        fits = len(self._keys) + len(nested) <= _MAX_KEYS
        if fits and json.dumps(_sorted_inside(value, nested)) == json.dumps(value):  # Objects may differ in order.
            self._keys += [(key, _NESTED) for key in nested]

    def apply(self, arguments: Mapping[str, Any], *, xml: bool) -> Mapping[str, Any]:
        """The arguments in the model's order. For an XML template, values are replaced by the text that it wrote."""
        ordered, rest = {}, dict(arguments)
        for index, (hashed, style) in enumerate(self._keys):
            if style == _NESTED or (key := next((key for key in rest if _hash(key) == hashed), None)) is None:
                continue
            nested = [inner for inner, _ in takewhile(lambda entry: entry[1] == _NESTED, self._keys[index + 1 :])]
            value = _sorted_inside(rest.pop(key), nested) if nested else rest.pop(key)
            ordered[key] = _STYLES[style](value) if xml and not isinstance(value, str) else value
        return ordered | rest


def _hash(key: str) -> int:
    return zlib.crc32(key.encode(errors="replace")) % _HASHES


def _nested_keys(value: object) -> Iterator[str]:
    if isinstance(value, dict):
        yield from value
        value = list(value.values())
    if isinstance(value, list):
        for item in value:
            yield from _nested_keys(item)


def _sorted_inside(value: Any, hashes: Sequence[int]) -> Any:
    if isinstance(value, Mapping):
        keys = sorted(value, key=lambda key: [*hashes, _hash(key)].index(_hash(key)))
        return {key: _sorted_inside(value[key], hashes) for key in keys}
    return [_sorted_inside(item, hashes) for item in value] if isinstance(value, list) else value
