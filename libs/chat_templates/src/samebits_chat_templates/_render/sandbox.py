"""The Jinja sandbox. A chat template is untrusted code.

The dialect is that of `transformers`. A template cannot change its input, reach Python's internals or read a file.
It sees a fixed date and no randomness. Its loop iterations, its calls and the size of the values that it builds are
limited by counting and not by a timer, so a given request always fails or always succeeds.
"""

import datetime
import json
import re
from collections.abc import Callable, Iterable, Mapping, Sequence, Sized
from string import Formatter
from typing import Any, NoReturn

import jinja2
from jinja2 import nodes
from jinja2.ext import Extension, loopcontrols
from jinja2.filters import do_batch, do_format, do_indent, sync_do_join, sync_do_slice
from jinja2.parser import Parser
from jinja2.runtime import Context, LoopContext
from jinja2.sandbox import ImmutableSandboxedEnvironment
from jinja2.utils import Namespace

from .._errors import LoadError

BASE_STEPS = 1_000_000
MAX_SIZE = 1 << 26
_MAX_INTEGER_BITS = 4096
_MAX_JSON_INDENT = 64
_LIST_BYTES = 64
_BUDGET = "steps left"  # Not an identifier, so no template can name it.
PULSE = "called now and then"
"""The name of an optional variable: a function through which the caller can stop a long rendering."""
_STEPS_BETWEEN_PULSES = 2**14
_JINJA_KEYWORDS = ("_loop_vars", "_block_vars")
_DICT_ATTRIBUTES = frozenset(dir(dict))
_PERCENT_SPECIFIER = re.compile(r"%(?:%|(?:\([^()]*\))?([-#+_^ \d.*]*))")


class TemplateFailure(Exception):
    """The template refused its input, failed on it, or went past a bound."""


class Sandbox:
    def __init__(self, source: str, date: datetime.date) -> None:
        environment = _Environment(date)
        try:
            self._template = environment.from_string(_metered(environment.parse(source), environment))
        except jinja2.TemplateSyntaxError as error:
            raise LoadError(f"the chat template has an error on line {error.lineno}: {error.message}") from error
        except (SyntaxError, RecursionError) as error:
            raise LoadError("the chat template is nested too deeply") from error

    def render(self, variables: Mapping[str, Any]) -> str:
        # Several published templates scan the whole chat once for each message.
        budget = _Budget(BASE_STEPS + len(variables["messages"]) ** 2, variables.get(PULSE))
        try:
            return self._template.render({**variables, _BUDGET: budget})
        except _StoppedError as stopped:
            raise stopped.args[0] from None
        except Exception as error:  # A template can provoke any of Python's exceptions.
            raise TemplateFailure(str(error) or type(error).__name__) from None


class _StoppedError(Exception):
    """Carries what the pulse has raised past the handler of the template's own failures."""


class _Budget:
    def __init__(self, steps: int, pulse: Callable[[], None] | None) -> None:
        self._limit = self._left = steps
        self._pulse, self._pulse_at = pulse, steps - _STEPS_BETWEEN_PULSES

    def spend(self, steps: int) -> None:
        self._left -= steps
        if self._left < 0:
            raise TemplateFailure(f"it took more than {self._limit:,} steps")
        if self._pulse and self._left < self._pulse_at:
            self._pulse_at = self._left - _STEPS_BETWEEN_PULSES
            try:
                self._pulse()
            except Exception as error:
                raise _StoppedError(error) from None


def _check_size(size: int) -> None:
    if size > MAX_SIZE:
        raise TemplateFailure(f"it built a value longer than {MAX_SIZE:,}")


@jinja2.pass_context
def _counted(context: Context, values: Iterable[Any]) -> Iterable[Any]:
    values = values if isinstance(values, Sized) else list(values)
    context.parent[_BUDGET].spend(len(values))
    return values


def _bounded(value: Any) -> Any:
    if isinstance(value, str | list | tuple):
        _check_size(len(value))
    return value


def _check_growth(method: str, text: str, arguments: Sequence[Any]) -> None:
    """Some string methods can build a huge value in one step, so its size is estimated beforehand."""
    match method, arguments:
        case "replace", [str(old), str(new), *_]:
            _check_size(text.count(old) * len(new))
        case "join", [Sized() as items]:
            _check_size(len(text) * len(items))
        case "center" | "ljust" | "rjust" | "zfill", [int(width), *_]:
            _check_size(width)
        case "expandtabs", [int(width)]:
            _check_size(text.count("\t") * width)


def _check_widths(specifiers: Iterable[str], indirection: str) -> None:
    """A short format specifier can ask for any amount of padding."""
    joined = " ".join(specifiers)
    if indirection in joined:
        raise TemplateFailure("it takes the width of a format from a variable")
    _check_size(sum(map(int, re.findall(r"\d+", joined))))


def _checked_format(pattern: str) -> str:
    _check_widths(_PERCENT_SPECIFIER.findall(pattern), "*")
    return pattern


def _format(value: object, *args: Any, **kwargs: Any) -> str:
    return do_format(_checked_format(str(value)), *args, **kwargs)


def _indent(s: str, width: int | str = 4, first: bool = False, blank: bool = False) -> str:
    _check_size(len(str(s).splitlines() or [""]) * (width if isinstance(width, int) else len(width)))
    return do_indent(s, width, first, blank)


