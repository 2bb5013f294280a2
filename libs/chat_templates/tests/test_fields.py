"""`Field`'s readers of numbers and lists. The converters' tests cover its other methods."""

import math

import pytest

from samebits_chat_templates import ChatError, Field


@pytest.mark.parametrize(
    ("read", "value", "expected"),
    [
        (Field.integer, 2.0, 2),
        (Field.optional_integer, 0, 0),
        (Field.optional_integer, None, None),
        (Field.optional_number, 2, 2.0),
        (Field.optional_number, None, None),
        (Field.integers, [1, 2], [1, 2]),
        (Field.integers, None, []),
        (Field.texts, "ab", ["ab"]),
        (Field.texts, ["a", "b"], ["a", "b"]),
    ],
)
def test_a_value_is_read_as_its_type(read, value, expected):
    found = read(Field({"a": value})["a"])
    assert (found, type(found)) == (expected, type(expected))


@pytest.mark.parametrize(
    ("read", "values"),
    [
        (Field.integer, [None, True, 1.5, "1", math.inf]),
        (Field.optional_number, [False, "1", 10**400, -math.inf, math.nan]),
        (Field.integers, [1, [True], [1.0], [None]]),
        (Field.texts, [1, ["a", 1], {}]),
    ],
)
def test_a_value_of_another_type_is_refused_by_its_path(read, values):
    for value in values:
        with pytest.raises(ChatError, match=r"^a\.b: must be") as caught:
            read(Field({"a": {"b": value}})["a"]["b"])
        assert caught.value.field == "a.b"


def test_what_nobody_asked_for_is_listed_once_without_indices():
    parts = [{"text": "a", "extra": 0}, {"text": "b", "extra": 1}, {"type": "video", "url": "c"}]
    body = Field(
        {"parts": parts, "schema": {"a": 1}, "tool": {"a": 1, "b": 2}, "off": False, "none": None, "empty": []}
    )
    for part in body["parts"].items():
        if not part["text"].given:
            part.skip()
    body["schema"].mapping()
    body["tool"]["a"].integer()
    body["missing"].skip()
    assert body.unread() == ["parts[] of type video", "parts[].extra", "tool.b", "off"]
    body["tool"].verbatim()
    assert "tool.b" not in body.unread()
