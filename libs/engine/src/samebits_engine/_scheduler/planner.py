"""Chooses the chunks of a step: which running sequences advance, how far, and where they save snapshots.

With async scheduling, a sequence's next chunk is planned while its last one is still in flight. The token that it is
to compute may not be known yet, and it may never be wanted. So it is planned with only what the layers need, and
`complete` adds the rest once the last one has been committed.
"""

from collections.abc import Callable, Mapping

import attrs

from samebits_chunking import rolling_anchor

from .._backend import SamplingInput, ScheduledChunk
from .._cache.prefix_cache import PrefixCache
from .._config import EngineConfig
from .sequence import RunningState, Sequence
from .speculation.speculator import Speculator

Batch = dict[Sequence, ScheduledChunk]

_PLACEHOLDER = (0,)


class Planner:
    def __init__(
        self,
        config: EngineConfig,
        cache: PrefixCache,
        speculator: Speculator | None,
        constraint_failed: Callable[[Sequence, BaseException], None],
    ) -> None:
        self._config, self._cache, self._speculator = config, cache, speculator
        self._constraint_failed = constraint_failed

    def is_ready(self, seq: Sequence, state: RunningState) -> bool:
        """Whether a running sequence can be in the next batch."""
        if state.in_flight is None:
            return True
        more = state.in_flight.end < seq.length or len(seq.output) + 1 < seq.max_tokens
        return more and self._config.async_scheduling

    def grow(self, seq: Sequence, state: RunningState) -> bool:
        """Give a sequence a page for its newest token, which may be in flight. False if there is none."""
        unknown = state.scheduled == seq.length and self.is_ready(seq, state)
        return self._cache.grow(state.lease, seq.length + unknown)

    def plan(self, running: Mapping[Sequence, RunningState], turn: int, drafts_in_flight: int) -> Batch:
        ready = [(seq, state, state.scheduled) for seq, state in running.items() if self.is_ready(seq, state)]
        decoding = [(seq, state, start) for seq, state, start in ready if start >= state.prefill_end]
        prefilling = [(seq, state, start) for seq, state, start in ready if start < state.prefill_end]
        ends = {seq: self._prefill_end(seq, state, start) for seq, state, start in prefilling}
        prefilling = [(seq, state, start) for seq, state, start in prefilling if start < ends[seq]]
        prefilling.sort(key=lambda prefill: prefill[0].request.priority)
        decodes = min(len(decoding), -(-len(running) // self._config.info.stages))
        shares = self._config.budget.divide(turn, decodes, [(start, ends[seq]) for seq, _, start in prefilling])
        if shares.decodes < len(decoding):
            decoding.sort(key=lambda decoder: decoder[1].last_step)

        spans = [(seq, state, start, start + 1) for seq, state, start in decoding[: shares.decodes]]
        spans += [(*each, stop) for each, stop in zip(prefilling, shares.stops, strict=True) if stop > each[2]]
        if self._speculator is not None:
            self._speculator.begin_step(sum(stop - start for *_, start, stop in spans), drafts_in_flight)
        return {span[0]: chunk for span in spans if (chunk := self._chunk(*span))}

    def complete(self, seq: Sequence, state: RunningState, chunk: ScheduledChunk) -> ScheduledChunk | None:
        """Add how to sample after a chunk, now that all tokens before it are known. None if the constraint fails.

        One that follows a sample gets its snapshots only now, so that a stop token never replaces the last of them.
        """
        if chunk.end < seq.length or not seq.max_tokens:
            return chunk
        if (sample := self._sampling_input(seq)) is None:
            return None
        snapshots = self._snapshots(seq, state, chunk.start, chunk.end) if chunk.follows_sample else chunk.snapshots
        return self._with_drafts(seq, state, attrs.evolve(chunk, sample=sample, snapshots=snapshots))

    def _prefill_end(self, seq: Sequence, state: RunningState, start: int) -> int:
        """How far a prefill can go for now: to the grid point before an image whose embeddings it does not have."""
        for placed in seq.images.within(start, start + self._config.budget.tokens):
            if placed.key not in state.embeddings:
                return self._config.grid.floor(placed.start)
        return state.prefill_end

    def _chunk(self, seq: Sequence, state: RunningState, start: int, stop: int) -> ScheduledChunk | None:
        sample, follows_sample = None, start == seq.length
        samples_now = stop == seq.length and seq.max_tokens and state.in_flight is None
        if samples_now and (sample := self._sampling_input(seq)) is None:
            return None
        chunk = ScheduledChunk(
            slot=state.slot,
            start=start,
            tokens=_PLACEHOLDER if follows_sample else seq.input_ids(start, stop),
            pages=state.lease.pages,
            snapshots=() if follows_sample else self._snapshots(seq, state, start, stop),
            targets=seq.request.prompt[start + 1 : stop + 1] if seq.scoring and stop > len(seq.scores) else (),
            sample=sample,
            top_logprobs=seq.request.sampling.top_logprobs,
            decode=start >= state.prefill_end,
            follows_sample=follows_sample,
            adapter=state.adapter_slot,
            images=seq.images.inputs(start, stop, state.embeddings),
            rope_delta=seq.images.rope_delta(stop),
        )
        return self._with_drafts(seq, state, chunk)

    def _sampling_input(self, seq: Sequence) -> SamplingInput | None:
        try:
            return seq.sampling_input()
        except BaseException as error:
            self._constraint_failed(seq, error)
            return None

    def _with_drafts(self, seq: Sequence, state: RunningState, chunk: ScheduledChunk) -> ScheduledChunk:
        if self._speculator is not None and (chunk := self._speculator.extend(seq, state, chunk)).verify:
            return attrs.evolve(chunk, snapshots=self._snapshots(seq, state, chunk.start, chunk.end))
        return chunk

    def _snapshots(self, seq: Sequence, state: RunningState, start: int, stop: int) -> list[tuple[int, int]]:
        """Reserve slots for the anchors that a chunk passes, the most useful first, and for its rolling snapshot.

        That follows a prefill too, so that one that is cancelled or preempted resumes after its last chunk.
        """
        passed = [at for at in sorted(state.anchors, key=state.anchors.__getitem__) if start < at <= stop]
        slots = {at: self._cache.reserve(state.lease, at, awaited=at in state.awaited) for at in passed}
        invariant = self._config.info.decode_equals_prefill
        rolling = rolling_anchor(self._config.grid, len(seq.prompt), start, stop, decode_equals_prefill=invariant)
        if start < (last := self._config.grid.floor(stop)) < len(seq.prompt):
            rolling = last
        if rolling is not None and slots.get(rolling) is None:
            slots[rolling] = self._cache.rolling_slot(state.lease)
        return sorted((position, slot) for position, slot in slots.items() if slot is not None)
