"""Adds drafts to the spans of a step.

Drafts take only what is left over: rows of the budget, spare states and pages that cost no preemption. A draft holds no
token that would end its choice, so all that is accepted is kept. One that is too unlikely to be worth a row is still
compared with the token that is drawn, which is free, and that is how a choice's drafts grow again.
"""

import logging
import weakref
from array import array
from collections.abc import Sequence

import attrs

from .._backend import Draw, Outcome, Span
from .._cache import PrefixCache
from .._choice import Choice, Run
from .._layout import Layout
from .._stats import Tally
from .lookup import look_up
from .pace import Pace

_GUESS_COST = 0.25
"""Of one pass through the MTP layer and the head, as a part of a step."""
_STEPS_BETWEEN_PROBES = 16


@attrs.define
class _Drafting:
    """What is kept for one running choice."""

    pace: Pace = attrs.field(factory=Pace)
    proposal: Sequence[int] = ()
    """What may follow the choice's newest token."""
    history: "array[int]" = attrs.field(factory=lambda: array("I"))
    barred: bool = False


class Speculator:
    def __init__(self, layout: Layout, cache: PrefixCache, tally: Tally) -> None:
        self._layout, self._cache, self._tally = layout, cache, tally
        self._most = layout.options.most_drafts
        self._runs = weakref.WeakKeyDictionary[Run, _Drafting]()
        self._spare_rows = 0
        self._row_cost = 0.0

    def begin_step(self, rows: int, drafts_under_way: int) -> None:
        """The step has this many rows of its own. The more there are, the less of a row's time is spent anyway."""
        pools = self._layout.pools
        self._spare_rows = min(pools.step_tokens - rows, pools.drafts - drafts_under_way)
        self._row_cost = rows / (rows + self._layout.traits.cheap_rows)

    def extend(self, choice: Choice, run: Run, span: Span) -> Span:
        """The span with drafts to verify, and with a request for the MTP head's next guesses."""
        if span.draw is None or (own := self._drafting(run)).barred:
            return span
        left = choice.max_tokens - len(choice.output) - 1
        if not self._layout.traits.mtp and span.decode:
            own.history += choice.tokens(len(own.history), choice.length)
            own.proposal = look_up(own.history, self._most)
        wanted = min(self._paying(own, self._row_cost), self._spare_rows, left, len(own.proposal))
        drafts = own.proposal[: self._room(run, choice.length, wanted)]
        drafts, draws = self._allowed(choice, own, drafts, span.draw)
        self._spare_rows -= len(drafts)
        guesses = self._room(run, choice.length + len(drafts), min(self._guesses(choice, own), left - len(drafts) - 1))
        if not drafts and not guesses and draws[0] is span.draw:
            return span
        return attrs.evolve(span, tokens=[*span.tokens, *drafts], checks=draws[:-1], draw=draws[-1], guesses=guesses)

    def conclude(self, choice: Choice, run: Run, span: Span, outcome: Outcome) -> None:
        """Learn from a span's outcome, and leave the choice's constraint after the drafts that were accepted."""
        own, drafted, accepted = self._drafting(run), len(span.checks), len(outcome.accepted)
        self._tally.counts["draft_tokens"] += drafted
        self._tally.counts["draft_tokens_accepted"] += accepted
        if drafted:
            own.pace.record(drafted, accepted)
        elif own.proposal and outcome.drawn is not None:
            own.pace.record(1, own.proposal[0] == outcome.drawn.id)
        own.proposal = outcome.guesses
        if choice.constraint is not None and accepted < drafted:
            try:
                choice.constraint.rollback(drafted - accepted)
            except BaseException:
                self._bar(choice, own)

    def _drafting(self, run: Run) -> _Drafting:
        return self._runs.get(run) or self._runs.setdefault(run, _Drafting())

    def _paying(self, own: _Drafting, cost: float) -> int:
        return own.pace.length(self._most, cost) if self._layout.options.adaptive_drafts else self._most

    def _guesses(self, choice: Choice, own: _Drafting) -> int:
        if not self._layout.traits.mtp:
            return 0
        probe = not own.pace.missed or len(choice.output) % _STEPS_BETWEEN_PROBES == 0
        return self._paying(own, self._row_cost + _GUESS_COST) or int(probe)

    def _room(self, run: Run, start: int, wanted: int) -> int:
        """For how many of the `wanted` positions from `start` on there are pages."""
        if wanted <= 0:
            return 0
        self._cache.grow(run.lease, start + wanted)
        return min(wanted, len(run.lease.pages) * self._layout.traits.page_tokens - start)

    def _allowed(
        self, choice: Choice, own: _Drafting, proposal: Sequence[int], first: Draw
    ) -> tuple[list[int], list[Draw]]:
        """The drafts up to a forbidden or final one, and a draw before and after each. Advances the constraint."""
        drafts, draws = list[int](), [first]
        try:
            for token in proposal:
                if token in choice.stop_tokens or not _allows(draws[-1], token):
                    break
                if choice.constraint is not None:
                    if (mask := draws[-1].allowed) is not None:  # A constraint may fill one array again and again.
                        draws[-1] = attrs.evolve(draws[-1], allowed=mask.copy())
                    choice.constraint.accept(token)
                drafts.append(token)
                draws.append(choice.draw(self._layout.traits.vocabulary, drafts))
        except BaseException:
            self._bar(choice, own)
            return [], draws[:1]
        return drafts, draws

    def _bar(self, choice: Choice, own: _Drafting) -> None:
        """A constraint that fails on a draft might never have met it. The choice goes on with a new one, undrafted."""
        choice.constraint, own.barred = None, True
        self._tally.notice(logging.WARNING, "A constraint could not follow a draft, so its request gets no more")


def _allows(draw: Draw, token: int) -> bool:
    return draw.allowed is None or bool(draw.allowed[token // 32] >> token % 32 & 1)
