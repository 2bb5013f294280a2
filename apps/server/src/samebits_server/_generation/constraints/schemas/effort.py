"""Bounds the work on schemas: combining them can take exponential time. It counts steps and reads no clock."""

import attrs

_STEPS_FOR_A_TOOL = 200_000


class TooComplexError(ValueError):
    """One tool's schema has taken too many steps."""


@attrs.define
class Effort:
    """The work on the tools of one request. A step takes a few microseconds."""

    total: int = 0
    problems: dict[str, str | None] = attrs.field(factory=dict)
    """llguidance's verdict on each small schema that has been tried, since tools repeat them."""
    _before_this_tool: int = 0

    def begin_tool(self) -> None:
        self._before_this_tool = self.total

    def spend(self, steps: int) -> None:
        self.total += min(steps, _STEPS_FOR_A_TOOL + 1)
        if self.total - self._before_this_tool > _STEPS_FOR_A_TOOL:
            raise TooComplexError
