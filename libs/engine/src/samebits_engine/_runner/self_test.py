"""The start-up test of batch invariance, on the loaded model and the real pools.

One prompt is scored again and again, in each way that the back end declares to change no bit and that the pools allow.
It lies in the last pages and slots, whose offsets are the largest.
"""

import itertools
import logging
import random
from collections.abc import Iterator, Sequence

from .._api.events import Token
from .._backend import Backend, PoolSizes, ScheduledChunk

_log = logging.getLogger(__package__)

_DECODED = 5
_ODD_CUT = 37
_OTHER_TOKENS = 3


class SelfTestError(RuntimeError):
    """The kernels do not compute on this machine what they should, so the engine does not start."""


def check_invariance(backend: Backend, pools: PoolSizes) -> None:
    """Raises `SelfTestError`. Call it between `allocate` and the first request: it overwrites pages and slots."""
    trial = _Trial(backend, pools)
    expected, passed = trial.score(range(0, trial.length, pools.step_tokens)), []
    for name, scores in trial.variations():
        for position, score in enumerate(scores, trial.length - len(scores)):
            if score != expected[position]:
                raise SelfTestError(
                    f"the self-test failed: {name}, token {position} has the log-probability {score.logprob!r}, "
                    f"and otherwise {expected[position].logprob!r}"
                )
        passed.append(name)
    _log.info("Self-test passed: the same bits when %s", "; ".join(passed))


class _Trial:
    def __init__(self, backend: Backend, pools: PoolSizes) -> None:
        info = backend.info
        self._backend, self._pools, self._slot = backend, pools, pools.running - 1
        self.length = min(info.self_test_tokens, info.context, pools.pages * info.page_tokens)
        self._tokens = random.Random(0).choices(range(info.vocabulary), k=self.length + 1)
        self._pages = range(pools.pages - 1, -1, -1)[: -(-self.length // info.page_tokens)]
        self._snapshot = (self.length - 1) // info.snapshot_grid * info.snapshot_grid if pools.snapshots else 0

    def variations(self) -> Iterator[tuple[str, list[Token]]]:
        pools, length = self._pools, self.length
        yield "repeated", self.score(range(0, length, pools.step_tokens))
        if not self._backend.info.batch_invariant:
            return
        if self._snapshot:
            yield "resumed from a snapshot", self.score(range(self._snapshot, length, pools.step_tokens))
        last = max(0, length - _DECODED)
        yield (
            "cut and then decoded",
            self.score([*range(0, last, min(_ODD_CUT, pools.step_tokens)), *range(last, length)]),
        )
        if pools.running > 1 and pools.pages > len(self._pages):
            yield "batched", self.score(range(0, length, pools.step_tokens - _OTHER_TOKENS), batched=True)

    def score(self, starts: Sequence[int], *, batched: bool = False) -> list[Token]:
        """The scores from the first of `starts` on, in chunks that begin at each of them."""
        backend, last_snapshot, scores = self._backend, self._pools.snapshots - 1, list[Token]()
        backend.begin(self._slot, last_snapshot if starts[0] else None)
        for start, end in itertools.pairwise([*starts, self.length]):
            chunk = ScheduledChunk(
                slot=self._slot,
                start=start,
                tokens=self._tokens[start:end],
                pages=self._pages,
                snapshots=[(self._snapshot, last_snapshot)] if start < self._snapshot <= end else (),
                targets=self._tokens[start + 1 : end + 1],
                top_logprobs=1,
            )
            chunks = [chunk]
            if batched:
                backend.begin(0, None)
                chunks.insert(0, ScheduledChunk(slot=0, start=0, tokens=self._tokens[-_OTHER_TOKENS:], pages=[0]))
            *_, output = backend.forward(chunks)
            if output.error:
                raise SelfTestError(f"the self-test failed: {output.error.message}")
            scores += output.scores
        return scores
