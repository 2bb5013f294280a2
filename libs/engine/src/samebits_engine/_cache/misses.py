"""A reason for every prompt token that is not reused.

The cache forgets what it evicts and holds only whole grid steps, so it cannot tell a lost prefix from a new one.
`PromptHistory` can: it is a second radix tree of token ids alone, exact to the token, at four bytes for each. A
third such tree ignores the weights, and so knows the prompts that are new only to the weights that they ask for.
"""

from collections.abc import Sequence

import attrs

from samebits_chunking import Grid
from samebits_radix import Match, Tree

from .._api.events import CacheReport
from .._api.reasons import ALWAYS_LISTED, FAULTS
from .._api.requests import Request
from .namespace import Namespace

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


@attrs.frozen
class Seen:
    """How many leading tokens of a prompt were computed before."""

    under_same_weights: int
    under_any_weights: int


def report(request: Request, reused: int, prefetched: PrefetchResult, **recomputed: int) -> CacheReport:
    lower = {"host": prefetched.host, "storage": prefetched.storage}
    reasons = dict.fromkeys(ALWAYS_LISTED, 0) | {reason: count for reason, count in recomputed.items() if count}
    if request.score_prompt and "cache_disabled" not in reasons:
        reasons.setdefault("scoring", 0)
    return CacheReport(
        {"device": reused - sum(lower.values())} | lower, reasons, prefetched.prefetch, prefetched.handoff
    )


class PromptHistory:
    """The sequences that were computed most recently."""

    def __init__(self, grid: Grid) -> None:
        self._grid = grid
        self._by_namespace, self._by_salt = Tree(block=1), Tree(block=1)

    def record(self, tokens: Sequence[int], namespace: Namespace) -> None:
        for tree, key in ((self._by_namespace, namespace), (self._by_salt, namespace.salt)):
            tree.insert(tokens, key)
            tree.evict(max(0, tree.tokens - HISTORY_TOKENS))
            while tree.nodes > _HISTORY_NODES:
                tree.evict(256)

    def seen(self, prompt: Sequence[int], namespace: Namespace) -> Seen:
        same, other = self._by_namespace.match(prompt, namespace), self._by_salt.match(prompt, namespace.salt)
        return Seen(same.matched, other.matched)

    def explain(
        self, request: Request, match: Match, prefetched: PrefetchResult, seen: Seen, unscored_from: int | None
    ) -> CacheReport:
        """Attribute a prompt's tokens from its start: each reason takes those that are left up to its position.

        The tokens from `unscored_from` on had to be computed for their scores, whatever was cached.
        """
        prompt, repeated = request.prompt, max(match.matched, seen.under_same_weights)
        end = len(prompt) if unscored_from is None else unscored_from
        positions = {
            "handoff": prefetched.computed_elsewhere,
            prefetched.prefetch if prefetched.prefetch in FAULTS else "declined": prefetched.promised,
            "no_snapshot": max(match.matched, prefetched.reach),
            "evicted": self._grid.floor(min(repeated, end, len(prompt) - 1)),
            "alignment": repeated,
            "other_weights": seen.under_any_weights,
            "new": len(prompt),
        }
        reached, reasons = match.usable, {}
        for reason, position in positions.items():
            reasons[reason] = max(min(position, end) - reached, 0)
            reached += reasons[reason]
        if unscored_from is not None:
            return report(request, match.usable, prefetched, **reasons, scoring=len(prompt) - end)
        divergence, first_new = request.divergence, len(prompt) - reasons["new"]
        if divergence is None or first_new >= max(divergence.end, divergence.position + 1):
            return report(request, match.usable, prefetched, **reasons)
        reasons["prefix_changed"] = max(min(divergence.end, len(prompt)) - max(divergence.position, first_new), 0)
        reasons["new"] -= reasons["prefix_changed"]
        return attrs.evolve(report(request, match.usable, prefetched, **reasons), divergence=divergence)
