"""Tools and tool choices as OpenAI's two APIs give them. The APIs differ only in how deeply they nest the keys."""

from collections.abc import Iterable

import attrs

from .._chat import Tool, ToolChoice
from .fields import Field


@attrs.frozen
class ToolSelection:
    """What a request's `tool_choice` says."""

    mode: ToolChoice
    forced: str | None = None
    allowed: frozenset[str] | None = None


def plain_selection(choice: Field) -> ToolSelection:
    modes: tuple[ToolChoice, ...] = ("auto", "none", "required")
    return ToolSelection(choice.choice(modes) if choice.given else "auto")


def allowed_selection(mode: Field, names: Iterable[str]) -> ToolSelection:
    modes: tuple[ToolChoice, ...] = ("auto", "required")
    return ToolSelection(mode.choice(modes) if mode.given else "auto", allowed=frozenset(names))


def freeform_tool(name: str, description: str | None, grammar: Field, namespace: str | None = None) -> Tool:
    """A custom tool takes raw text. Templates know only functions, so it becomes one with the parameter `input`."""
    definition = grammar["definition"].optional_text()
    syntax = grammar["syntax"].choice(("lark", "regex")) if grammar["syntax"].given else "lark"
    text = {"type": "string", "description": f"Text in this grammar:\n{definition}" if definition else "Free text"}
    parameters = {"type": "object", "properties": {"input": text}, "required": ["input"]}
    rules = (syntax, definition) if definition else None
    return Tool(name, description, parameters, namespace, freeform=True, grammar=rules)
