"""Builds the grammar for structured output or a forced tool call, in llguidance's dialect of Lark.

Reasoning may come first. The rest uses the whitespace that templates render, so that the next turn's prompt repeats
the same tokens. A client's text enters a grammar only JSON-encoded, which Lark reads as one literal.
"""

import json
from collections.abc import Mapping, Sequence
from typing import Any

from samebits_chat_templates import Chat, ChatTemplate, Prompt, Tool

from .._errors import ApiError
from .._limits import SCHEMA_BYTES, check_limit

_SPACING = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
_ANY_TEXT = "/(?s:.*)/"
_END_OF_VALUE = json.dumps("\n</parameter>\n")
_REFERENCE_DEPTH = 8


def reply_grammar(chat: Chat, prompt: Prompt, template: ChatTemplate) -> str | None:
    """None if the reply is unconstrained."""
    forced = chat.tool_choice == "required"
    if not forced and chat.output_schema is None:
        return None
    if chat.prefill:
        raise ApiError("a final assistant message cannot be continued under an output schema or a forced tool choice")
    if forced and not (chat.callable_tools and template.syntax.calls):
        lack = "this model's template has no tool calls" if chat.callable_tools else "no tool can be called"
        raise ApiError(f"tool_choice forces a call, but {lack}", param="tool_choice")
    grammar = _Grammar(template)
    answers = []
    if chat.output_schema is not None and not forced:
        answers.append(grammar.rule(_json(chat.output_schema, lenient=False)))
    if chat.callable_tools and template.syntax.calls:
        answers.append(grammar.calls(chat.callable_tools, parallel=chat.parallel_calls and not chat.forced_tool))
    return grammar.text(start=f"{grammar.reasoning(prompt)} ({' | '.join(answers)})")


class _Grammar:
    """Collects rules. Each method returns an expression that may stand in another rule."""

    def __init__(self, template: ChatTemplate) -> None:
        self._syntax = template.syntax
        self._added_tokens = template.tokenizer.added_tokens
        self._rules = [f"raw_value[suffix={_END_OF_VALUE}]: {_ANY_TEXT}"]
        self._size = 0

    def text(self, start: str) -> str:
        return "\n".join([f"start: {start}", *self._rules])

    def rule(self, expression: str, attributes: str = "") -> str:
        self._size += len(expression)
        check_limit("the size of the schemas to enforce, in bytes,", self._size, SCHEMA_BYTES)
        name = f"rule_{len(self._rules)}"
        self._rules.append(f"{name}{attributes}: {expression}")
        return name

    def reasoning(self, prompt: Prompt) -> str:
        opening, closing = self._syntax.reasoning_open, self._syntax.reasoning_close
        if opening is None or closing is None or prompt.text.rstrip().endswith(closing):
            return ""
        # The output parser works on text, so a marker written in ordinary tokens would end the reasoning for the
        # parser but not for the grammar. The reasoning therefore may not contain one.
        markers = f"({_literal(closing)} | {_literal(self._syntax.call_open)})"
        if closing in self._added_tokens:
            self._rules.append(f"THOUGHT: /(?s:.+)/ & ~({_ANY_TEXT} {markers} {_ANY_TEXT})")
            rest = f"THOUGHT? {self._marker(closing)}"
        else:
            rest = self.rule(f"{_ANY_TEXT} {_literal(closing)}", "[lazy]")
        rest += r' "\n\n"'
        return rest if prompt.reasoning_open else f"({self._marker(opening)} {rest})?"

    def calls(self, tools: Sequence[Tool], *, parallel: bool) -> str:
        body = self._xml_call if self._syntax.calls == "xml" else self._json_call
        bodies = " | ".join(self.rule(body(tool)) for tool in tools)
        call = self.rule(f"{self._marker(self._syntax.call_open)} ({bodies}) {self._marker(self._syntax.call_close)}")
        return rf'{call} ("\n" {call})*' if parallel else call

    def _marker(self, text: str) -> str:
        return f"<[{self._added_tokens[text]}]>" if text in self._added_tokens else _literal(text)

    def _json_call(self, tool: Tool) -> str:
        prefix = f'\n{{"name": {_literal(tool.name)}, "arguments": '
        arguments = self.rule(_json({"type": "object", **(tool.parameters or {"additionalProperties": False})}))
        return rf'{_literal(prefix)} {arguments} "}}\n"'

    def _xml_call(self, tool: Tool) -> str:
        """Parameters come in the order of the schema."""
        root = tool.parameters or {}
        schema = _resolved(root, root)
        required = _member(schema, "required", list)
        steps = [_literal(f"\n<function={tool.name}>\n")]
        for name, value in _member(schema, "properties", dict).items():
            parameter = _literal(f"<parameter={name}>\n") + " " + self._xml_value(value, root)
            steps.append(parameter if name in required else f"({parameter})?")
        return " ".join([*steps, _literal("</function>\n")])

    def _xml_value(self, schema: object, root: Mapping[str, Any]) -> str:
        """A string is written raw, and any other value as JSON."""
        spellings = []
        for option in _options(schema, root):
            kinds = option.get("type", "string")
            if values := ([option["const"]] if "const" in option else _member(option, "enum", list)):
                spellings += [_literal(value if isinstance(value, str) else _literal(value)) for value in values]
            elif kinds == "string" or (isinstance(kinds, list) and "string" in kinds):
                return "raw_value"
            elif kinds == "boolean":
                spellings += ['"true"', '"false"', '"True"', '"False"']  # Some templates print them as Python does.
            else:
                spellings.append(
                    self.rule(_json({**option, **{k: root[k] for k in ("$defs", "definitions") if k in root}}))
                )
        return f"({' | '.join(spellings)}) {_END_OF_VALUE}"


def _options(schema: object, root: Mapping[str, Any]) -> list[Mapping[str, Any]]:
    """The branches of a union, or else the schema itself."""
    resolved = _resolved(schema, root)
    branches = _member(resolved, "anyOf", list) or _member(resolved, "oneOf", list)
    return [_resolved(branch, root) for branch in branches] or [resolved]


def _resolved(schema: object, root: Mapping[str, Any]) -> Mapping[str, Any]:
    """Follow references within the root, bare or wrapped in `allOf`. An invalid schema allows anything."""
    for _ in range(_REFERENCE_DEPTH):
        if not isinstance(schema, Mapping):
            break
        if "$ref" in schema:
            steps, schema = str(schema["$ref"]).split("/")[1:], root
            for step in steps:
                schema = schema.get(step.replace("~1", "/").replace("~0", "~")) if isinstance(schema, Mapping) else None
        elif len(_member(schema, "allOf", list)) == 1 and "type" not in schema:
            [schema] = schema["allOf"]
        else:
            return schema
    return {}


def _member(schema: Mapping[str, Any], keyword: str, kind: type) -> Any:
    value = schema.get(keyword)
    return value if isinstance(value, kind) else kind()


def _json(schema: Mapping[str, Any], *, lenient: bool = True) -> str:
    """`lenient` skips keywords that llguidance lacks. It is for tools, whose schemas often come from third parties."""
    return "%json " + _literal({**schema, "x-guidance": _SPACING | {"lenient": lenient}})


def _literal(value: object) -> str:
    """JSON allows a raw DEL character in a string, and Lark does not."""
    return json.dumps(value, ensure_ascii=False).replace("\x7f", r"\u007f")
