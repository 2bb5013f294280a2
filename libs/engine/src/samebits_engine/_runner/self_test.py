"""The start-up test of batch invariance, on the loaded model and the real pools.

One prompt is scored again and again, in each way that the back end declares to change no bit and that the pools allow.
It lies in the last pages and slots, whose offsets are the largest.
"""

import itertools
import logging
import random
from collections.abc import Iterator, Sequence

import attrs
import numpy as np

from .._api.events import Token
from .._api.requests import Sampling
from .._backend import Backend, PoolSizes, SamplingInput, ScheduledChunk, StepOutput

_log = logging.getLogger(__package__)

_DECODED = 5
_BEFORE_BOUNDARY = 3  # Decodes and drafts begin this far before the end of a page, where a delta rule's chunk ends too.
_ODD_CUT = 37
_OTHER_TOKENS = 3
_MOST_OTHERS = 127
_LARGE_BATCHES = 3, 5  # Their sizes, in prompts.
_MOST_DRAFTS = 3
_ACCEPTED = 0, 0, 1  # So one step's rejected drafts fill the page, and another's accepted draft begins the next.

_Scores = dict[int, Token]
"""By the position of the token before the one that is scored."""


class SelfTestError(RuntimeError):
    """The kernels do not compute on this machine what they should, so the engine does not start."""


def check_invariance(backend: Backend, pools: PoolSizes) -> None:
    """Raises `SelfTestError`. Call it between `allocate` and the first request: it overwrites pages and slots."""
    trial = _Trial(backend, pools)
    expected, passed = trial.score(range(0, trial.length, pools.step_tokens)), []
    for name, scores in trial.variations():
        for position, score in scores.items():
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
        self._backend, self._pools, self._slot, self._page = backend, pools, pools.running - 1, info.page_tokens
        self.length = min(info.self_test_tokens, info.context, pools.pages * info.page_tokens)
        self._tokens = random.Random(0).choices(range(info.vocabulary), k=self.length + 1)
        self._pages = range(pools.pages - 1, -1, -1)[: -(-self.length // info.page_tokens)]
        self._snapshot = (self.length - 1) // info.snapshot_grid * info.snapshot_grid if pools.snapshots else 0

    def variations(self) -> Iterator[tuple[str, _Scores]]:
        pools, length, step, page = self._pools, self.length, self._pools.step_tokens, self._page
        yield "repeated", self.score(range(0, length, step))
        if not self._backend.info.batch_invariant:
            return
        if self._snapshot:
            yield "resumed from a snapshot", self.score(range(self._snapshot, length, step))
        last = max(0, length - _DECODED)
        if length > page:
            last = min(last, (length - 1) // page * page - _BEFORE_BOUNDARY)
        yield "cut and then decoded", self.score([*range(0, last, min(_ODD_CUT, step)), *range(last, length)])

        free_pages = pools.pages - len(self._pages)
        if others := min(pools.running - 1, free_pages, step - 1, _MOST_OTHERS):
            yield "batched", self.score(range(0, length, step - _OTHER_TOKENS), [_OTHER_TOKENS])
            yield "decoded among others", self.score(range(few := min(length, _DECODED)), [1] * others, few)
        # Kernels choose their tiles by the next power of two of the rows.
        starts = itertools.accumulate((min(2**power + 1, step) for power in itertools.count(3)), initial=0)
        yield "cut in growing steps", self.score(list(itertools.takewhile(lambda start: start < length, starts)))
        for prompts in _LARGE_BATCHES:
            other = (prompts - 1) * length
            if others and other <= min(step - length, free_pages * page, self._backend.info.context):
                yield f"in a step of {prompts * length} tokens", self.score([0], [other])
        if (drafts := min(pools.drafts, step - 1, _MOST_DRAFTS)) and length >= page + _MOST_DRAFTS:
            yield "drafts are rolled back", self._score_after_drafts(drafts)

    def score(self, starts: Sequence[int], others: Sequence[int] = (), end: int | None = None) -> _Scores:
        """The scores from the first of `starts` on, in chunks that begin at each of them.

        In every step, new sequences with the lengths in `others` come first.
        """
        self._backend.begin(self._slot, self._pools.snapshots - 1 if starts[0] else None)
        scores: _Scores = {}
        for start, stop in itertools.pairwise([*starts, end or self.length]):
            scores |= self._score_chunk(start, stop, others)
        return scores

    def _score_chunk(self, start: int, end: int, others: Sequence[int] = ()) -> _Scores:
        chunks, first_page = [], 0
        for slot, length in enumerate(others):
            self._backend.begin(slot, None)
            pages = range(first_page, first_page := first_page + -(-length // self._page))
            tokens = random.Random(slot + 1).choices(self._tokens, k=length)
            chunks.append(ScheduledChunk(slot=slot, start=0, tokens=tokens, pages=pages))
        chunk = ScheduledChunk(
            slot=self._slot,
            start=start,
            tokens=self._tokens[start:end],
            pages=self._pages,
            snapshots=[(self._snapshot, self._pools.snapshots - 1)] if start < self._snapshot <= end else (),
            targets=self._tokens[start + 1 : end + 1],
            top_logprobs=1,
        )
        return dict(enumerate(self._forward(*chunks, chunk).scores, start))

    def _score_after_drafts(self, count: int) -> _Scores:
        """Decode across the end of the first page, with drafts of which most are wrong, and score what follows."""
        first = position = self._page - _BEFORE_BOUNDARY
        self.score(range(0, first, self._pools.step_tokens), end=first)
        for accepted in _ACCEPTED:
            right = self._tokens[position + 1 : position + count + 2]
            drafts = [*right[:accepted], *((token + 1) % self._backend.info.vocabulary for token in right[accepted:-1])]
            base = SamplingInput(
                sampling=Sampling(temperature=0),
                seed=0,
                choice=0,
                prompt=self._tokens[: first + 1],
                output=self._tokens[first + 1 : position + 1],
            )
            *verify, sample = (self._forcing(base, drafts[:index], token) for index, token in enumerate(right))
            tokens = [self._tokens[position], *drafts]
            chunk = ScheduledChunk(
                slot=self._slot,
                start=position,
                tokens=tokens,
                pages=self._pages,
                sample=sample,
                verify=verify,
                decode=True,
            )
            if (got := len(self._forward(chunk).accepted)) != accepted:
                raise SelfTestError(f"the self-test failed: {got} drafts were accepted where a mask allows {accepted}")
            position += 1 + accepted
        return self._score_chunk(position, position + 2)

    def _forcing(self, sample: SamplingInput, drafts: Sequence[int], token: int) -> SamplingInput:
        """With a mask that allows one token."""
        allowed = np.zeros(-(-self._backend.info.vocabulary // 32), np.uint32)
        allowed[token // 32] = 1 << token % 32
        return attrs.evolve(sample, drafts=drafts, allowed=allowed.view(np.int32))

    def _forward(self, *chunks: ScheduledChunk) -> StepOutput:
        """The output of the last chunk."""
        *_, output = self._backend.forward(chunks)
        if output.error:
            raise SelfTestError(f"the self-test failed: {output.error.message}")
        return output
