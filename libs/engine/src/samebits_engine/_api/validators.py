"""Checks on values that callers hand in. Each returns a plain Python value, or raises an error that names the field.

NumPy's scalars count as numbers. Booleans and NaN do not.
"""

import numbers
import os
import reprlib
from collections.abc import Callable
from typing import Any, NoReturn

import numpy as np

Check = Callable[[Any, str], Any]
"""Takes a value and its name."""

INT32_MAX = 2**31 - 1


class InvalidValueError(Exception):
    """Raised by a check. `checked` turns it into the error of the class that is being made."""


def refuse(name: str, expected: str, value: object) -> NoReturn:
    huge = isinstance(value, int) and value.bit_length() > 128
    raise InvalidValueError(f"{name} must be {expected}, not {'a huge integer' if huge else reprlib.repr(value)}")


def integer(low: int | None = None, high: int | None = None) -> Check:
    bounds = "" if low is None else f" of at least {low}" if high is None else f" from {low} to {high}"

    def check(value: Any, name: str) -> int:
        whole = isinstance(value, numbers.Integral) and not isinstance(value, bool)
        if not whole or (low is not None and value < low) or (high is not None and value > high):
            refuse(name, f"an integer{bounds}", value)
        return int(value)

    return check


def number(low: float, high: float) -> Check:
    def check(value: Any, name: str) -> float:
        real = isinstance(value, numbers.Real) and not isinstance(value, bool)
        if not real or not low <= value <= high:
            refuse(name, f"a number from {low} to {high}", value)
        return float(value)

    return check


def instance(kind: type) -> Check:
    def check(value: Any, name: str) -> Any:
        if not isinstance(value, kind):
            refuse(name, f"{'an' if kind.__name__[0] in 'AEIOU' else 'a'} {kind.__name__}", value)
        return value

    return check


def path(value: Any, name: str) -> Any:
    return value if isinstance(value, str | os.PathLike) else refuse(name, "a path", value)


def one_of(*known: object) -> Check:
    *others, last = map(repr, known)

    def check(value: Any, name: str) -> Any:
        if value not in known:
            refuse(name, f"{', '.join(others)} or {last}", value)
        return value

    return check


def optional(check: Check) -> Check:
    return lambda value, name: None if value is None else check(value, name)


def naturals(value: Any, name: str) -> tuple[int, ...]:
    """Token ids or positions. A prompt can be long, so plain integers are checked without a Python loop."""
    if isinstance(value, str | bytes) or not np.iterable(value):
        refuse(name, "a list of integers", value)
    values = tuple(value)
    if set(map(type, values)) == {int} and min(values) >= 0 and max(values) <= INT32_MAX:
        return values
    natural = integer(0, INT32_MAX)
    return tuple(natural(item, f"{name}[{index}]") for index, item in enumerate(values))


def checked(made: object, error: type[ValueError], **checks: Check) -> None:
    """Check fields of a frozen instance that is being made, and replace each by its plain value."""
    try:
        for name, check in checks.items():
            object.__setattr__(made, name, check(getattr(made, name), name))
    except InvalidValueError as invalid:
        raise error(str(invalid)) from None
