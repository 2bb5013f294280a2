"""The grid: the positions at which a prefill chunk may end and state may be saved.

A position counts tokens. A chunk's end is rounded down to the grid, a chunk that rounds to nothing waits for a later
step, and the final chunk may end anywhere.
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
        """The end of the next chunk of `start` to `end`, given a budget of `tokens`. It is `start` if none fits."""
        if end - start <= tokens:
            return end
        return max(start, self.floor(start + tokens))
