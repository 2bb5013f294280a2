"""Runs the front end of Triton's interpreter once for each kind of operation, and afterwards only its arithmetic.

Nine tenths of an interpreted `a + b` go to checking types, promoting and broadcasting. The outcome is a few calls of
the builder, which does the arithmetic, and it depends only on the operands' types and on the constants. So Triton's
own code runs once on operands without values, and the calls that it makes are recorded and replayed. An operation that
looks at a value, or raises, is never replayed.
"""

import operator

import triton.language as tl
from triton.language.semantic import TritonSemantic
from triton.runtime import interpreter

_NEVER_CONSTANT = {"create_get_program_id", "create_get_num_programs", "create_print"}


def replayed(builtin):
    """A function of Triton's language, as a kernel calls it."""
    replays = {}

    def call(*arguments, _semantic=None, **options):
        if _semantic is not None and _semantic is not interpreter.interpreter_semantic:  # Within a recording.
            return builtin(*arguments, **options, _semantic=_semantic)
        kinds, handles = [*options], []
        for argument in (*arguments, *options.values()) if options else arguments:
            if argument.__class__ is tl.tensor:
                kinds.append(argument.type.name)
                handles.append(argument.handle)
            else:
                kinds.append(_kind(argument))
        if (replay := replays.get(key := tuple(kinds), _record)) is _record:
            replay = replays[key] = _record(builtin, arguments, options)
        if replay is None:
            return builtin(*arguments, **options, _semantic=interpreter.interpreter_semantic)
        return replay(handles)

    return call


def _kind(constant):
    """Equal only for constants that are interchangeable, which 1 and 1.0, or 0.0 and -0.0, are not."""
    kind = constant.__class__
    if kind is int or constant is None:
        return constant
    if kind is tl.dtype:
        return kind, constant.name
    if kind is slice:
        return kind, _kind(constant.start), _kind(constant.stop), _kind(constant.step)
    if kind is tl.constexpr:
        return kind, _kind(constant.value)
    if kind in (tuple, list, tl.tuple):
        return kind, *map(_kind, constant)
    return (kind, repr(constant)) if _is_constant(constant) else kind


def _is_constant(value):
    if isinstance(value, tuple | list | tl.tuple):
        return all(map(_is_constant, value))
    if isinstance(value, slice):
        return _is_constant([value.start, value.stop, value.step])
    if isinstance(value, tl.constexpr):
        return _is_constant(value.value)
    return isinstance(value, int | float | str | tl.dtype | tl.PropagateNan | None)


class _Unknown:
    """Stands for a tensor's values in a recording."""


class _Recorder:
    """A builder that notes each call with an unknown argument, and makes the others at once."""

    def __init__(self):
        self.calls = []

    def __getattr__(self, name):
        if not callable(method := getattr(interpreter.interpreter_builder, name)):
            return method

        def call(*arguments):
            if name not in _NEVER_CONSTANT and not any(isinstance(each, _Unknown) for each in arguments):
                return method(*arguments)
            self.calls.append((method, arguments, result := _Unknown()))
            return result

        return call


def _record(builtin, arguments, options):
    """A function from the operands' handles to the result, or None if there can be none."""
    recorder, operands = _Recorder(), []

    def hidden(argument):
        if argument.__class__ is not tl.tensor:
            return argument
        operands.append(_Unknown())
        return tl.tensor(operands[-1], argument.type)

    if not all(each.__class__ is tl.tensor or _is_constant(each) for each in (*arguments, *options.values())):
        return None
    try:
        arguments, options = [*map(hidden, arguments)], {name: hidden(each) for name, each in options.items()}
        result = builtin(*arguments, **options, _semantic=TritonSemantic(recorder))
    except Exception:
        return None
    return _replay(operands, recorder.calls, result) if result.__class__ is tl.tensor else None


def _replay(operands, calls, result):
    """Its values lie in one list: the operands, then the constants, then the result of each call."""
    used = [result.handle, *(argument for _, arguments, _ in calls for argument in arguments)]
    constants = [each for each in used if not isinstance(each, _Unknown)]
    places = {id(each): place for place, each in enumerate([*operands, *constants, *(made for *_, made in calls)])}
    steps = [(method, _picker([places[id(each)] for each in arguments])) for method, arguments, _ in calls]
    last, attributes = places[id(result.handle)], vars(result)

    def replay(values):
        values += constants
        for method, pick in steps:
            values.append(method(*pick(values)))
        tensor = object.__new__(tl.tensor)
        tensor.__dict__ = attributes.copy()
        tensor.handle = values[last]
        return tensor

    return replay


def _picker(places):
    return operator.itemgetter(*places) if len(places) > 1 else lambda values: [values[place] for place in places]
