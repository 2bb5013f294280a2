"""Anchors: the positions at which a snapshot of recurrent state is saved.

An anchor depends on the prompt and on what is cached, never on how the prefill was chunked. Each is rounded down to the
grid, since a snapshot even one token past a fork is useless, and leaves at least one token of the prompt to compute.
"""

import enum
from collections.abc import Iterable, Sequence

from ._grid import Grid

_FORK_WINDOW = 16
_PERIOD = 4096


class Anchor(enum.IntEnum):
    """Why a position gets a snapshot. When slots are scarce, lower values have priority."""

    FORK = 0
    """Just before the generation prompt: for the next turn, and other requests that continue the same chat."""
    BRANCH = 1
    """Where this prompt diverges from a cached one: for prompts with one prefix and different endings."""
    PROMPT_END = 2
    """For repeats of the same prompt."""
    HINT = 3
    """Named by the caller, such as the end of the system prompt."""
    PERIODIC = 4
    """For edits in the middle, and to bound the work lost when a prefill is cancelled."""


def fork_before(prompt: Sequence[int], fork_token: int) -> int | None:
    """The position before the last `fork_token` among the final 16 ids, if there is one."""
    window = range(len(prompt))[-_FORK_WINDOW:]
    return next((position for position in reversed(window) if prompt[position] == fork_token), None)


def place_anchors(
    grid: Grid,
    prompt_tokens: int,
    *,
    start: int = 0,
    fork: int | None = None,
    branch: int | None = None,
    hints: Iterable[int] = (),
    most_periodic: int = 16,
) -> dict[int, Anchor]:
    """The anchors that a prefill from `start` passes, by position in rising order.

    Periodic anchors lie 4,096 tokens apart, a distance that doubles until there are at most `most_periodic`.
    """
    last = prompt_tokens - 1
    period = _PERIOD
    while last // period > max(most_periodic, 0):
        period *= 2
    wanted = [
        (fork, Anchor.FORK),
        (branch, Anchor.BRANCH),
        (last, Anchor.PROMPT_END),
        *((hint, Anchor.HINT) for hint in hints),
        *((position, Anchor.PERIODIC) for position in range(period, prompt_tokens, period)),
    ]
    anchors: dict[int, Anchor] = {}
    for position, anchor in wanted:
        if position is not None and (rounded := grid.floor(min(position, last))) > start:
            anchors.setdefault(rounded, anchor)
    return dict(sorted(anchors.items()))


def rolling_anchor(grid: Grid, prompt_tokens: int, start: int, stop: int, *, decode_equals_prefill: bool) -> int | None:
    """The new position of the rolling snapshot after `start` to `stop` is computed, or None if it stays.

    The end of an output is known too late to save the last grid point before it, so every grid point is saved as it is
    passed. If decode and prefill give different bits, a later prompt cannot use that state, and only the prompt has
    anchors.
    """
    position = grid.floor(stop)
    if position <= start or position < prompt_tokens:
        return None
    return position if decode_equals_prefill or position == prompt_tokens else None
