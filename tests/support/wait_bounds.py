"""The bounds on waiting, as invariants that are checked around each step of a `Stepper`.

They count the steps in which a submission has nothing running, no live one has a better priority, and it is waiting
neither for a shared prefix nor for a lower tier.
"""

from collections import Counter

_SHORT_PAGES = 4
_FEW_STEPS = 3


class WaitBounds:
    def __init__(self, stepper, patience):
        self._stepper, self._scheduler = stepper, stepper.scheduler
        self._longest = patience.overdue + patience.grace + 2 * patience.review + _FEW_STEPS
        self._live, self._begun = [], set()
        self._passed_over, self._held_up = Counter(), Counter()
        self.reached = Counter()
        """How often each bound had something to watch."""

    def watch(self, ticket):
        self._live.append(ticket)

    def step(self, step):
        """Run one step, and check that nobody has now waited too long."""
        self._live = [ticket for ticket in self._live if not ticket.finished]
        running = {ticket: self._running(ticket) for ticket in self._live}
        best = min(map(_priority, self._live), default=0)
        first = [ticket for ticket in self._live if _priority(ticket) == best]
        idle = [ticket for ticket in first if not running[ticket] and ticket not in self._begun]
        slot = self._scheduler._slots.free or any(count > 1 for count in running.values())
        with_room = [ticket for ticket in idle if slot and self._is_short_and_fits(ticket)]
        before, steps = set(self._scheduler._running), self._scheduler._counters.counts["steps"]
        step()
        started = {ticket for ticket in self._live if not running[ticket] and self._has_begun(ticket, before)}
        self._begun |= started
        if self._scheduler._counters.counts["steps"] == steps or self._scheduler.prefetcher.busy:
            return
        for ticket in with_room:
            self.reached["short requests with room"] += 1
            self._passed_over[ticket] += not started and not self._waits_for_prefix(ticket)
            assert self._passed_over[ticket] <= _FEW_STEPS, "a short request did not start although there was room"
        if idle and (eldest := idle[0]) is first[0] and eldest not in started and not self._waits_for_prefix(eldest):
            self._held_up[eldest] += 1
            self.reached["steps that the eldest waited"] += 1
            assert self._held_up[eldest] <= self._longest, "later requests starved the eldest"

    def _running(self, ticket):
        return sum(choice in self._scheduler._running for choice in ticket.choices)

    def _has_begun(self, ticket, before):
        return any(choice not in before and choice in self._scheduler._running for choice in ticket.choices) or (
            ticket not in self._begun and any(choice.report for choice in ticket.choices)
        )

    def _is_short_and_fits(self, ticket):
        cache = self._scheduler._cache
        pages = cache.pages_for(ticket.choices[0].length)
        return pages <= _SHORT_PAGES and pages + 2 * len(self._scheduler._running) <= cache.available_pages()

    def _waits_for_prefix(self, ticket):
        return ticket.choices[0] in self._scheduler._admission.prefixes._waits


def _priority(ticket):
    return ticket.choices[0].request.priority
