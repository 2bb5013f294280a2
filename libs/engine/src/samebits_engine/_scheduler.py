"""The step function: plan a batch, run it, commit.

It has no thread and waits only for the back end: the lower tiers are polled. Between steps every ledger balances, so
choices may be added and cancelled there. When pages run out, the youngest running choice is preempted; the oldest
always fits, so it always advances. Prompt lookup aside, no work in a decode step depends on the length of a context or
the size of the tree.

A pipeline has a batch under way for each stage. No choice is in two of them, or is stopped while it is in one.
"""

import logging
from collections import deque
from collections.abc import Callable, Iterable

import attrs

from samebits_chunking import Anchor, rolling_anchor
from samebits_hicache import Receipt, Write

from ._admission import Admission
from ._backend import Backend, Outcome, Span
from ._backing import open_tiers
from ._cache import PrefixCache
from ._choice import Choice, Run
from ._events import Event, Finished, FinishReason, Generated, Published, Started, Token
from ._layout import Layout
from ._retrieval import Retrieval
from ._slots import Slots
from ._speculation import Speculator
from ._stats import Stats, Tally

_log = logging.getLogger(__package__)

_LASTING = (Anchor.BRANCH, Anchor.HINT, Anchor.PERIODIC)


class Scheduler:
    def __init__(self, backend: Backend, layout: Layout) -> None:
        self._backend = backend
        self._layout = layout
        self._tally = Tally()
        self._slots = Slots(layout.pools.running)
        self._tiers = open_tiers(backend, layout)
        self._cache = PrefixCache(layout, self._tiers, self._tally)
        self.retrieval = Retrieval(layout, self._cache, self._tiers, self._tally)
        self._admission = Admission(layout, self._cache, self.retrieval, self._slots, self._tally)
        self._speculator = Speculator(layout, self._cache, self._tally) if layout.options.speculate else None
        self._under_way: deque[tuple[dict[Choice, Span], Iterable[Outcome]]] = deque()
        self._receipts: dict[Receipt, Callable[[Write], None]] = {}
        self._running: dict[Choice, Run] = {}
        self._events: list[tuple[Choice, Event]] = []
        self.failures_in_a_row = 0

    @property
    def busy(self) -> bool:
        return bool(self._running or self._admission.waiting or self._receipts or self._tiers.busy)

    @property
    def runnable(self) -> bool:
        """Whether a step may compute anything. A scheduler that is busy and not runnable has only to poll."""
        return bool(self._running or (self._admission.waiting and self._admission.worth_a_look))

    def add(self, choices: Iterable[Choice]) -> None:
        for choice in choices:
            self._admission.enqueue(choice)

    def finish(self, choice: Choice, reason: FinishReason, error: str | None = None) -> None:
        """End a choice, and cache what it computed. One that has ended already is left alone."""
        while choice in self._running and self._running[choice].under_way:
            self._land()
        if choice in self._running:
            if choice.request.publish and reason in (FinishReason.STOP, FinishReason.LENGTH):
                self._finish_when_stored(choice, reason)
                return
            self._vacate(choice)
        elif choice in self._admission.waiting:
            self._admission.remove(choice)
        else:
            return
        self._report_end(choice, reason, error)

    def flush(self, then: Callable[[Write], None] = lambda outcome: None) -> None:
        """Empty the device and the host, once what the store still lacks has been written or given up."""

        def empty(outcome: Write) -> None:
            self._cache.flush()
            then(outcome)

        self._when_written(self._tiers.sync(), empty)

    def poll(self) -> None:
        """Move transfers and handoffs on, without waiting for any."""
        self._tiers.poll()
        if self.retrieval.poll():
            self._admission.wake()
        for receipt in list(self._receipts):
            self._when_written(receipt, self._receipts.pop(receipt))

    def step(self) -> None:
        """Compute one batch. If the back end raises, the choices in that batch fail and the others go on."""
        self.poll()
        while self._under_way and self._must_land():
            self._land()
        self._grow()
        self._admit()
        if not self._running:
            return
        if batch := self._plan():
            self._launch(batch)
        full = len(self._under_way) == self._layout.traits.stages
        if self._under_way and (full or not batch or all(run.under_way for run in self._running.values())):
            self._land()

    def take_events(self) -> list[tuple[Choice, Event]]:
        events, self._events = self._events, []
        return events

    def stats(self) -> Stats:
        queues = {"running": len(self._running), "waiting": len(self._admission.waiting)}
        return self._tally.freeze(self._tiers.stats(), **queues, **self._cache.gauges())

    def close(self) -> Write:
        """Wait for the last writes to the store. The back end must still be open."""
        for choice in list(self._admission.waiting):
            self._admission.remove(choice)
        return self._tiers.close()

    def audit(self) -> None:
        """Recount every ledger. Raises `AuditError` on a difference."""
        self._slots.audit((run.slot for run in self._running.values()), "running slot")
        self._cache.audit([*(run.lease for run in self._running.values()), *self.retrieval.leases])

    def _when_written(self, receipt: Receipt, then: Callable[[Write], None]) -> None:
        if receipt.outcome is None:
            self._receipts[receipt] = then
        else:
            then(receipt.outcome)

    def _finish_when_stored(self, choice: Choice, reason: FinishReason) -> None:
        backing, cut = self._running[choice].lease.backing, self._layout.grid.floor(choice.next_turn)
        assert backing is not None
        self._vacate(choice)
        chain = backing.chain(choice.tokens, cut)

        def end(outcome: Write) -> None:
            error = None if outcome is Write.STORED else f"the prefix was not stored, for the reason {outcome}"
            published = Published(cut, chain.digest(cut).hex())
            self._report_end(choice, FinishReason.ERROR if error else reason, error, published)

        self._when_written(self._tiers.publish(chain.path(0, cut) + chain.state(cut) if cut else []), end)

    def _launch(self, batch: dict[Choice, Span]) -> None:
        self._tally.counts["steps"] += 1
        try:
            self._under_way.append((batch, self._backend.forward(list(batch.values()))))
        except Exception as error:
            self._fail(list(batch), error)
            return
        for choice in batch:
            self._running[choice].under_way = True

    def _land(self) -> None:
        """Wait for the oldest batch, and commit it."""
        batch, pending = self._under_way.popleft()
        try:
            outcomes = list(pending)
        except Exception as error:
            self._fail(list(batch), error)
            return
        self.failures_in_a_row = 0
        for (choice, span), outcome in zip(batch.items(), outcomes, strict=True):
            self._commit(choice, span, outcome)

    def _admit(self) -> None:
        for choice, snapshot in self._admission.admit(self._running):
            try:
                self._backend.begin(self._running[choice].slot, snapshot)
            except Exception as error:
                self._fail([choice], error)

    def _must_land(self) -> bool:
        """Before a choice is preempted, and before a newcomer may ask a prefill for a snapshot in its next chunk."""
        prefills = (not span.decode for batch, _ in self._under_way for span in batch.values())
        if self._admission.waiting and self._admission.worth_a_look and any(prefills):
            return True
        return not all(self._cache.grow(run.lease, choice.length) for choice, run in self._running.items())

    def _grow(self) -> None:
        """Give each running choice, oldest first, a page for its newest token."""
        for choice, run in list(self._running.items()):
            while choice in self._running and not self._cache.grow(run.lease, choice.length):
                if self.retrieval.give_way():
                    self._admission.wake()
                else:
                    self._preempt(next(reversed(self._running)))

    def _preempt(self, choice: Choice) -> None:
        choice.reached = self._running[choice].computed
        self._vacate(choice)
        self._admission.enqueue(choice, first=True)
        self._tally.counts["preemptions"] += 1
        self._tally.notice(logging.WARNING, "A request was preempted: the KV pool is full")

    def _plan(self) -> dict[Choice, Span]:
        turn = self._tally.counts["steps"]
        ready = [(choice, run) for choice, run in self._running.items() if not run.under_way]
        decoding = [(choice, run) for choice, run in ready if run.computed >= run.prefill_end]
        prefilling = [(choice, run) for choice, run in ready if run.computed < run.prefill_end]
        decodes = min(len(decoding), -(-len(self._running) // self._layout.traits.stages))
        shares = self._layout.budget.divide(turn, decodes, [(r.computed, r.prefill_end) for _, r in prefilling])
        if shares.decodes < len(decoding):
            decoding.sort(key=lambda decoder: decoder[1].last_step)

        stops = {choice: run.computed + 1 for choice, run in decoding[: shares.decodes]}
        for (choice, run), stop in zip(prefilling, shares.stops, strict=True):
            if stop > run.computed:
                stops[choice] = stop
        if self._speculator is not None:
            rows = sum(stop - self._running[choice].computed for choice, stop in stops.items())
            checks = sum(len(span.checks) for batch, _ in self._under_way for span in batch.values())
            self._speculator.begin_step(rows, checks)
        return {choice: span for choice, stop in stops.items() if (span := self._span(choice, stop))}

    def _span(self, choice: Choice, stop: int) -> Span | None:
        run = self._running[choice]
        start = run.computed
        try:
            draw = choice.draw(self._layout.traits.vocabulary) if stop == choice.length and choice.max_tokens else None
        except BaseException as error:
            self._constraint_failed(choice, error)
            return None
        span = Span(
            slot=run.slot,
            start=start,
            tokens=choice.tokens(start, stop),
            pages=run.lease.pages,
            snapshots=self._snapshots(choice, run, stop),
            targets=choice.prompt[start + 1 : stop + 1] if choice.scoring else (),
            draw=draw,
            top_logprobs=choice.request.sampling.top_logprobs,
            decode=start >= run.prefill_end,
        )
        if self._speculator is not None and (span := self._speculator.extend(choice, run, span)).checks:
            return attrs.evolve(span, snapshots=self._snapshots(choice, run, stop + len(span.checks)))
        return span

    def _snapshots(self, choice: Choice, run: Run, stop: int) -> list[tuple[int, int]]:
        """Find slots for the anchors that a span passes, the most useful first, and for its rolling snapshot."""
        for position in sorted(run.anchors, key=run.anchors.__getitem__):
            if position <= stop:
                self._cache.reserve(run.lease, position)
        snapshots = sorted(run.lease.reserved.items())
        rolling = rolling_anchor(
            self._layout.grid,
            len(choice.prompt),
            run.computed,
            stop,
            decode_equals_prefill=self._layout.traits.decode_equals_prefill,
        )
        if rolling is None or rolling in run.anchors:
            return snapshots
        slot = self._cache.roll(run.lease)
        return snapshots if slot is None else [*snapshots, (rolling, slot)]

    def _commit(self, choice: Choice, span: Span, outcome: Outcome) -> None:
        run = self._running[choice]
        run.computed += len(span.tokens) - len(span.checks) + len(outcome.accepted)
        run.last_step, run.under_way = self._tally.counts["steps"], False
        for position, slot in span.snapshots:
            if slot == run.lease.rolling_slot and position <= run.computed:
                run.lease.rolling_position = position
        self._tally.counts["computed_tokens"] += len(span.tokens)
        if len(outcome.scores) == len(span.targets) > 0:
            choice.scores[span.start : span.start + len(span.targets)] = outcome.scores
        if not span.decode:
            self._publish_prefill(choice, run)
        if not choice.started and run.computed == len(choice.prompt) and not choice.scoring:
            self._report_start(choice)

        if self._speculator is not None:
            self._speculator.conclude(choice, run, span, outcome)
        for token in outcome.accepted:
            self._report_token(choice, token)
            choice.output.append(token.id)
        if outcome.error is not None:
            self.finish(choice, FinishReason.ERROR, outcome.error)
        elif outcome.drawn is not None:
            self._report_token(choice, outcome.drawn)
            self._accept(choice, outcome.drawn.id)
        elif choice.started and not choice.max_tokens:
            self.finish(choice, FinishReason.LENGTH)

    def _publish_prefill(self, choice: Choice, run: Run) -> None:
        """Make a chunk and its snapshots reusable at once: most siblings arrive while this choice still runs."""
        self._tally.counts["prefill_cuts"] += run.computed < run.prefill_end
        if not self._layout.options.prefix_cache:
            return
        passed = sorted(position for position in run.anchors if position <= run.computed)
        for position in passed:
            self._cache.publish(run.lease, choice.tokens, position, lasting=run.anchors.pop(position) in _LASTING)
            if position == self._layout.grid.floor(choice.next_turn):
                self._cache.pin(run.lease)
        self._cache.publish(run.lease, choice.tokens, self._layout.grid.floor(run.computed))
        if run.computed == run.prefill_end:
            self._cache.remember(choice.prompt, run.lease.salt)
        if passed or run.computed == run.prefill_end:
            self._admission.wake()

    def _accept(self, choice: Choice, token: int) -> None:
        try:
            reason = choice.accept(token)
        except BaseException as error:
            self._constraint_failed(choice, error)
            return
        if reason is not None:
            self.finish(choice, reason)

    def _constraint_failed(self, choice: Choice, error: BaseException) -> None:
        """Grammar libraries are often written in Rust, whose panics are not an `Exception`."""
        self.finish(choice, FinishReason.ERROR, f"the constraint failed: {type(error).__name__}: {error}")

    def _vacate(self, choice: Choice) -> None:
        """Stop running a choice, and cache all that it computed and that a prompt could use."""
        run = self._running[choice]
        if self._layout.options.prefix_cache:
            reusable = run.computed if self._layout.traits.decode_equals_prefill else min(run.computed, run.prefill_end)
            self._cache.publish_rolling(run.lease, choice.tokens)
            self._cache.publish(run.lease, choice.tokens, self._layout.grid.floor(reusable))
            self._cache.remember(choice.tokens(0, reusable), run.lease.salt)
        if run.lease.backing is not None:
            used = {run.resumed_at, self._layout.grid.floor(choice.next_turn)}
            run.lease.backing.keep(choice.tokens, run.lease.node.end, snapshots=used)
        self._release(choice)

    def _release(self, choice: Choice) -> None:
        run = self._running.pop(choice)
        self._cache.release(run.lease)
        self._slots.give(run.slot)
        self._admission.wake()

    def _fail(self, choices: list[Choice], error: Exception) -> None:
        """Nothing that a failed step may have written reaches the cache."""
        _log.error("A step failed, and with it %d choices", len(choices), exc_info=error)
        self._tally.counts["failed_steps"] += 1
        self.failures_in_a_row += 1
        for choice in choices:
            self._release(choice)
            self._report_end(choice, FinishReason.ERROR, f"the step failed: {type(error).__name__}: {error}")

    def _report_start(self, choice: Choice) -> None:
        report = choice.report
        assert report is not None
        choice.started = True
        self._events.append(
            (choice, Started(choice.request_index, choice.index, choice.seed, report, tuple(choice.scores)))
        )
        self._tally.counts["prompt_tokens"] += len(choice.prompt)
        self._tally.reused.update(report.reused)
        self._tally.recomputed.update(report.recomputed)

    def _report_token(self, choice: Choice, token: Token) -> None:
        self._events.append((choice, Generated(choice.request_index, choice.index, token)))
        self._tally.counts["generated_tokens"] += 1

    def _report_end(
        self, choice: Choice, reason: FinishReason, error: str | None, published: Published | None = None
    ) -> None:
        self._tally.finished[reason.value] += 1
        self._events.append((choice, Finished(choice.request_index, choice.index, reason, error, published)))
