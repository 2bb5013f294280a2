"""The scheduler's step: plan a batch of decodes and prefill chunks, run it, and commit the results.

It has no thread and waits only for the back end: the lower cache tiers are polled. Between steps every page and slot
has one owner, so sequences may be added and cancelled there. When pages run out, the last running sequence in the
queue's order is preempted; the first always fits, so it always advances. Apart from prompt lookup, no work in a decode
step depends on the length of a context.

With pipeline parallelism, one batch is in flight for each stage. A sequence is in at most one of them, and is not
stopped until that batch's results are in.

With async scheduling, the layers of step N + 1 are queued before the tokens of step N are taken, and its sampling
after. So the device is busy while the host commits and plans, and masks and penalties still see every token. A sequence
that ends in step N leaves a chunk in step N + 1, which writes only to its own slots and to pages that are never
published. All can be reused at once, since the device works in order.
"""

import itertools
import logging
from collections import deque
from collections.abc import Callable, Iterable
from typing import Any, cast

from samebits_hicache import Receipt, Write
from samebits_radix import Node

from .._api.errors import RequestError
from .._api.events import ErrorInfo, ErrorKind, Event, FinishReason, Published
from .._api.stats import Counters, Stats
from .._backend import AsyncBackend, Backend, ScheduledChunk, StepOutput
from .._cache.allocator import SlotAllocator
from .._cache.prefix_cache import PrefixCache
from .._cache.write_through import open_tiers
from .._config import EngineConfig
from .adapter_slots import AdapterSlots
from .admission import Admission
from .image_encoder import EncodingError, ImageEncoder
from .planner import Batch, Planner
from .prefetcher import Prefetcher
from .recorder import Recorder
from .reporter import Reporter
from .room import Patience
from .sequence import RunningState, Sequence
from .served import Served
from .speculation.speculator import Speculator

_log = logging.getLogger(__package__)