def _batch(value: Iterable[Any], linecount: int, fill_with: Any = None) -> Iterable[list[Any]]:
    _check_size(linecount)
    return do_batch(value, linecount, fill_with)


def _slice(value: Any, slices: int, fill_with: Any = None) -> Iterable[list[Any]]:
    _check_size(slices * _LIST_BYTES)
    return sync_do_slice(value, slices, fill_with)


def _center(value: object, width: int = 80) -> str:
    _check_size(width)
    return str(value).center(width)


def _replace(value: object, old: object, new: object, count: int | None = None) -> str:
    _check_growth("replace", str(value), [str(old), str(new)])
    return str(value).replace(str(old), str(new), -1 if count is None else count)


@jinja2.pass_eval_context
def _join(context: nodes.EvalContext, values: Iterable[Any], d: str = "", attribute: str | int | None = None) -> str:
    items = list(values)
    _check_growth("join", str(d), [items])
    return sync_do_join(context, items, d, attribute)


def _metered(tree: nodes.Template, environment: jinja2.Environment) -> nodes.Template:
    """Instrument the template: count loop iterations, and check assignments, which could keep doubling a value."""
    for loop in list(tree.find_all(nodes.For)):
        loop.iter = nodes.Filter(loop.iter, "counted", [], [], None, None, lineno=loop.lineno)
    for assignment in list(tree.find_all(nodes.Assign)):
        assignment.node = nodes.Filter(assignment.node, "bounded", [], [], None, None, lineno=assignment.lineno)
    tree.set_environment(environment)
    return tree


class _GenerationTag(Extension):
    """`{% generation %}` marks the assistant's text for training, and changes nothing here."""

    tags = {"generation"}  # noqa: RUF012 - Jinja declares this as an instance variable.

    def parse(self, parser: Parser) -> nodes.Node:
        lineno = next(parser.stream).lineno
        return nodes.Scope(parser.parse_statements(("name:endgeneration",), drop_needle=True), lineno=lineno)


def _raise_exception(message: object) -> NoReturn:
    raise TemplateFailure(str(message))


def _to_json(
    value: Any,
    ensure_ascii: bool = False,
    indent: int | str | None = None,
    separators: tuple[str, str] | None = None,
    sort_keys: bool = False,
) -> str:
    if (indent if isinstance(indent, int) else len(indent or "")) > _MAX_JSON_INDENT:
        raise TemplateFailure(f"it asked for an indentation longer than {_MAX_JSON_INDENT}")
    return json.dumps(value, ensure_ascii=ensure_ascii, indent=indent, separators=separators, sort_keys=sort_keys)


def _concatenate(pieces: Iterable[str]) -> str:
    pieces = list(pieces)
    _check_size(sum(map(len, pieces)))
    return "".join(pieces)


class _Environment(ImmutableSandboxedEnvironment):
    intercepted_binops = frozenset({"*", "**", "%"})
    concat = staticmethod(_concatenate)

    def __init__(self, date: datetime.date) -> None:
        super().__init__(trim_blocks=True, lstrip_blocks=True, extensions=[loopcontrols, _GenerationTag])
        self.filters.update(
            tojson=_to_json, center=_center, replace=_replace, join=_join, counted=_counted, bounded=_bounded
        )
        self.filters.update(format=_format, indent=_indent, batch=_batch, slice=_slice)
        self.globals.update(
            raise_exception=_raise_exception, strftime_now=lambda pattern: date.strftime(_checked_format(pattern))
        )
        del self.filters["random"], self.globals["lipsum"]

    def getattr(self, obj: Any, attribute: str) -> Any:
        # Lookups such as `message.role` and `loop.last` are most of a template's work, and need none of the checks.
        if type(obj) is dict and attribute not in _DICT_ATTRIBUTES:
            return obj[attribute] if attribute in obj else self.undefined(obj=obj, name=attribute)
        if type(obj) in (Namespace, LoopContext) and attribute[0] != "_" and hasattr(obj, attribute):
            return getattr(obj, attribute)
        return super().getattr(obj, attribute)

    def wrap_str_format(self, value: Any) -> Callable[..., str] | None:
        if (wrapper := super().wrap_str_format(value)) is not None:
            _check_widths((specifier or "" for _, _, specifier, _ in Formatter().parse(value.__self__)), "{")
        return wrapper

    def call(self, context: Context, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        context.parent[_BUDGET].spend(1)
        arguments = [*args, *(value for name, value in kwargs.items() if name not in _JINJA_KEYWORDS)]
        for argument in arguments:
            _bounded(argument)
        if isinstance(text := getattr(function, "__self__", None), str):
            _check_growth(function.__name__, text, arguments)
        return super().call(context, function, *args, **kwargs)

    def call_binop(self, context: Context, operator: str, left: Any, right: Any) -> Any:
        if operator == "%":
            return (_checked_format(left) if isinstance(left, str) else left) % right
        if isinstance(left, int) and isinstance(right, int):
            bits = left.bit_length() * right if operator == "**" else left.bit_length() + right.bit_length()
            if bits > _MAX_INTEGER_BITS:
                raise TemplateFailure(f"it built a number of more than {_MAX_INTEGER_BITS} bits")
        for sequence, count in ((left, right), (right, left)):
            if isinstance(sequence, Sized) and isinstance(count, int):
                _check_size(len(sequence) * count)
        return super().call_binop(context, operator, left, right)
