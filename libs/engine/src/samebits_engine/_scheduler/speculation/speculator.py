"""Adds draft tokens to the decode chunks of a step.

Drafts take only what is left over: tokens of the step's budget, spare states, and pages that cost no preemption. A
draft holds no token that would end its sequence, so every accepted token is kept. A draft that is too unlikely to
verify is still compared with the sampled token, which is free. That is how a sequence's drafts get longer again.
"""

import logging
import weakref
from collections import abc

import attrs

from ..._api.stats import Counters
from ..._backend import SamplingInput, ScheduledChunk, StepOutput
from ..._cache.prefix_cache import PrefixCache
from ..._config import EngineConfig
from ..sequence import RunningState, Sequence
from .acceptance import AcceptanceRate
from .ngram import PromptLookup

_MTP_PASS_COST = 0.25
"""The cost of one pass through the MTP module and the LM head, as a fraction of a step."""
_STEPS_BETWEEN_PROBES = 16


@attrs.define
class _DraftState:
    """What is kept for one running sequence."""

    acceptance: AcceptanceRate = attrs.field(factory=AcceptanceRate)
    proposal: abc.Sequence[int] = ()
    """The tokens that may follow the sequence's newest one."""
    lookup: PromptLookup = attrs.field(factory=PromptLookup)
    disabled: bool = False


class Speculator:
    def __init__(self, config: EngineConfig, cache: PrefixCache, counters: Counters) -> None:
        self._config, self._cache, self._counters = config, cache, counters
        self._most = config.options.most_drafts
        self._runs = weakref.WeakKeyDictionary[RunningState, _DraftState]()
        self._spare_rows = 0
        self._row_cost = 0.0

    def begin_step(self, rows: int, drafts_in_flight: int) -> None:
        """The step has `rows` tokens before drafts. The larger it is, the more time one more token costs."""
        pools = self._config.pools
        self._spare_rows = min(pools.step_tokens - rows, pools.drafts - drafts_in_flight)
        self._row_cost = rows / (rows + self._config.info.cheap_rows)

    def extend(self, seq: Sequence, state: RunningState, chunk: ScheduledChunk) -> ScheduledChunk:
        """The chunk with drafts to verify, and with the number of tokens that the MTP module should draft next."""
        if chunk.sample is None or (drafting := self._draft_state(state)).disabled:
            return chunk
        left = seq.max_tokens - len(seq.output) - 1
        if not self._config.info.mtp and chunk.decode:
            drafting.lookup.extend(seq.input_ids(len(drafting.lookup), seq.length))
            drafting.proposal = drafting.lookup.propose(self._most)
        wanted = min(self._profitable_length(drafting, self._row_cost), self._spare_rows, left, len(drafting.proposal))
        if chunk.follows_sample:  # Its rows have been queued already.
            wanted = 0
        drafts = drafting.proposal[: self._room(state, seq.length, wanted)]
        drafts, samples = self._allowed(seq, drafting, drafts, chunk.sample)
        self._spare_rows -= len(drafts)
        next_drafts = self._room(
            state, seq.length + len(drafts), min(self._next_drafts(seq, drafting), left - len(drafts) - 1)
        )
        if not drafts and not next_drafts and samples[0] is chunk.sample:
            return chunk
        return attrs.evolve(
            chunk, tokens=[*chunk.tokens, *drafts], verify=samples[:-1], sample=samples[-1], next_drafts=next_drafts
        )

    def expects_drafts(self, state: RunningState) -> bool:
        """Whether a sequence's chunk in flight has drafts, or its next one probably will. Then that must wait for it.

        Drafts follow the newest token, and the number accepted decides where the next chunk starts.
        """
        if (chunk := state.in_flight) is None or chunk.sample is None:
            return False
        if chunk.verify or self._config.info.mtp:
            return bool(chunk.verify or chunk.next_drafts)
        drafting = self._draft_state(state)
        return bool(drafting.proposal and self._profitable_length(drafting, self._row_cost))

    def end_step(self, seq: Sequence, state: RunningState, chunk: ScheduledChunk, output: StepOutput) -> None:
        """Update the acceptance rate, and roll the constraint back to the last accepted draft."""
        drafting, drafted, accepted = self._draft_state(state), len(chunk.verify), len(output.accepted)
        self._counters.counts["draft_tokens"] += drafted
        self._counters.counts["draft_tokens_accepted"] += accepted
        if drafted:
            self._counters.counts["drafts"] += 1
            drafting.acceptance.record(drafted, accepted)
        elif drafting.proposal and output.sampled is not None:
            drafting.acceptance.record(1, drafting.proposal[0] == output.sampled.id)
        drafting.proposal = output.next_drafts
        if seq.constraint is not None and accepted < drafted:
            try:
                seq.constraint.rollback(drafted - accepted)
            except BaseException:
                self._disable_drafts(seq, drafting)

    def _draft_state(self, state: RunningState) -> _DraftState:
        return self._runs.get(state) or self._runs.setdefault(state, _DraftState())

    def _profitable_length(self, drafting: _DraftState, cost: float) -> int:
        return drafting.acceptance.length(self._most, cost) if self._config.options.adaptive_drafts else self._most

    def _next_drafts(self, seq: Sequence, drafting: _DraftState) -> int:
        if not self._config.info.mtp:
            return 0
        probe = not drafting.acceptance.missed or len(seq.output) % _STEPS_BETWEEN_PROBES == 0
        return self._profitable_length(drafting, self._row_cost + _MTP_PASS_COST) or int(probe)

    def _room(self, state: RunningState, start: int, wanted: int) -> int:
        """How many of the `wanted` positions from `start` on have pages, after trying to allocate them."""
        if wanted <= 0:
            return 0
        self._cache.grow(state.lease, start + wanted)
        return min(wanted, len(state.lease.pages) * self._config.info.page_tokens - start)

    def _allowed(
        self, seq: Sequence, drafting: _DraftState, proposal: abc.Sequence[int], first: SamplingInput
    ) -> tuple[list[int], list[SamplingInput]]:
        """The drafts up to a forbidden or final one, and a sampling input before and after each.

        Advances the constraint.
        """
        drafts, samples = list[int](), [first]
        try:
            for token in proposal:
                if token in seq.stop_tokens or not _allows(samples[-1], token):
                    break
                if seq.constraint is not None:
                    if (mask := samples[-1].allowed) is not None:  # A constraint may fill one array again and again.
                        samples[-1] = attrs.evolve(samples[-1], allowed=mask.copy())
                    seq.constraint.accept(token)
                drafts.append(token)
                samples.append(seq.sampling_input(drafts))
        except BaseException:
            self._disable_drafts(seq, drafting)
            return [], samples[:1]
        return drafts, samples

    def _disable_drafts(self, seq: Sequence, drafting: _DraftState) -> None:
        """The constraint failed on a draft, which it might never have met otherwise. Rebuild it, and stop drafting."""
        seq.constraint, drafting.disabled = None, True
        self._counters.log_sampled(
            logging.WARNING, "A constraint could not follow a draft, so its request gets no more"
        )


def _allows(sample: SamplingInput, token: int) -> bool:
    return sample.allowed is None or bool(sample.allowed[token // 32] >> token % 32 & 1)
