"""A reason for every prompt token that is not reused.

The cache forgets what it evicts and holds only whole grid steps, so it cannot tell a lost prefix from a new one.
`PromptHistory` can: it is a second radix tree of token ids alone, exact to the token, at four bytes for each.
"""

from collections.abc import Sequence

import attrs

from samebits_chunking import Grid
from samebits_radix import Match, Tree

from .._api.events import CacheReport
from .._api.reasons import ALWAYS_LISTED, FAULTS
from .._api.requests import Request

HISTORY_TOKENS = 2**22
_HISTORY_NODES = 2**14


@attrs.frozen(kw_only=True)
class PrefetchResult:
    """What the lower tiers and a prefiller did for a prompt."""

    prefetch: str
    host: int = 0
    storage: int = 0
    promised: int = 0
    """The length that they reported they could restore."""
    reach: int = 0
    """How many tokens of its KV they hold, with or without a snapshot."""
    handoff: str | None = None
    computed_elsewhere: int = 0


def report(reused: int, prefetched: PrefetchResult, **recomputed: int) -> CacheReport:
    lower = {"host": prefetched.host, "storage": prefetched.storage}
    reasons = dict.fromkeys(ALWAYS_LISTED, 0) | {reason: count for reason, count in recomputed.items() if count}
    return CacheReport(
        {"device": reused - sum(lower.values())} | lower, reasons, prefetched.prefetch, prefetched.handoff
    )


class PromptHistory:
    """The sequences that were computed most recently."""

    def __init__(self, grid: Grid) -> None:
        self._grid = grid
        self._tree = Tree(block=1)

    def record(self, tokens: Sequence[int], salt: str) -> None:
        self._tree.insert(tokens, salt)
        self._tree.evict(max(0, self._tree.tokens - HISTORY_TOKENS))
        while self._tree.nodes > _HISTORY_NODES:
            self._tree.evict(256)

    def seen(self, prompt: Sequence[int], salt: str) -> int:
        """How many leading tokens were computed before."""
        return self._tree.match(prompt, salt).matched

    def explain(
        self, request: Request, match: Match, prefetched: PrefetchResult, seen: int, unscored_from: int | None
    ) -> CacheReport:
        """Attribute a prompt's tokens from its start: each reason takes those that are left up to its position.

        The tokens from `unscored_from` on had to be computed for their scores, whatever was cached.
        """
        prompt, seen = request.prompt, max(match.matched, seen)
        end = len(prompt) if unscored_from is None else unscored_from
        positions = {
            "handoff": prefetched.computed_elsewhere,
            prefetched.prefetch if prefetched.prefetch in FAULTS else "declined": prefetched.promised,
            "no_snapshot": max(match.matched, prefetched.reach),
            "evicted": self._grid.floor(min(seen, end, len(prompt) - 1)),
            "alignment": seen,
            "new": len(prompt),
        }
        reached, reasons = match.usable, {}
        for reason, position in positions.items():
            reasons[reason] = max(min(position, end) - reached, 0)
            reached += reasons[reason]
        if unscored_from is not None:
            return report(match.usable, prefetched, **reasons, scoring=len(prompt) - end)
        divergence, first_new = request.divergence, len(prompt) - reasons["new"]
        if divergence is None or first_new >= max(divergence.end, divergence.position + 1):
            return report(match.usable, prefetched, **reasons)
        reasons["prefix_changed"] = max(min(divergence.end, len(prompt)) - max(divergence.position, first_new), 0)
        reasons["new"] -= reasons["prefix_changed"]
        return attrs.evolve(report(match.usable, prefetched, **reasons), divergence=divergence)
