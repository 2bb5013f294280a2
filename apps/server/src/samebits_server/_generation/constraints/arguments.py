"""The grammar of one tool's arguments, in each call format.

They may come in any order, each once: under a fixed order, a model that starts with a later one could never write
those before it. Names that the schema does not mention are allowed only where it asks for them.
"""

import abc
import logging
import re

from samebits_chat_templates import Tool, parameter_types

from ..._limits import GRAMMAR_CHARACTERS, REGEX_CHARACTERS
from .lark import OWN, Rules, literal
from .regexes import UnsupportedRegexError, escape, translate
from .regular_lark import as_regex
from .schemas.effort import Effort
from .schemas.json_schema import option_schema
from .schemas.nodes import Node, Object, String
from .schemas.reduction import argument_objects
from .schemas.references import Schema
from .xml_value import END_OF_VALUE, json_value, xml_value

_log = logging.getLogger("samebits")

FUNCTION_OPEN, FUNCTION_CLOSE = "<function=", "</function>"

# The rules for the arguments pass on 64 bits: one for each name that has been written, and a count of optional ones.
_NAME_BITS = 56
_COUNT = f"[{_NAME_BITS}:64]"
_LARGEST_COUNT = 255
_CHARACTERS_PER_STEP = 20
_LONGEST_NAME = 128
_NO_PARAMETERS: Schema = {"properties": {}}
_UNDECLARED = "\0"


