"""The grammar of calls to a list of tools, with the whitespace that templates render.

One bad tool never spoils the others: one whose schema cannot be compiled takes any arguments, and one that no arguments
fit is left out. Both are logged.
"""

import logging
from collections.abc import Iterable, Sequence

import attrs

from samebits_chat_templates import ChatError, ChatTemplate, Tool

from ..._http.workers import check_client
from ..._limits import SCHEMA_BYTES, check_limit
from .arguments import FUNCTION_OPEN, Arguments, JsonArguments, PythonArguments, XmlArguments
from .lark import Rules, literal, marker
from .regexes import escape
from .schemas.effort import Effort, TooComplexError

_log = logging.getLogger("samebits")

_STEPS_FOR_ALL_TOOLS = 2_000_000
_ANY_ARGUMENTS = {"type": "object"}
_FORMATS: dict[str | None, type[Arguments]] = {"json": JsonArguments, "xml": XmlArguments, "python": PythonArguments}
_SPACE_AFTER = r"/\s+/?"
"""Lets the token that ends a call go on with whitespace, as in `>\\n`."""


def is_enforced(tool: Tool) -> bool:
    """Whether the tool's arguments are constrained even in a call that is not forced."""
    return tool.strict or tool.grammar is not None


class CallGrammar:
    def __init__(self, template: ChatTemplate, rules: Rules) -> None:
        self._rules = rules
        self._is_xml, self._is_python = template.syntax.calls == "xml", template.syntax.calls == "python"
        self._arguments = _FORMATS[template.syntax.calls]
        self._effort = Effort()
        self._open = marker(template.syntax.call_open, template.tokenizer.added_tokens)
        self._close = marker(template.syntax.call_close, template.tokenizer.added_tokens)

    def forced_calls(self, tools: Sequence[Tool], *, parallel: bool) -> str | None:
        """One call or more, each under its tool's schema. None if no tool can be called."""
        _check_size(tools)
        bodies = [body for tool in tools if (body := self._body(tool))]
        if not bodies:
            return None
        if self._is_python:
            return self._python_calls(bodies, parallel=parallel)
        call = self._rules.rule(rf'{self._open} "\n" ({" | ".join(bodies)}) "\n" {self._close}')
        return rf'{call} ("\n" {call})*' if parallel else call

    def opened_call(self, tools: Sequence[Tool], forbidden: Sequence[str]) -> str:
        """A call that the model has opened itself, from its opening tag for as long as anything is enforced.

        `forbidden` names the tools that are in the prompt and may not be called.
        """
        _check_size(filter(is_enforced, tools))
        bodies = {tool.name: self._body(tool) for tool in tools if is_enforced(tool)}
        free = [tool for tool in tools if not is_enforced(tool)] or ([] if any(bodies.values()) else tools)
        enforced = [body for body in bodies.values() if body]
        if self._is_python:
            enforced += filter(None, (self._body(_unconstrained(tool)) for tool in free))
            return f"{self._python_calls(enforced, parallel=True)} {_SPACE_AFTER}"
        if not self._is_xml:
            enforced += [self._named(tool, self._rules.json(_ANY_ARGUMENTS)) for tool in free]
        inside = [rf'({" | ".join(enforced)}) "\n" {self._close}'] if enforced else []
        if self._is_xml:
            inside += [literal(f"{FUNCTION_OPEN}{tool.name}>") for tool in free]
        calls = [rf'{self._open} "\n" ({" | ".join(inside)})']
        if self._is_xml:
            calls += [*enforced, self._other_function([*bodies, *forbidden])]
        return f"({' | '.join(calls)}) {_SPACE_AFTER}"

    def _python_calls(self, bodies: Sequence[str], *, parallel: bool) -> str:
        """One pair of tags holds them all, one to a line."""
        call = self._rules.rule(" | ".join(bodies))
        more = rf'("\n" {call})*' if parallel else ""
        return f"{self._open} {call} {more} {self._close}"

    def _other_function(self, names: Sequence[str]) -> str:
        """A `<function=` tag that stands alone, and is none of these tools' in any spelling that the parser takes."""
        padding = r"""[\s\x1c-\x1f"']*"""
        excluded = f" & ~/{FUNCTION_OPEN}{padding}(?:{'|'.join(map(escape, names))}){padding}>/" if names else ""
        return self._rules.terminal(rf"/{FUNCTION_OPEN}[^<>\n]*[<>\n]/{excluded}")

    def _body(self, tool: Tool) -> str | None:
        """What stands between the tags of a call. None if no arguments fit the schema."""
        check_client()
        rules = Rules()
        try:
            if (arguments := self._arguments(tool, rules, self._effort).expression()) is None:
                _log.warning("The tool %.80a cannot be called: no arguments fit its schema", tool.name)
                return None
            problem = rules.problem(arguments)
        except (TooComplexError, RecursionError):
            problem = "it is too complex"
        if self._effort.total > _STEPS_FOR_ALL_TOOLS:
            raise ChatError("their schemas are too complex to be enforced together; offer fewer", "tools")
        if problem is None:
            self._rules.merge(rules)
        else:
            _log.warning("The schema of the tool %.80a is not enforced: %.200a", tool.name, problem)
            arguments = self._arguments(_unconstrained(tool), self._rules, Effort()).expression()
        return arguments and self._named(tool, arguments)

    def _named(self, tool: Tool, arguments: str) -> str:
        if self._is_xml:
            head, end = f"{FUNCTION_OPEN}{tool.name}>\n", ""
        elif self._is_python:
            head, end = tool.name, ""
        else:
            head, end = f'{{"name": {literal(tool.name)}, "arguments": ', "}"
        return self._rules.rule(f"{literal(head)} {arguments} {literal(end)}")


def _unconstrained(tool: Tool) -> Tool:
    return attrs.evolve(tool, parameters=_ANY_ARGUMENTS, grammar=None)


def _check_size(tools: Iterable[Tool]) -> None:
    size = sum(len(literal([tool.parameters, tool.grammar])) for tool in tools)
    check_limit("the size of the schemas to enforce, in bytes,", size, SCHEMA_BYTES, param="tools")