class Scheduler:
    def __init__(self, backend: Backend, config: EngineConfig, patience: Patience | None = None) -> None:
        patience = patience or Patience()
        self._backend = backend
        self._config = config
        self._counters = Counters()
        self._slots = SlotAllocator(config.pools.running)
        self.adapter_slots = AdapterSlots(backend, config.pools.adapters, patience.grace, self._counters)
        self._tiers = open_tiers(backend, config)
        self._cache = PrefixCache(config, self._tiers, self._counters)
        self.prefetcher = Prefetcher(config, self._cache, self._tiers, self._counters)
        self._admission = Admission(
            config, self._cache, self.prefetcher, self._slots, self.adapter_slots, self._counters, patience
        )
        self._encoder = ImageEncoder(backend, config, self._tiers, self._counters, self._admission.waiting.is_open)
        self._recorder = Recorder(config, self._cache, self._admission.prefixes.published)
        self._speculator = Speculator(config, self._cache, self._counters) if config.options.speculate else None
        self._planner = Planner(config, self._cache, self._speculator, self._constraint_failed)
        self._in_flight: deque[tuple[Batch, Iterable[StepOutput]]] = deque()
        self._receipts: dict[Receipt, Callable[[Write], None]] = {}
        self._running: dict[Sequence, RunningState] = {}
        self.reporter = Reporter(self._counters)
        self.served = Served(config.info)
        self.failures_in_a_row = 0

    @property
    def busy(self) -> bool:
        return self.has_requests or self._tiers.busy

    @property
    def has_requests(self) -> bool:
        """Whether any sequence is running, waiting or being published, or a flush is under way."""
        return bool(self._running or self._admission.waiting or self._receipts)

    @property
    def transferring(self) -> bool:
        return bool(self._receipts or self._tiers.busy)

    @property
    def runnable(self) -> bool:
        """Whether a step may compute anything. A scheduler that is busy but not runnable only needs polling."""
        unblocked = not all(itertools.starmap(self._encoder.is_blocked, self._running.items()))
        return unblocked or bool(self._admission.waiting and self._admission.needs_review)

    def add(self, seqs: Iterable[Sequence]) -> None:
        """Queue sequences that were submitted together. They share the running slots with other such groups."""
        for seq in (seqs := list(seqs)):
            seq.bind(self.served.info)
        self._encoder.place(seqs, self.served.info)
        self._admission.add(seqs)

    def sequences(self) -> list[Sequence]:
        """All that are waiting or running, in order of arrival."""
        return self._admission.waiting.everyone()

    def serve(self, served: Served) -> None:
        """Use these weights for those that are added from now on. Take out all others if the base weights are new."""
        self.served = served
        self._cache.serve(served.state_formats)
        self.adapter_slots.keep_only({adapter.digest for adapter in served.adapters.values()})

    def settle(self) -> None:
        """Commit every batch that is in flight."""
        while self._in_flight:
            self._collect_oldest()

    def withdraw(self, seq: Sequence) -> None:
        """Remove a sequence that is not in flight, and cache what it computed. Nothing is reported."""
        self._admission.remove(seq, self._retire(seq) if seq in self._running else None)
        self._encoder.forget_unneeded()

    def finish(self, seq: Sequence, reason: FinishReason, error: ErrorInfo | None = None) -> None:
        """End a sequence, and cache what it computed. One that has ended already is left alone."""
        while seq in self._running and self._running[seq].in_flight:
            self._collect_oldest()
        if seq in self._running and seq.request.publish and reason in (FinishReason.STOP, FinishReason.LENGTH):
            self._finish_when_stored(seq, reason)
        elif seq in self._running or seq in self._admission.waiting:
            self.withdraw(seq)
            self.reporter.end(seq, reason, error)

    def flush(self, then: Callable[[Write], None] = lambda outcome: None) -> None:
        """Empty the device and host tiers, once the pending writes to the store have ended or been given up."""

        def empty(outcome: Write) -> None:
            self._cache.flush(state.lease for state in self._running.values())
            self._encoder.cache.flush()
            then(outcome)

        self._when_written(self._tiers.sync(), empty)

    def poll(self) -> None:
        """Advance transfers and handoffs, without waiting for any."""
        self._tiers.poll()
        if self.prefetcher.poll():
            self._admission.wake()
        for receipt in list(self._receipts):
            self._when_written(receipt, self._receipts.pop(receipt))

    def step(self) -> None:
        """Compute one batch. If the back end raises, the sequences in that batch fail and the others go on."""
        self.poll()
        while self._in_flight and self._must_collect():
            self._collect_oldest()
        if not self._in_flight:
            self._grow()
        self._admit()
        if self._admission.to_preempt:
            self._make_room()
        if self.adapter_slots.copies_due:
            self._copy_adapters()
        encoded = self._config.info.vision is not None and self._encode_images()
        drafts = sum(len(chunk.verify) for chunk in self._chunks_in_flight()) if self._speculator else 0
        if batch := self._planner.plan(self._running, self._counters.counts["steps"], drafts):
            self._launch(batch)
        elif encoded:
            self._counters.counts["steps"] += 1
        if self._in_flight and not (batch and self._can_run_ahead()):
            self._collect_oldest()

    def take_events(self) -> list[tuple[Sequence, Event]]:
        return self.reporter.take_events()

    def stats(self, held: int = 0, **fields: Any) -> Stats:
        """With `held` more sequences that wait outside the scheduler, and with the caller's own fields."""
        queues = {"running": len(self._running), "waiting": len(self._admission.waiting) + held}
        queues["states_total"] = self._config.pools.running if self._config.info.snapshot_bytes else 0
        return self._counters.freeze(self._tiers.stats(), **queues, **self._cache.gauges(), **fields)

    def close(self) -> Write:
        """Wait for the last writes to the store. The back end must still be open."""
        for seq in list(self._admission.waiting):
            self._admission.remove(seq)
        return self._tiers.close()

    def audit(self) -> None:
        """Check the ownership of every page and slot. Raises `AuditError` on a mismatch."""
        self._slots.audit((state.slot for state in self._running.values()), "running slot")
        self.adapter_slots.audit(self._running)
        self._cache.audit([*(state.lease for state in self._running.values()), *self.prefetcher.leases])

    def _when_written(self, receipt: Receipt, then: Callable[[Write], None]) -> None:
        if receipt.outcome is None:
            self._receipts[receipt] = then
        else:
            then(receipt.outcome)

    def _finish_when_stored(self, seq: Sequence, reason: FinishReason) -> None:
        cut = self._config.grid.floor(seq.expected_reuse)
        chain = self._cache.block_keys(self._running[seq].lease, seq.tokens, cut)
        self.withdraw(seq)

        def end(outcome: Write) -> None:
            error = None
            if outcome is not Write.STORED:
                error = ErrorInfo(ErrorKind.NOT_STORED, f"the prefix was not stored, for the reason {outcome}")
            published = Published(cut, chain.digest(cut).hex())
            self.reporter.end(seq, FinishReason.ERROR if error else reason, error, published)

        self._when_written(self._tiers.publish(chain.path(0, cut) + chain.state(cut) if cut else []), end)

    def _launch(self, batch: Batch) -> None:
        self._counters.counts["steps"] += 1
        if self._config.async_scheduling and self._in_flight:
            self._launch_behind(batch)
            return
        try:
            pending = self._backend.forward(list(batch.values()))
        except Exception as error:
            self._fail(list(batch), error)
        else:
            self._mark_in_flight(batch, pending)

    def _launch_behind(self, batch: Batch) -> None:
        """Queue a batch's layers behind the batch in flight, commit that, and sample for the sequences that go on."""
        backend = cast(AsyncBackend, self._backend)
        incomplete = {seq: state for seq in batch if (state := self._running[seq]).in_flight}
        for seq, state in incomplete.items():
            state.snapshots_queued = bool(batch[seq].snapshots)
        try:
            hidden = backend.hidden_states(list(batch.values()))
        except Exception as error:
            self._collect_oldest()
            self._fail([seq for seq in batch if seq in self._running], error)
            return
        self._collect_oldest()
        for seq, state in incomplete.items():
            if seq in self._running:
                batch[seq] = self._planner.complete(seq, state, batch[seq]) or batch[seq]
            state.snapshots_queued = False
        live = [seq in self._running for seq in batch]
        try:
            pending = backend.outputs(list(batch.values()), hidden)
        except Exception as error:
            self._fail(list(itertools.compress(batch, live)), error)
        else:
            self._mark_in_flight(dict(itertools.compress(batch.items(), live)), itertools.compress(pending, live))

    def _mark_in_flight(self, batch: Batch, pending: Iterable[StepOutput]) -> None:
        self._in_flight.append((batch, pending))
        for seq, chunk in batch.items():
            state = self._running[seq]
            state.in_flight, state.last_step = chunk, self._counters.counts["steps"]

    def _can_run_ahead(self) -> bool:
        """Whether the next step can be planned without the results of those in flight."""
        if not self._config.async_scheduling:
            if len(self._in_flight) == self._config.info.stages:
                return False
        elif self._speculator and any(map(self._speculator.expects_drafts, self._running.values())):
            return False
        return any(itertools.starmap(self._planner.is_ready, self._running.items()))

    def _chunks_in_flight(self) -> list[ScheduledChunk]:
        return [chunk for batch, _ in self._in_flight for chunk in batch.values()]

    def _collect_oldest(self) -> None:
        """Wait for the oldest batch, and commit it."""
        batch, pending = self._in_flight.popleft()
        try:
            outputs = list(pending)
        except Exception as error:
            self._fail(list(batch), error)
            return
        if batch:
            self.failures_in_a_row = 0
        for (seq, chunk), output in zip(batch.items(), outputs, strict=True):
            self._commit(seq, chunk, output)

    def _admit(self) -> None:
        for seq, snapshot in self._admission.admit(self._running):
            try:
                self._backend.begin(self._running[seq].slot, snapshot)
            except Exception as error:
                self._fail([seq], error)

    def _make_room(self) -> None:
        """Preempt the sequences that must give way to a waiting one. If results are due, ask again once they are in.

        None is preempted before a step has run since it started, so no two sequences can keep each other from running.
        """
        if self._in_flight:
            self.settle()
            self._grow()
            self._admit()
        if any(self._running[seq].started_at == self._counters.counts["steps"] for seq in self._admission.to_preempt):
            return
        for seq in self._admission.to_preempt:
            self._preempt(seq, "another request was due its share")
        self._admit()

    def _copy_adapters(self) -> None:
        self.settle()
        for seqs, error in self.adapter_slots.copy():
            self._fail(seqs, error)
        self._grow()

    def _encode_images(self) -> bool:
        try:
            return self._encoder.step(self._running)
        except EncodingError as failure:
            self.settle()
            self._fail([seq for seq in failure.seqs if seq in self._running], failure.cause)
            self._grow()
            return False

    def _must_collect(self) -> bool:
        """Whether a batch in flight must finish first.

        It must before a preemption, and before a new sequence can ask a running prefill for a snapshot in its next
        chunk. The snapshots that it writes can be neither evicted nor weighed yet, so it also must if their sequence
        has more anchors, and the pool may have to choose.
        """
        prefills = [state for state in self._running.values() if state.in_flight and not state.in_flight.decode]
        if prefills and self._admission.waiting and self._admission.needs_review:
            return True
        if self._config.async_scheduling:
            anchors = [(state.scheduled, state.anchors) for state in prefills if state.anchors]
            between = any(min(positions) <= scheduled < max(positions) for scheduled, positions in anchors)
            if between and sum(len(positions) for _, positions in anchors) > self._cache.free_snapshots:
                return True
        return not all(itertools.starmap(self._planner.grow, self._running.items()))

    def _grow(self) -> None:
        """Give each running sequence, oldest first, a page for its newest token. Preempt others if need be."""
        for seq, state in list(self._running.items()):
            while seq in self._running and not self._planner.grow(seq, state):
                if self.prefetcher.yield_pages():
                    self._admission.wake()
                else:
                    self._preempt(self._admission.waiting.last(self._running), "the KV pool is full")

    def _preempt(self, seq: Sequence, cause: str) -> None:
        seq.preempted_at = self._running[seq].computed
        self._retire(seq, preempted=True)
        self._admission.preempted(seq)
        self._counters.counts["preemptions"] += 1
        self._counters.log_sampled(logging.WARNING, f"A request was preempted: {cause}")

    def _commit(self, seq: Sequence, chunk: ScheduledChunk, output: StepOutput) -> None:
        state = self._running[seq]
        state.computed += len(chunk.tokens) - len(chunk.verify) + len(output.accepted)
        state.in_flight = None
        self._cache.commit(state.lease, state.computed, chunk.snapshots)
        self._counters.counts["computed_tokens"] += len(chunk.tokens)
        if len(output.scores) == len(chunk.targets) > 0:
            seq.scores[chunk.start : chunk.start + len(chunk.targets)] = output.scores
        if not chunk.decode:
            self._counters.counts["prefill_cuts"] += state.computed < state.prefill_end
            if self._recorder.after_prefill_chunk(seq, state):
                self._admission.wake()
        if not seq.started and state.computed == len(seq.prompt) and not seq.scoring:
            self.reporter.start(seq)

        if self._speculator is not None:
            self._speculator.end_step(seq, state, chunk, output)
        for token in output.accepted:
            self.reporter.token(seq, token)
            seq.output.append(token.id)
        if output.error is not None:
            self.finish(seq, FinishReason.ERROR, output.error)
        elif output.sampled is not None:
            self.reporter.token(seq, output.sampled)
            self._accept(seq, output.sampled.id)
        elif seq.started and not seq.max_tokens:
            self.finish(seq, FinishReason.LENGTH)

    def _accept(self, seq: Sequence, token: int) -> None:
        try:
            reason = seq.accept(token)
        except BaseException as error:
            self._constraint_failed(seq, error)
            return
        if reason is not None:
            self.finish(seq, reason)

    def _constraint_failed(self, seq: Sequence, error: BaseException) -> None:
        """Grammar libraries are often written in Rust, whose panics are not an `Exception`."""
        if isinstance(error, RequestError):
            info = ErrorInfo(ErrorKind.BAD_REQUEST, str(error))
        else:
            info = ErrorInfo(ErrorKind.CONSTRAINT_FAILED, f"the constraint failed: {type(error).__name__}: {error}")
        self.finish(seq, FinishReason.ERROR, info)

    def _retire(self, seq: Sequence, *, preempted: bool = False) -> Node:
        """Stop running a sequence, and cache all of it that a later prompt could reuse. Returns where that ends."""
        self._recorder.when_stopped(seq, self._running[seq], preempted=preempted)
        return self._release(seq)

    def _release(self, seq: Sequence) -> Node:
        state = self._running.pop(seq)
        self._slots.give(state.slot)
        self.adapter_slots.give(seq, state.adapter_slot)
        return self._cache.release(state.lease)

    def _fail(self, seqs: list[Sequence], error: Exception) -> None:
        """Nothing that a failed step may have written reaches the cache."""
        _log.error("A step failed, and with it %d choices", len(seqs), exc_info=error)
        self._counters.counts["failed_steps"] += 1
        self.failures_in_a_row += 1
        info = ErrorInfo(ErrorKind.STEP_FAILED, f"the step failed: {type(error).__name__}: {error}")
        for seq in seqs:
            self._admission.remove(seq, self._release(seq))
            self.reporter.end(seq, FinishReason.ERROR, info)
        self._encoder.forget_unneeded()
