"""Describes the packages' public names: what each is, its members and its parameters.

A name is public if it does not begin with an underscore and a public module exports it. Where it is defined is not
recorded, so private modules may move.
"""

import dis
import enum
import importlib
import inspect
import pkgutil
import types
import typing

import attrs

LIBRARIES = ("chat_templates", "chunking", "engine", "gdn_kernels", "hicache", "radix", "row_kernels", "server")
_PROTOCOL_METHODS = {"__call__", "__contains__", "__enter__", "__exit__", "__getitem__", "__iter__", "__len__"}
_VERSIONS = {"ARITHMETIC_VERSION"}  # They may be raised. The pinned fingerprints hold those of the CPU.
_NO_PUBLIC_CONSTRUCTOR = {"ChatTemplate", "Fetch", "Job"}  # Their arguments are of private types.


def describe_packages():
    found = {}
    for library in LIBRARIES:
        package = importlib.import_module(f"samebits_{library}")
        public = [module.name for module in pkgutil.iter_modules(package.__path__) if not module.name.startswith("_")]
        for module in (package, *(importlib.import_module(f"{package.__name__}.{name}") for name in public)):
            found[module.__name__] = {name: describe(name, getattr(module, name)) for name in _exports(module)}
    return found


def _exports(module):
    if hasattr(module, "__all__"):
        return sorted(module.__all__)
    names = [
        name
        for name, value in vars(module).items()
        if not name.startswith("_") and (_is_ours(value) or (name.isupper() and name != "TYPE_CHECKING"))
    ]
    if "__getattr__" in vars(module):  # The kernel packages of 2c17762 list their lazy names only here.
        names += importlib.import_module("._cpu", module.__name__).__all__
    return sorted(names)


def _is_ours(value):
    return getattr(value, "__module__", "").startswith("samebits_")


def describe(name, value):
    if isinstance(value, types.UnionType):
        return {"union of": [member.__name__ for member in typing.get_args(value)]}
    if typing.get_origin(value) is typing.Literal:
        return {"one of": list(typing.get_args(value))}
    if typing.get_origin(value):
        return {}
    if inspect.isclass(value):
        return _describe_class(value)
    if callable(value):
        return {"parameters": _parameters(value)}
    return {} if name in _VERSIONS else {"value": value}


def _describe_class(cls):
    ours = [base for base in cls.__mro__ if _is_ours(base)]
    bases = [base.__name__ for base in cls.__mro__[1:-1] if not base.__name__.startswith("_")]
    if issubclass(cls, enum.Enum):
        return {"bases": bases, "values": {member.name: member.value for member in cls}}
    members = {name: {} for base in ours for name in _attributes(base) if not name.startswith("_")}
    for name in {name for base in ours for name in vars(base) if name[0] != "_" or name in _PROTOCOL_METHODS}:
        member = getattr(cls, name)
        if inspect.isfunction(member) or inspect.ismethod(member):
            members[name] = {"parameters": _parameters(member)}
        else:
            members[name] = {}
    found = {"bases": bases, "members": members}
    if typing.Protocol in cls.__bases__:
        found["required"] = sorted(members)  # A user's implementation would lack a new one.
    elif cls.__name__ not in _NO_PUBLIC_CONSTRUCTOR and (inspect.isfunction(cls.__init__) or issubclass(cls, tuple)):
        found["parameters"] = _parameters(cls)
    if attrs.has(cls):
        found["attrs fields"] = [field.name for field in attrs.fields(cls) if not field.name.startswith("_")]
    return found


def _attributes(cls):
    """Those that the class annotates, and those that its `__init__` sets."""
    yield from inspect.get_annotations(cls)
    if inspect.isfunction(initialiser := vars(cls).get("__init__")):
        owner = None
        for instruction in dis.get_instructions(initialiser):
            if instruction.opname == "STORE_ATTR" and owner == "self":
                yield instruction.argval
            owner = instruction.argval


def _parameters(function):
    """Each as `[name, kind]` or `[name, kind, default]`."""
    fields = attrs.fields(function) if inspect.isclass(function) and attrs.has(function) else ()
    factories = {field.alias: field.default for field in fields if isinstance(field.default, attrs.Factory)}
    found = []
    for name, parameter in inspect.signature(function).parameters.items():
        default = parameter.default
        if name in factories:
            default = "computed" if factories[name].takes_self else factories[name].factory()
        kind = parameter.kind.name.lower().replace("_", " ")
        found.append([name, kind] if default is parameter.empty else [name, kind, _spelling(default)])
    return found


def _spelling(default):
    """Free of addresses, and of fields that a class may gain."""
    if attrs.has(type(default)) or " at 0x" in repr(default):
        return getattr(default, "__name__", f"{type(default).__name__}(...)")
    return repr(default)
