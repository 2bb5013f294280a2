"""Merges the keywords for strings, numbers and constants, and keeps those that llguidance can compile."""

import json
import math
import operator
from collections.abc import Sequence
from fractions import Fraction
from typing import Any, TypeGuard

from ...._limits import REGEX_CHARACTERS
from ..lark import Rules, byte_matcher
from ..regexes import UnsupportedRegexError, escape, translate
from .alternatives import EXCLUDED, TYPES, Alternative, declared_types, member
from .effort import Effort
from .formats import FORMATS
from .json_schema import option_schema
from .nodes import Constant, Number, String, type_name

_LARGEST_COUNT = 1_000_000
_LARGEST_BOUND = 1e18
_PROBE_STEPS = 100
_COMPARISONS = {
    "minimum": operator.ge,
    "exclusiveMinimum": operator.gt,
    "maximum": operator.le,
    "exclusiveMaximum": operator.lt,
}


class Scalars:
    def __init__(self, effort: Effort) -> None:
        self._spend = effort.spend
        self._problems = effort.problems

    def problem(self, schema: dict[str, Any]) -> str | None:
        """Why llguidance cannot compile a schema, if it cannot."""
        key = json.dumps(schema)
        if key not in self._problems:
            self._spend(_PROBE_STEPS + len(key) // 10)
            rules = Rules()
            self._problems[key] = rules.problem(rules.json(schema))
        return self._problems[key]

    def regex(self, pattern: str) -> str | None:
        """The value of `pattern` as a regex for the whole string, or None if it cannot be enforced."""
        if len(pattern) > REGEX_CHARACTERS:
            return None
        self._spend(1 + len(pattern) // 10)
        try:
            regex = translate(pattern, search=True)
        except UnsupportedRegexError:
            return None
        return None if self.problem(option_schema(String((regex,)))) else regex

    def matches(self, regex: str, text: str) -> bool:
        """llguidance takes linear time, where Python's `re` could be made to take years."""
        self._spend(_PROBE_STEPS // 10)
        matcher = byte_matcher(f"start: /{regex}/")
        return matcher.consume_tokens(list(text.encode(errors="replace"))) and matcher.is_accepting()

    def fits(self, string: String, text: str) -> bool:
        too_long = string.longest is not None and len(text) > string.longest
        return len(text) >= string.shortest and not too_long and all(self.matches(r, text) for r in string.regexes)

    def string(self, parts: Alternative) -> String | None:
        """None if no string fits. A format yields to the patterns, since Zod gives `time` a pattern with no zone."""
        shortest, longest = counts(parts, "minLength", "maxLength")
        if longest is not None and shortest > longest:
            return None
        string = String((), shortest, longest)
        patterns = [self.regex(part["pattern"]) for part in parts if member(part, "pattern", str)]
        if excluded := [value for part in parts for value in member(part, EXCLUDED, list) if isinstance(value, str)]:
            patterns.append(_anything_but(excluded))
        formats = [FORMATS.get(member(part, "format", str)) for part in parts]
        optional = [translate(regex, search=False) for regex in formats if regex]
        for regex in filter(None, [*patterns, *optional]):
            narrower = String((*string.regexes, regex), shortest, longest)
            if not (problem := self.problem(option_schema(narrower))):
                string = narrower
            elif _is_empty(problem) and regex in patterns:
                return None
        return string

    def number(self, parts: Alternative, *, integer: bool) -> Number | None:
        """None if no number fits. Bounds that no model would reach, such as the largest double, are skipped."""
        limits = {keyword: value for keyword, value in _limits(parts).items() if abs(value) < _LARGEST_BOUND}
        for kept in (limits, {keyword: limits[keyword] for keyword in limits if keyword != "multipleOf"}):
            number = Number(integer, kept)
            if not kept or not (problem := self.problem(option_schema(number))):
                return number
            if _is_empty(problem):
                return None
        return Number(integer, {})

    def constants(self, parts: Alternative, values: Sequence[Any]) -> list[Constant]:
        """Those of the values that fit. Arrays and objects are checked only for their type."""
        types = set(TYPES).intersection(*map(declared_types, parts))
        lists = [set(map(_identity, listed)) for part in parts for listed in listed_values(part)]
        excluded = {_identity(value) for part in parts for value in member(part, EXCLUDED, list)}
        string = self.string(tuple({**part, "format": None, EXCLUDED: None} for part in parts))
        limits = _limits(parts)

        def fits(value: Any) -> bool:
            kind, identity = type_name(_plain(value)), _identity(value)
            if kind not in types or identity in excluded:
                return False
            if kind == "string" and not (string and self.fits(string, value)):
                return False
            if kind in ("integer", "number") and not within(value, limits):
                return False
            return all(identity in listed for listed in lists)

        return [Constant(value) for value in values if fits(value)]


def listed_values(schema: Any) -> list[list[Any]]:
    """The values of `const` and those of `enum`, for each of the two that the schema has."""
    lists = [[schema["const"]]] if "const" in schema else []
    return [*lists, schema["enum"]] if isinstance(schema.get("enum"), list) else lists


def counts(parts: Alternative, lower: str, upper: str) -> tuple[int, int | None]:
    """The tightest values of a pair of keywords such as `minItems` and `maxItems`."""

    def values(keyword: str) -> list[int]:
        return [int(value) for part in parts if _is_number(value := part.get(keyword)) and 0 <= value < _LARGEST_COUNT]

    return max(values(lower), default=0), min(values(upper), default=None)


def within(value: float, limits: Any) -> bool:
    if not _is_number(value) or ("multipleOf" in limits and Fraction(str(value)) % Fraction(str(limits["multipleOf"]))):
        return False
    return all(compare(value, limits[keyword]) for keyword, compare in _COMPARISONS.items() if keyword in limits)


def _limits(parts: Alternative) -> dict[str, float]:
    limits: dict[str, float] = {}
    for part in parts:
        for inclusive, exclusive, tighter in (
            ("minimum", "exclusiveMinimum", max),
            ("maximum", "exclusiveMaximum", min),
        ):
            # In draft 4, the exclusive keyword is a flag on the inclusive one.
            bounds = {inclusive: part.get(inclusive)}
            bounds[exclusive] = part.get(inclusive if part.get(exclusive) is True else exclusive)
            for keyword, bound in bounds.items():
                if _is_number(bound):
                    limits[keyword] = tighter(bound, limits.get(keyword, bound))
        if _is_number(step := part.get("multipleOf", 0)) and step > 0:
            other = limits.get("multipleOf", step)
            whole = isinstance(step, int) and isinstance(other, int)
            limits["multipleOf"] = math.lcm(int(step), int(other)) if whole else max(step, other)
    return limits


def _anything_but(texts: Sequence[str]) -> str | None:
    """A regex for every other string: one that leaves the texts' trie at some point, or ends inside it."""
    prefixes = (
        {text[:length] for text in texts for length in range(len(text) + 1)} if sum(map(len, texts)) < 500 else ()
    )
    branches = []
    for prefix in sorted(prefixes):
        following = "".join(sorted({text[len(prefix) :][:1] for text in texts if text.startswith(prefix)}))
        departure = f"[^{escape(following)}](?s:.*)" if following else "(?s:.+)"
        branches.append(f"{escape(prefix)}(?:{departure}){'' if prefix in texts else '?'}")
    return f"(?:{'|'.join(branches)})" if branches else None


def _is_number(value: object) -> TypeGuard[float]:
    return type(value) is int or (type(value) is float and math.isfinite(value))


def _is_empty(problem: str) -> bool:
    return problem.startswith("Unsatisfiable")


def _plain(value: Any) -> Any:
    """JSON has one type of number, so 1.0 is the integer 1."""
    return int(value) if isinstance(value, float) and value.is_integer() else value


def _identity(value: Any) -> str:
    """Equal for equal JSON values. Python alone would take `true` for 1."""
    return json.dumps(_plain(value), sort_keys=True)
