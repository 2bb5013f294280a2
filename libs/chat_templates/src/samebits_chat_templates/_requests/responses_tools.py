"""The tools of an OpenAI Responses request. Only functions and custom tools can be offered; others are skipped."""

from collections.abc import Iterable, Iterator

from .._chat import NAMESPACE_SEPARATOR, Message, Tool
from . import conversion as convert
from .fields import Field
from .tools import ToolSelection, allowed_selection, freeform_tool, plain_selection

_CALLABLE = ("function", "custom")
_MOST_SEARCHED = 1_000_000  # Each reference to a namespace searches every tool.


def full_name(item: Field) -> str:
    return convert.joined([item["namespace"].optional_text() or "", item["name"].name()], NAMESPACE_SEPARATOR)


def read_selection(choice: Field, known: "Toolbox") -> ToolSelection:
    if not isinstance(choice.value, dict):
        return plain_selection(choice)
    if choice["type"].choice((*_CALLABLE, "allowed_tools")) != "allowed_tools":
        return ToolSelection("required", forced=full_name(choice))
    return allowed_selection(choice["mode"], known.names(choice["tools"].required_items()))


class Toolbox:
    """Every tool that the request has defined so far, and which of them are on offer."""

    def __init__(self) -> None:
        self._defined: dict[str, Tool] = {}
        self._offered: dict[str, Tool] = {}
        self._searched = 0

    def define(self, entries: Iterable[Field], *, with_deferred: bool) -> tuple[Tool, ...]:
        """Return the tools that this puts on offer."""
        tools = tuple(self._read(entries, with_deferred=with_deferred))
        self._offered |= {tool.name: tool for tool in tools}
        return tools

    def _read(self, entries: Iterable[Field], *, with_deferred: bool) -> Iterator[Tool]:
        for entry in entries:
            namespace = entry["name"].name() if entry["type"].text() == "namespace" else None
            for member in entry["tools"].items() if namespace else [entry]:
                if member["type"].text() not in _CALLABLE:
                    member.skip()
                    continue
                tool = _tool(member, namespace)
                self._defined[tool.name] = tool
                if not member["defer_loading"].flag() or with_deferred:
                    yield tool

    def names(self, references: Iterable[Field]) -> Iterator[str]:
        """The tools that the references name. A namespace stands for all of its tools."""
        for reference in references:
            kind = reference["type"].text()
            if kind in _CALLABLE:
                yield full_name(reference)
            elif kind == "namespace":
                namespace = reference["name"].name()
                self._searched += len(self._defined)
                if self._searched > _MOST_SEARCHED:
                    raise reference.error("is one reference to a namespace too many for this number of tools")
                yield from (name for name, tool in self._defined.items() if tool.namespace == namespace)
            else:
                reference.skip()

    def update(self, changes: Field) -> Message | None:
        """Apply the `tools` of a `configuration_update`, and return the message that announces the change."""
        replaces = changes["replace"].given
        entries = changes["replace" if replaces else "add"].items()
        definitions = (entry["definition"] for entry in entries if entry["definition"].given)
        wanted = {tool.name: tool for tool in self._read(definitions, with_deferred=True)}
        for entry in (entry["reference"] for entry in entries if entry["reference"].given):
            for name in self.names([entry]):
                if name not in self._defined:
                    raise entry.error(f"names the tool {name!a}, which the request has not defined")
                wanted[name] = self._defined[name]
        leaving = dict.fromkeys(self._offered if replaces else self.names(changes["remove"].items()))
        removed = tuple(name for name in leaving if name in self._offered and name not in wanted)
        added = tuple(tool for name, tool in wanted.items() if self._offered.get(name) != tool)
        for name in removed:
            del self._offered[name]
        self._offered |= wanted
        return Message("system", added_tools=added, removed_tools=removed) if added or removed else None


def _tool(entry: Field, namespace: str | None) -> Tool:
    name = convert.joined([namespace or "", entry["name"].name()], NAMESPACE_SEPARATOR)
    description = entry["description"].optional_text()
    if entry["type"].text() == "custom":
        return freeform_tool(name, description, entry["format"], namespace)
    parameters = entry["parameters"].optional_mapping()
    return Tool(name, description, parameters, namespace, strict=entry["strict"].value is True)
