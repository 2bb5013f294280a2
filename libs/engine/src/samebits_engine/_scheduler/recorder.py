"""Puts what a running sequence has computed into the cache, under the weights that computed it.

That is its pages and snapshots, its prompt's scores, and its tokens for the history that explains later misses.
"""

from collections.abc import Callable

from .._cache.prefix_cache import PrefixCache
from .._config import EngineConfig
from .sequence import RunningState, Sequence


class Recorder:
    def __init__(
        self, config: EngineConfig, cache: PrefixCache, published: Callable[[RunningState, int], None]
    ) -> None:
        """`published` hears of each anchor as soon as it is cached."""
        self._config, self._cache, self._published = config, cache, published

    def after_prefill_chunk(self, seq: Sequence, state: RunningState) -> bool:
        """Cache a chunk at once, since requests with the same prefix mostly arrive while this one runs.

        Returns whether a waiting sequence may now be able to start.
        """
        if not self._config.options.prefix_cache:
            return False
        passed = sorted(position for position in state.anchors if position <= state.computed)
        for position in passed:
            del state.anchors[position]
            self._cache.publish(state.lease, seq.tokens, position, anchor=True)
            self._published(state, position)
        self._cache.publish(state.lease, seq.tokens, self._config.grid.floor(state.computed))
        if ended := state.computed == state.prefill_end:
            self._cache.history.record(seq.prompt, seq.namespace)
        if passed or ended:
            self._record_scores(seq)
        return bool(passed) or ended

    def when_stopped(self, seq: Sequence, state: RunningState, *, preempted: bool) -> None:
        """Cache all of a sequence that a later prompt could reuse."""
        seq.visit.called_tool = seq.request.tool_call_token in seq.output[-3:]  # A line break and a stop may follow.
        if self._config.options.prefix_cache:
            reusable = (
                state.computed if self._config.info.decode_equals_prefill else min(state.computed, state.prefill_end)
            )
            if not state.snapshots_queued:
                self._cache.publish_rolling(state.lease, seq.tokens, awaited=preempted)
            self._cache.publish(state.lease, seq.tokens, self._config.grid.floor(reusable), anchor=True)
            self._cache.history.record(seq.tokens(0, reusable), seq.namespace)
            if not seq.started:
                self._record_scores(seq)
        used = {state.resumed_at, self._config.grid.floor(seq.expected_reuse)}
        self._cache.touch_lower_tiers(state.lease, seq.tokens, snapshots=used)

    def _record_scores(self, seq: Sequence) -> None:
        if seq.scores:
            self._cache.scores.record(seq.prompt, seq.namespace, seq.request.sampling.top_logprobs, seq.scores)
