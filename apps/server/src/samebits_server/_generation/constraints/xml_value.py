"""The grammar of one value in an XML call: a string is written raw, and anything else as JSON.

The parser gives a value its type by its text, so where a string is allowed beside other types, a string may not look
like one of them. llguidance's lexer never backtracks, so there a number or a word shares one lexeme with the strings.
"""

import math
import re
from collections.abc import Iterator, Sequence
from fractions import Fraction

from .lark import Rules, literal
from .regexes import ANY_TEXT, escape
from .schemas.json_schema import node_schema
from .schemas.nodes import Array, Constant, Node, Number, Object, Option, String, type_name
from .schemas.scalars import within

END_OF_VALUE = "\n</parameter>\n"

# Text that the parser could take for the call's own markup. Other XML, even with `<parameter>` elements, is allowed.
_TAGS = r"<parameter=|<function=|<\/(?:param|func|tool_call)[^<>\n]*>\s*<(?:\/function|\/?tool_call)>"
_LINES = r"<\/parameter>|<\/tool_call>"
_LAST_LINE = r"<\/par[a-z]*\s*"
_MARKUP = rf"(?:{ANY_TEXT}(?:{_TAGS})|(?:{ANY_TEXT}\n)?(?:{_LINES})){ANY_TEXT}|(?:{ANY_TEXT}\n)?{_LAST_LINE}"
_TAG_STARTS = ("/param", "parameter=", "function=", "/tool_call>", "tool_call>")
_SPACE = r"[\s\x1c-\x1f]*"
_INTEGER = "-?(?:0|[1-9][0-9]*)"
_STARTS_VALUE = r"""[\s\[\]{}("'0-9+.tfnTFN-]"""  # So a string may start with `[WIP]`.
_SPELLINGS = {
    "null": f"(?:null|None){_SPACE}",
    "boolean": f"(?:true|false|True|False){_SPACE}",
    "integer": _INTEGER + _SPACE,
    "number": rf"{_INTEGER}(?:\.[0-9]+)?(?:[eE][+-]?[0-9]+)?{_SPACE}",
    "array": rf"\[(?:{_STARTS_VALUE}{ANY_TEXT})?",
    "object": rf"\{{(?:{_STARTS_VALUE}{ANY_TEXT})?",
}
_SMALL_NUMBER = r"/[1-9](\.[0-9]{1,14})?[eE]-0?[1-9][0-9]?/"
_LARGEST = 10**19
_DECIMAL_PLACES = 9
_LONGEST_COUNTED = 4096
"""Counting characters makes a mask ten times as slow, which a limit that is hardly ever reached is not worth."""


def json_value(node: Node, rules: Rules) -> str:
    """llguidance writes bounded numbers without exponents, which would turn a model's `2.5e-05` into `2.5`."""
    value = rules.json(node_schema(node), lenient=True)
    if any(isinstance(option, Number) and _has_all_small_numbers(option) for option in node.options):
        return f"({value} | {rules.terminal(_SMALL_NUMBER)})"
    return value


def _has_all_small_numbers(number: Number) -> bool:
    bounded = number.limits and not number.integer and "multipleOf" not in number.limits
    return bool(bounded) and within(1e-99, number.limits) and within(1 - 2**-53, number.limits)


def xml_value(node: Node, types: frozenset[str], rules: Rules) -> str:
    """A value and its closing tag. `types` are those that the parser gives to this parameter."""
    end = literal(END_OF_VALUE)
    if node.unlimited:
        return rules.terminal(f"{_string(String(), '')} {end}")
    if "string" not in types:
        words = [literal(str(each.value)) for each in node.options if isinstance(each, Constant) and _is_word(each)]
        return f"({' | '.join([json_value(node, rules), *words])}) {end}"
    # If any string is allowed, so is one that the parser reads as another type whose values are all allowed.
    implied = {kind for kind in types if _allows_all(node, kind)} if String() in node.options else set()
    others = types - implied - {"string"}
    lookalike = "|".join(spelling for kind, spelling in _SPELLINGS.items() if kind in others)
    lookalike = lookalike and f"{_SPACE}(?:{lookalike})"
    texts = [text for option in node.options for text in _texts(option, others, lookalike)]
    containers = [option for option in node.options if _kind(option) in others & {"array", "object"}]
    values = [f"{rules.json(node_schema(Node(containers)), lenient=True)} {end}"] if containers else []
    if texts or not values:
        values.append(rules.terminal(f"({' | '.join(texts or [_string(String(), '')])}) {end}"))
    return f"({' | '.join(values)})"


def _texts(option: Option, others: frozenset[str], lookalike: str) -> Iterator[str]:
    match option:
        case String():
            yield _string(option, lookalike)
        case Constant(value=str(text)) if not (lookalike and re.fullmatch(lookalike, text)):
            yield literal(text)
        case Constant() if _kind(option) in others - {"array", "object"}:
            yield literal(literal(option.value))
            if _is_word(option):
                yield literal(str(option.value))
        case Number() if "integer" in others and (regex := _number(option, fractions="number" in others)):
            yield f"/{regex}/"


