"""Lets a waiting sequence start from a prefix that a running prefill is about to compute.

It asks that prefill for a snapshot at the end of the shared prefix, and waits for it. A prefix is waited for only once,
even if its snapshot was refused, so that every wait ends. No sequence waits for one of a worse priority.
"""

from collections.abc import Callable, Mapping

import attrs

from samebits_chunking import Anchor
from samebits_radix import common_prefix

from .._api.stats import Counters
from .._config import EngineConfig
from .sequence import RunningState, Sequence

_SHORTEST_SHARED_PREFIX = 32
"""Fewer tokens than this are not worth a snapshot of their own."""


@attrs.frozen
class _Wait:
    """A sequence waits until `leader`'s prefill has reached `position`."""

    leader: Sequence
    state: RunningState
    position: int


class SharedPrefixes:
    def __init__(self, config: EngineConfig, counters: Counters, claim: Callable[[Sequence], int]) -> None:
        """`claim` makes a sequence claim the prefix that it can reuse now, and returns its length."""
        self._config, self._counters, self._claim = config, counters, claim
        self._waits: dict[Sequence, _Wait] = {}
        self._served: dict[Sequence, int] = {}

    def waits(self, seq: Sequence, running: Mapping[Sequence, RunningState]) -> bool:
        if (last := self._waits.get(seq)) is not None:
            if last.state.computed >= last.position:
                self._served[seq] = last.position
            elif running.get(last.leader) is last.state:
                return True
            del self._waits[seq]
            self._claim(seq)
        wait = self._find(seq, running) if self._config.reuses else None
        if wait is None or wait.position <= self._served.get(seq, 0):
            return False
        self._waits[seq] = wait
        wait.state.awaited.add(wait.position)
        self._counters.counts["shared_heads"] += 1
        return True

    def published(self, state: RunningState, position: int) -> None:
        """Let one follower claim a snapshot at once, since its leader may end and evict it before the next scan."""
        followers = (seq for seq, wait in self._waits.items() if wait.state is state and wait.position == position)
        if position in state.awaited and (follower := next(followers, None)) is not None:
            self._claim(follower)

    def forget(self, seq: Sequence) -> None:
        self._waits.pop(seq, None)
        self._served.pop(seq, None)

    def _find(self, seq: Sequence, running: Mapping[Sequence, RunningState]) -> _Wait | None:
        """The longest prefix that a running prefill will compute for this sequence. Its end becomes an anchor."""
        waits = [
            _Wait(leader, state, shared)
            for leader, state in running.items()
            if state.computed < len(leader.prompt) and (shared := self._shared(seq, leader)) > state.computed
        ]
        if not waits:
            return None
        wait, usable = max(waits, key=lambda wait: wait.position), self._claim(seq)
        if wait.position - usable >= _SHORTEST_SHARED_PREFIX:
            anchors = wait.state.anchors
            anchors[wait.position] = min(Anchor.BRANCH, anchors.get(wait.position, Anchor.BRANCH))
            return wait
        planned = [position for position in wait.state.anchors if usable < position <= wait.position]
        return attrs.evolve(wait, position=max(planned)) if planned else None

    def _shared(self, seq: Sequence, leader: Sequence) -> int:
        own, other = seq.request, leader.request
        if leader.namespace != seq.namespace or other.priority > own.priority:
            return 0
        shared = len(seq.prompt) if seq.prompt is leader.prompt else common_prefix(seq.prompt, leader.prompt)
        if seq.scoring:
            # It needs the score of the token after the snapshot too.
            scored = other.score_prompt and other.sampling.top_logprobs >= own.sampling.top_logprobs
            shared = min(shared, max(shared - 1 if scored else 0, len(seq.scores)))
        return self._config.grid.floor(min(shared, len(seq.prompt) - 1))
