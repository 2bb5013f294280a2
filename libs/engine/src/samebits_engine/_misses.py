"""A reason for every prompt token that is not reused.

The cache forgets what it evicts and holds only whole grid steps, so it cannot tell a lost prefix from a new one.
`History` can: it is a second tree of token ids alone, exact to the token, at four bytes for each.
"""

from collections.abc import Sequence

from samebits_chunking import Grid
from samebits_radix import Match, Tree

from ._events import CacheReport

TIERS = ("device", "host", "storage")
_ALWAYS_LISTED = ("new", "alignment", "no_snapshot")
REASONS = (*_ALWAYS_LISTED, "evicted", "scoring", "cache_disabled")

_MOST_TOKENS = 2**22
_MOST_NODES = 2**14


def report(reused: int, **recomputed: int) -> CacheReport:
    reasons = dict.fromkeys(_ALWAYS_LISTED, 0) | {reason: count for reason, count in recomputed.items() if count}
    return CacheReport(dict.fromkeys(TIERS, 0) | {"device": reused}, reasons, prefetch="no_store")


class History:
    """The sequences that were computed most recently."""

    def __init__(self, grid: Grid) -> None:
        self._grid = grid
        self._tree = Tree(block=1)

    def record(self, tokens: Sequence[int], salt: str) -> None:
        self._tree.insert(tokens, salt)
        self._tree.evict(max(0, self._tree.tokens - _MOST_TOKENS))
        while self._tree.nodes > _MOST_NODES:
            self._tree.evict(256)

    def explain(self, prompt: Sequence[int], salt: str, match: Match) -> CacheReport:
        """Account for a prompt, from its head: reused, held but refused, evicted, off the grid, and never seen."""
        seen = max(match.matched, self._tree.match(prompt, salt).matched)
        once_held = self._grid.floor(min(seen, len(prompt) - 1))
        refused = {} if match.reason is None else {match.reason: match.matched - match.usable}
        return report(
            match.usable,
            **refused,
            evicted=once_held - match.matched,
            alignment=seen - once_held,
            new=len(prompt) - seen,
        )
