"""Divides one step's token budget between decode rows and prefill chunks.

The budget is never exceeded and nothing starves. Decode rows come first, but if they leave less than a grid step, they
give one up on every second step. Prefills are served oldest first for two steps, which bounds every wait, and shortest
first for the next two, so that a short prompt does not wait behind a long one.
"""

from collections.abc import Sequence

import attrs

from ._grid import Grid


@attrs.frozen
class Shares:
    """What one step computes."""

    decodes: int
    """How many of the decode rows run."""
    stops: tuple[int, ...]
    """The position that each prefill reaches; its start if it waits."""


@attrs.frozen
class Budget:
    """The most tokens that one step computes."""

    tokens: int
    grid: Grid
    paced_tokens: int | None = None
    """The most prefill tokens in a step that also decodes. It bounds the latency between output tokens."""

    def __attrs_post_init__(self) -> None:
        for tokens in (self.tokens, self.paced_tokens):
            if tokens is not None and tokens < self.grid.step:
                raise ValueError(
                    f"a budget of {tokens} tokens a step is below the grid of {self.grid.step}, "
                    "so a long prompt could never advance"
                )

    def divide(self, turn: int, decodes: int, prefills: Sequence[tuple[int, int]]) -> Shares:
        """Divide step number `turn`. `prefills` holds the (start, end) of each one's remaining work, oldest first."""
        left = max(self.tokens - decodes, self.grid.step if turn % 2 == 0 else 0)
        if decodes and self.paced_tokens is not None:
            left = min(left, self.paced_tokens)
        order = list(range(len(prefills)))
        if turn % 4 >= 2:
            order.sort(key=lambda index: prefills[index][1] - prefills[index][0])

        stops = [0] * len(prefills)
        taken = 0
        for index in order:
            start, end = prefills[index]
            stops[index] = self.grid.cut(start, end, left - taken)
            taken += stops[index] - start
        return Shares(min(decodes, self.tokens - taken), tuple(stops))
