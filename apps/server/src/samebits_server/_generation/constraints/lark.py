"""Builds grammars in llguidance's dialect of Lark.

A client's text enters a grammar only JSON-encoded, which Lark reads as one literal, or as an escaped regex. A client's
own grammar stays a separate document.
"""

import functools
import hashlib
import json
import re
from collections.abc import Mapping
from typing import Any

import attrs
import llguidance

OWN = "\0"
LIMITS = llguidance.LLParserLimits(
    verbose_errors=False, max_items_in_row=20_000, step_max_items=200_000, step_lexer_fuel=1_000_000
)

# The spacing that templates render, so that the next turn's prompt repeats the same tokens.
_SPACING = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}


@attrs.define
class Rules:
    """A grammar under construction. Each method returns an expression that may stand in another rule.

    Rules are named after their content, so equal ones are kept once and sets of rules can be merged.
    """

    _definitions: dict[str, str] = attrs.field(factory=dict)
    _subgrammars: dict[str, str] = attrs.field(factory=dict)
    size: int = 0
    """How many characters have been written, those of repeated rules too."""

    def rule(self, expression: str, attributes: str = "") -> str:
        name = f"rule_{_digest(attributes + expression)}"
        return self._define(name, f"{name}{attributes}: {expression}")

    def terminal(self, expression: str) -> str:
        """One lexeme. Only here may regexes be combined with `&` and `~`."""
        name = f"TERMINAL_{_digest(expression).upper()}"
        return self._define(name, f"{name}: {expression}")

    def parametric(self, *definitions: str) -> str:
        """Rules that pass a 64-bit value along. In their names, `OWN` stands for the name that is returned."""
        text = "\n".join(definitions)
        name = f"rule_{_digest(text)}"
        return self._define(name, text.replace(OWN, name))

    def json(self, schema: Mapping[str, Any], **options: object) -> str:
        return self.rule("%json " + literal({**schema, "x-guidance": _SPACING | options}))

    def subgrammar(self, lark: str) -> str:
        name = f"grammar_{_digest(lark)}"
        self.size += len(lark)
        self._subgrammars[name] = lark
        return f"@{name}"

    def merge(self, other: "Rules") -> None:
        for name, definition in other._definitions.items():
            self._define(name, definition)
        for lark in other._subgrammars.values():
            self.subgrammar(lark)

    def grammar(self, start: str) -> str:
        main = {"lark_grammar": "\n".join([f"start: {start}", *self._definitions.values()])}
        others = [{"name": name, "lark_grammar": lark} for name, lark in self._subgrammars.items()]
        return json.dumps({"grammars": [main, *others]})

    def problem(self, start: str) -> str | None:
        """Why llguidance cannot compile the grammar, if it cannot."""
        matcher = byte_matcher(self.grammar(start))
        return cause(matcher.get_error()) if matcher.is_error() else None

    def _define(self, name: str, definition: str) -> str:
        self._definitions[name] = definition
        self.size += len(definition)
        return name


def byte_matcher(grammar: str) -> llguidance.LLMatcher:
    """A matcher whose tokens are bytes. It is quick to make, and needs no model."""
    return llguidance.LLMatcher(_byte_tokenizer(), grammar, log_level=0, limits=LIMITS)


def literal(value: object) -> str:
    """JSON allows a raw DEL character in a string, and Lark does not."""
    return json.dumps(value, ensure_ascii=False).replace("\x7f", r"\u007f")


def marker(text: str, added_tokens: Mapping[str, int]) -> str:
    """A tag such as `<tool_call>`: its token if it has one, and else its text."""
    return f"<[{added_tokens[text]}]>" if text in added_tokens else literal(text)


def cause(error: str) -> str:
    """llguidance's error as one line, without positions in our grammar or quotes from it, which no client has seen."""
    if "symbols.len()" in error:
        return "it has too many rules"
    first, *rest = error.splitlines() or [""]
    details = [line.removeprefix("error: ") for line in rest if line.startswith("error: ")]
    first = re.sub(
        r"(at )?\d+\(\d+\): |at EOF: |failed to compile JSON schema: |:\s+\(And .*|\. Enable 'coerce_one_of'.*",
        "",
        first,
    )
    return " ".join([first, *details[:1]]).rstrip(": ")


@functools.cache
def _byte_tokenizer() -> llguidance.LLTokenizer:
    return llguidance.LLTokenizer("byte", slices=[])


def _digest(text: str) -> str:
    return hashlib.blake2b(text.encode(errors="surrogatepass"), digest_size=8).hexdigest()