class Arguments(abc.ABC):
    _start: str
    _separator: str
    _end: str
    _key_open: str
    """What comes before each name. A member is the rest: the name and its value."""
    _other_name: str
    """A regex for the undeclared names that can be written."""

    def __init__(self, tool: Tool, rules: Rules, effort: Effort) -> None:
        self._effort = effort
        self._tool = tool
        self._rules = rules
        self._parameters = tool.parameters or _NO_PARAMETERS
        self._forms = 1

    def expression(self) -> str | None:
        """None if no arguments fit the schema. Raises `TooComplexError` and `RecursionError`."""
        self._effort.begin_tool()
        if self._tool.grammar is not None:
            return self._custom_input(*self._tool.grammar)
        return self._objects(argument_objects(self._parameters, self._effort))

    @abc.abstractmethod
    def _member(self, name: str, node: Node) -> str: ...

    @abc.abstractmethod
    def _other_member(self, names: str, node: Node) -> str:
        """`names` is an expression for a terminal."""

    @abc.abstractmethod
    def _in_order(self, arguments: Object) -> str:
        """For more properties than there are bits to track them."""

    def _enclosed(self, members: str) -> str:
        return f"{literal(self._start)} {members} {literal(self._end)}"

    def _can_write(self, name: str) -> bool:
        return True

    def _recursive_input(self, lark: str) -> str | None:
        return None

    def _member_rule(self, name: str, node: Node) -> str:
        """Each member repeats the definitions that it refers to, so writing it counts as effort."""
        size = self._rules.size
        rule = self._rules.rule(self._member(name, node))
        self._effort.spend(self._forms + (self._rules.size - size) // _CHARACTERS_PER_STEP)
        return rule

    def _objects(self, objects: list[Object]) -> str | None:
        self._forms = len(objects)
        forms = [form for each in objects if all(map(self._can_write, each.required)) and (form := self._object(each))]
        return self._rules.rule(" | ".join(forms)) if forms else None

    def _custom_input(self, syntax: str, definition: str) -> str:
        """The one argument of a custom tool, under the tool's own grammar if that can be enforced."""
        is_lark, rules = syntax == "lark", Rules()
        if len(definition) > (GRAMMAR_CHARACTERS if is_lark else REGEX_CHARACTERS):
            return self._unenforced("it is too long")
        try:
            string = String((translate(as_regex(definition) if is_lark else definition, search=False),))
        except UnsupportedRegexError as error:
            if problem := rules.problem(rules.subgrammar(definition)) if is_lark else str(error):
                return self._unenforced(problem)
            return self._recursive_input(definition) or self._unenforced(
                f"{error}, which a call in JSON does not allow"
            )
        if problem := rules.problem(rules.json(option_schema(string))):
            return self._unenforced(problem)
        return self._enclosed(f"{literal(self._key_open)} {self._member('input', Node([string]))}")

    def _unenforced(self, problem: str) -> str:
        _log.warning("The grammar of the tool %.80a is not enforced: %.200a", self._tool.name, problem)
        return self._enclosed(f"{literal(self._key_open)} {self._member('input', Node([String()]))}")

    def _object(self, arguments: Object) -> str | None:
        """The rules named `_required` and `_optional` follow a member of that kind.

        Each of their branches has text of its own: llguidance mishandles a parametric branch that has none.
        """
        required = [name for name in arguments.properties if name in arguments.required]
        names = required + list(filter(self._can_write, arguments.optional))
        if len(names) > _NAME_BITS:
            return self._in_order(arguments)
        fewest = min(max(arguments.fewest - len(required), 0), _LARGEST_COUNT)
        most = _LARGEST_COUNT if arguments.most is None else arguments.most - len(required)
        has_required, has_all = _all_written(len(required)), _all_written(len(names))
        has_room = "true" if most >= _LARGEST_COUNT else f"lt({_COUNT}, {most})"
        members = []
        for bit, name in enumerate(names):
            member = self._member_rule(name, arguments.properties[name])
            following, condition = ("required", "true") if bit < len(required) else ("optional", has_room)
            members.append(f"{member} {OWN}_{following}::set_bit({bit}) %if and(bit_clear({bit}), {condition})")
        needs_others = len(names) < arguments.fewest
        undeclared = self._other_members(arguments) if arguments.invites_more or needs_others else []
        others = [f"{member} {OWN}_optional::_ %if {has_room}" for member in undeclared]
        if needs_others and not others:
            return None
        if not members and not others:
            return self._enclosed("")

        def continuation(separator: str, counted: int, end: str = self._end) -> str:
            """The end, or another member. `counted` is 1 after an optional member, which the count lacks so far."""
            has_enough = f"ge({_COUNT}, {max(fewest - counted, 0)})"
            fits = "true" if most >= _LARGEST_COUNT else f"lt({_COUNT}, {max(most - counted, 0)})"
            has_more = f"or(not({has_required}), and({fits}, {'true' if others else f'not({has_all})'}))"
            member = f"{literal(separator + self._key_open)} {OWN}_member::{f'incr({_COUNT})' if counted else '_'}"
            return f"{literal(end)} %if and({has_required}, {has_enough}) | {member} %if {has_more}"

        # Where nothing comes before a name, the first branches take the list's opening as their text.
        before, inside = (self._start, "") if self._key_open else ("", self._start)
        start = self._rules.parametric(
            f"{OWN}::_: {continuation(inside, 0, inside + self._end)}",
            f"{OWN}_required::_: {continuation(self._separator, 0)}",
            f"{OWN}_optional::_: {continuation(self._separator, 1)}",
            f"{OWN}_member::_: {' | '.join(members + others)}",
        )
        return f"{before and literal(before)} {start}::0"

    def _other_members(self, arguments: Object) -> list[str]:
        declared = "|".join(map(escape, filter(None, arguments.properties)))
        names = f"/{self._other_name}/" + (f" & ~/{declared}/" if declared else "")
        # llguidance cannot afford to count characters beside a negated pattern.
        unmatched = "".join(f" & ~/{regex}/" for regex in arguments.patterns) or f" & /.{{1,{_LONGEST_NAME}}}/"
        kinds = [(f"{names} & /{regex}/", node) for regex, node in arguments.patterns.items()]
        kinds.append((names + unmatched, arguments.additional))
        return [self._rules.rule(self._other_member(names, node)) for names, node in kinds if node.options]


class JsonArguments(Arguments):
    """An object, as in Hermes' format."""

    _start, _separator, _end = "{", ", ", "}"
    _key_open = '"'
    _other_name = r'[^"\\\x00-\x1f]+'

    def _member(self, name: str, node: Node) -> str:
        return f"{literal(literal(name)[1:] + ': ')} {self._value(node)}"

    def _other_member(self, names: str, node: Node) -> str:
        key = self._rules.terminal(rf'({names}) "\": "')
        return f"{key} {self._value(node)}"

    def _in_order(self, arguments: Object) -> str:
        return self._value(Node([arguments]))

    def _value(self, node: Node) -> str:
        return json_value(node, self._rules)


class XmlArguments(Arguments):
    """`<parameter=NAME>` elements and the `</function>` after them, as in Qwen3.5's format."""

    _start, _separator, _end = "", "", FUNCTION_CLOSE
    _key_open = "<parameter="
    _other_name = r"""[^<>\s"'\x00-\x1f]([^<>\n]*[^<>\s"'\x00-\x1f])?"""

    def _member(self, name: str, node: Node) -> str:
        tag = literal(f"{name}>\n")
        return f"{tag} {xml_value(node, parameter_types(self._parameters, name), self._rules)}"

    def _other_member(self, names: str, node: Node) -> str:
        tag = self._rules.terminal(rf'({names}) ">\n"')
        return f"{tag} {xml_value(node, parameter_types(self._parameters, _UNDECLARED), self._rules)}"

    def _in_order(self, arguments: Object) -> str:
        members = []
        for name, node in arguments.properties.items():
            if node.options and self._can_write(name):
                member = f"({literal(self._key_open)} {self._member_rule(name, node)})"
                members.append(member if name in arguments.required else f"{member}?")
        return self._enclosed(" ".join(members))

    def _can_write(self, name: str) -> bool:
        return len(name) <= _LONGEST_NAME and re.fullmatch(self._other_name, name) is not None

    def _recursive_input(self, lark: str) -> str:
        """The closing tag may come without its newline, which the grammar's last lexeme can have taken."""
        endings = f"{literal(END_OF_VALUE)} | {literal(END_OF_VALUE[1:])}"
        return self._enclosed(rf'"<parameter=input>\n" {self._rules.subgrammar(lark)} ({endings})')


class PythonArguments(Arguments):
    """`(NAME=VALUE, ...)` with values in JSON, as in Olmo's format."""

    _start, _separator, _end = "(", ", ", ")"
    _key_open = ""
    _other_name = r"""[^\s=(),"'<>\x00-\x1f]+"""

    def _member(self, name: str, node: Node) -> str:
        return f"{literal(name + '=')} {json_value(node, self._rules)}"

    def _other_member(self, names: str, node: Node) -> str:
        key = self._rules.terminal(f'({names}) "="')
        return f"{key} {json_value(node, self._rules)}"

    def _in_order(self, arguments: Object) -> str:
        """From the last name backwards: `first` is the rest of the list if it is still empty, and `later` if not."""
        first = later = literal(self._end)
        for name, node in reversed([*arguments.properties.items()]):
            if node.options and self._can_write(name):
                member, is_optional = f"{self._member_rule(name, node)} {later}", name not in arguments.required
                first = self._rules.rule(member + (f" | {first}" if is_optional else ""))
                later = self._rules.rule(
                    f"{literal(self._separator)} {member}" + (f" | {later}" if is_optional else "")
                )
        return f"{literal(self._start)} {first}"

    def _can_write(self, name: str) -> bool:
        return re.fullmatch(self._other_name, name) is not None


def _all_written(names: int) -> str:
    return f"is_ones([0:{names}])" if names else "true"
