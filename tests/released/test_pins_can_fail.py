"""The pins notice each kind of break, and let each kind of addition pass."""

import argparse
import enum
import shutil
from pathlib import Path
from typing import Protocol

import attrs
import pytest

from pin_commands import describe_parser
from pin_compare import breaks
from pin_http import describe_metrics, list_fields
from pin_models import CASES, run
from pin_python import describe


def python_breaks(released, current):
    return list(breaks(describe("name", released), describe("name", current)))


def ours(cls):
    cls.__module__ = "samebits_example"
    return cls


@pytest.mark.parametrize(
    ("current", "fault"),
    [
        (lambda a, b=1, *, c=2: 0, None),
        (lambda a=0, b=1, d=3, c=2, *more, e=4, **others: 0, None),
        (lambda a, *, c=2: 0, "b (positional or keyword) is gone"),
        (lambda a, d=3, b=1, *, c=2: 0, "b (positional or keyword) is gone or has moved"),
        (lambda a, *, b=1, c=2: 0, "b (positional or keyword) is gone"),
        (lambda a, /, b=1, *, c=2: 0, "a (positional or keyword) is gone"),
        (lambda a, b=1, *, see=2: 0, "c (keyword only) is gone"),
        (lambda a, b=5, *, c=2: 0, "b has lost its default of 1"),
        (lambda a, b=1, *, c: 0, "c has lost its default of 2"),
        (lambda a, b=1, *, c=2, d: 0, "d is new and has no default"),
        (7, "parameters is gone"),
    ],
)
def test_parameters(current, fault):
    found = python_breaks(lambda a, b=1, *, c=2: 0, current)
    assert fault in found[0] if fault else found == []


def test_members_bases_fields_and_values():
    @ours
    class Released(ValueError):
        def __init__(self):
            self.limit = self._hidden = 1

        def explain(self): ...

    @ours
    class Current(Exception):
        def __init__(self): ...

    gone = ["bases: ValueError is gone", "members > limit is gone", "members > explain is gone"]
    assert python_breaks(Released, Current) == gone
    assert python_breaks(Current, Released) == []
    assert python_breaks(*(ours(attrs.make_class("Pair", list(order))) for order in ("ab", "ba")))
    assert python_breaks(*(enum.Enum("Reason", {"STOP": value}) for value in ("stop", "end")))
    assert python_breaks(16, 32) == ["value was 16 and is 32"]


def test_a_protocol_may_not_ask_for_more():
    @ours
    class Released(Protocol):
        def read(self): ...

    @ours
    class Current(Released, Protocol):
        def write(self): ...

    assert python_breaks(Released, Current) == ["required: write is new"]


def parser(**changes):
    arguments = {"--store": {}, "--store-size": {"type": float, "default": 1}, "--role": {"choices": ["a", "b"]}}
    root = argparse.ArgumentParser()
    command = root.add_subparsers().add_parser("serve")
    for name, settings in (arguments | changes).items():
        if settings is not None:
            command.add_argument(name, **settings)
    return describe_parser(root)


@pytest.mark.parametrize(
    ("changes", "fault"),
    [
        ({"--new": {}, "model": {"nargs": "?"}, "--role": {"choices": ["c", "b", "a"]}}, None),
        ({"--store": None}, "--store is gone"),
        ({"--store": {"action": "store_true"}}, "--store > value counts: 1 is gone"),
        ({"--store-size": {"type": float, "default": 2}}, "default was '1' and is '2'"),
        ({"--store-size": {"type": int, "default": 1}}, "accepts: 0.5 is gone"),
        ({"--role": {"choices": ["a"]}}, "choices: b is gone"),
        ({"--new": {"required": True}}, "required: --new is new"),
        ({"model": {}}, "model is new and has no default"),
    ],
)
def test_flags(changes, fault):
    found = list(breaks(parser(), parser(**changes)))
    assert fault in found[0] if fault else found == []


@pytest.mark.parametrize(
    ("current", "faults"),
    [
        ({"items": [{"type": "text", "count": 2.5, "new": 1}]}, []),
        ({"items": [{"type": "text"}]}, [": reply.items[].count: number is gone"]),
        ({"items": [{"type": "text", "count": "1"}]}, [": reply.items[].count: number is gone"]),
        ({"items": [{"type": "words", "count": 1}]}, [": reply.items[].type = text is gone"]),
    ],
)
def test_reply_fields(current, faults):
    released = list(list_fields({"items": [{"type": "text", "count": 1}]}, "reply"))
    assert list(breaks(released, list(list_fields(current, "reply")))) == faults


@pytest.mark.parametrize(("old", "new"), [("used", "held"), ("gauge", "untyped"), ("tier", "level"), ("host", "ram")])
def test_metrics(old, new):
    text = '# TYPE used gauge\nused{tier="host"} 1\n'
    assert list(breaks(describe_metrics(text), describe_metrics(text + 'used{tier="disk"} 1\nmore 1\n'))) == []
    assert len(list(breaks(describe_metrics(text), describe_metrics(text.replace(old, new))))) == 1


def test_a_store_that_cannot_be_read_shows_as_no_hits(tmp_path):
    store = shutil.copytree(Path(__file__).parent / "2c17762" / "store", tmp_path / "store")
    for block in store.glob("*.block"):
        block.write_bytes(block.read_bytes()[:-1])
    assert run(tmp_path / "model", CASES["dense"], store)[1] == [0, 0]
