"""Whether a description of today's interface is compatible with one that a release recorded.

Additions are compatible: an object may gain keys and a list may gain items. Two keys have stricter rules. A list under
`required` may gain nothing, and one under `parameters` must still take every call that it took.
"""

_POSITIONAL = ("positional only", "positional or keyword")


def breaks(released, current, path=""):
    """A sentence for each difference that could break a user of the release."""
    if isinstance(released, dict) and isinstance(current, dict):
        for key, value in released.items():
            where = f"{path} > {key}" if path else key
            if key not in current:
                yield f"{where} is gone"
            elif key == "parameters" and isinstance(value, list):
                yield from (f"{where}: {fault}" for fault in _parameter_breaks(value, current[key]))
            elif key == "required" and isinstance(value, list):
                yield from (f"{where}: {name} is new" for name in current[key] if name not in value)
            else:
                yield from breaks(value, current[key], where)
    elif isinstance(released, list) and isinstance(current, list):
        yield from (f"{path}: {item} is gone" for item in released if item not in current)
    elif released != current:
        yield f"{path} was {released!r} and is {current!r}"


def _parameter_breaks(released, current):
    """A parameter is `[name, kind]` or `[name, kind, default]`. The positional ones come first."""
    unmatched = list(current)
    for index, (name, kind, *default) in enumerate(released):
        if kind in _POSITIONAL:
            candidates = [other for other in current[index : index + 1] if other[1] in (kind, "positional or keyword")]
        else:
            kinds = (kind, "positional or keyword") if kind == "keyword only" else (kind,)
            candidates = [other for other in current if other[1] in kinds]
        named = kind in ("positional or keyword", "keyword only")
        match = next((other for other in candidates if other[0] == name or not named), None)
        if match is None:
            yield f"{name} ({kind}) is gone or has moved"
            continue
        unmatched.remove(match)
        if default and match[2:] != default:
            yield f"{name} has lost its default of {default[0]}"
    for name, kind, *default in unmatched:
        if not default and not kind.startswith("var "):
            yield f"{name} is new and has no default"
