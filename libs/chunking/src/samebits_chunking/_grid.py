"""The positions at which computation may pause and state may be saved.

A position counts tokens. One rule decides every cut: an intermediate cut rounds down to the grid, one that rounds
to nothing waits for a later step, and the final chunk may be short.
"""

import math
from typing import Self

import attrs


def _check_step(step: int) -> int:
    if type(step) is not int or step < 1:
        raise ValueError(f"a grid's step must be a positive integer, not {step!r}")
    return step


@attrs.frozen
class Grid:
    """The multiples of `step`."""

    step: int = attrs.field(converter=_check_step)

    @classmethod
    def common(cls, *steps: int) -> Self:
        """The positions that lie on all of several grids, such as the KV page and the recurrent chunk."""
        return cls(math.lcm(*map(_check_step, steps)))

    def floor(self, position: int) -> int:
        """The last grid point at or before `position`."""
        return position - position % self.step

    def cut(self, start: int, end: int, tokens: int) -> int:
        """Where the work from `start` to `end` stops if it may take `tokens`. `start` means that it waits."""
        if end - start <= tokens:
            return end
        return max(start, self.floor(start + tokens))