def _string(string: String, lookalike: str) -> str:
    """Negating `_MARKUP` beside a pattern or a length takes llguidance seconds, so there a coarser rule stands in."""
    longest = "" if string.longest is None or string.longest > _LONGEST_COUNTED else string.longest
    required = [f"(?s:.{{{string.shortest},{longest}}})", *string.regexes]
    excluded = [lookalike] if lookalike else []
    if string.regexes or longest != "" or string.shortest > 1:
        required.append(f"[^<]*(?:<{_starting_with_none(_TAG_STARTS)})*")
    else:
        excluded.append(_MARKUP)
    return f"({' & '.join([*(f'/{regex}/' for regex in required), *(f'~/{regex}/' for regex in excluded)])})"


def _starting_with_none(words: Sequence[str]) -> str:
    """A regex for the text up to the next `<`, if it starts with none of the words."""
    rests = {word[0]: [other[1:] for other in words if other[0] == word[0]] for word in words}
    branches = [escape(letter) + _starting_with_none(rest) for letter, rest in rests.items() if "" not in rest]
    other = f"[^<{escape(''.join(rests))}][^<]*"
    return f"(?:{'|'.join([other, *branches])})?"


def _is_word(option: Option) -> bool:
    """`true`, `false` or `null`, which some templates print as Python does."""
    return _kind(option) in ("boolean", "null")


def _kind(option: Option) -> str:
    return type_name(option.value) if isinstance(option, Constant) else type(option).__name__.lower()


def _allows_all(node: Node, kind: str) -> bool:
    if kind in ("boolean", "null"):
        values = {option.value for option in node.options if isinstance(option, Constant) and _kind(option) == kind}
        return len(values) == (2 if kind == "boolean" else 1)
    return any(_is_unlimited(option, kind) for option in node.options)


def _is_unlimited(option: Option, kind: str) -> bool:
    match option:
        case Number():
            return not option.limits and (kind == "integer" or (kind == "number" and not option.integer))
        case Array(prefix=[], fewest=0, most=None):
            return kind == "array" and option.rest.unlimited
        case Object(fewest=0, most=None):
            return kind == "object" and option.additional.unlimited and not (option.properties or option.patterns)
    return False


def _number(number: Number, *, fractions: bool) -> str:
    """A regex for the numbers in the range, with no exponent. `multipleOf` is not enforced."""
    first, last = _scaled_range(number, 1)
    forms = [*_digits(max(first, 0), last), *(f"-{digits}" for digits in _digits(max(-last, 1), -first))]
    for places in range(1, _DECIMAL_PLACES + 1) if fractions and not number.integer else ():
        first, last = _scaled_range(number, 10**places)
        forms += _decimals(max(first, 0), last, places)
        forms += [f"-{digits}" for digits in _decimals(max(-last, 1), -first, places)]
    return "|".join(forms)


def _scaled_range(number: Number, scale: int) -> tuple[int, int]:
    """The first and last integer that is in the range once it is divided by `scale`."""
    bounds = {"minimum": -_LARGEST, "exclusiveMinimum": -_LARGEST, "maximum": _LARGEST, "exclusiveMaximum": _LARGEST}
    low, above, high, below = (Fraction(str(number.limits.get(key, far))) * scale for key, far in bounds.items())
    return max(math.ceil(low), math.floor(above) + 1), min(math.floor(high), math.ceil(below) - 1)


def _decimals(low: int, high: int, places: int) -> Iterator[str]:
    """Regexes for a range of natural numbers, with a decimal point before their last `places` digits."""
    scale = 10**places
    first, last = -(-low // scale), (high + 1) // scale - 1  # The whole parts that take every fraction.
    if wholes := "|".join(_digits(first, last)):
        yield rf"(?:{wholes})\.[0-9]{{{places}}}"
    for whole in sorted({low // scale, high // scale}) if low <= high else ():
        if not first <= whole <= last:
            # With a 1 before them, the fractions keep their leading zeros.
            start, end = (min(max(bound - whole * scale, 0), scale - 1) + scale for bound in (low, high))
            yield rf"{whole}\.(?:{'|'.join(digits[1:] for digits in _digits(start, end))})"


def _digits(low: int, high: int) -> Iterator[str]:
    """Regexes for the natural numbers in a range: from `low` on, the widest run of trailing digits that fits."""
    while low <= high:
        width = 0
        while low and low % 10 ** (width + 1) == 0 and low + 10 ** (width + 1) - 1 <= high:
            width += 1
        head, digit = divmod(low // 10**width, 10)
        count = min(10 - digit, (high + 1 - low) // 10**width)
        yield f"{head or ''}[{digit}-{digit + count - 1}][0-9]{{{width}}}"
        low += count * 10**width
