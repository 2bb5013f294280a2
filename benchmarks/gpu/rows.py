"""A row of the report's table. A part is a function that yields rows."""

import enum

import attrs


class Status(enum.StrEnum):
    PASSED = "passed"
    FAILED = "FAILED"
    SKIPPED = "skipped"
    MET = "met"
    MISSED = "MISSED"
    MEASURED = "measured"
    """A figure without a target."""
    REHEARSED = "rehearsed"
    """The code ran, but its result would mean something only on a GPU."""


TIMED = Status.MET, Status.MISSED, Status.MEASURED


@attrs.frozen
class Row:
    name: str
    result: str
    status: Status = attrs.field(converter=Status)
    figures: dict[str, float] = attrs.field(factory=dict)
    """The numbers in `result`, for the JSON file."""


def check(name, holds, result):
    return Row(name, result, Status.PASSED if holds else Status.FAILED)


def compare(name, ours, rival, theirs, limit=None):
    """Two times in milliseconds. `limit` is the target for their ratio."""
    result, figures = f"{ours:.4g} ms, {ours / theirs:.2f} x {rival}", {"ms": ours, "rival_ms": theirs}
    if limit is None:
        return Row(name, result, Status.MEASURED, figures)
    return Row(name, f"{result}; target {limit}", Status.MET if ours <= limit * theirs else Status.MISSED, figures)
