"""A sequence: one of the `n` choices of a request, from its arrival to its last token.

It keeps its prompt and its output apart, so that penalties see the same boundary after a preemption. What it holds
while it runs is in `RunningState`; preemption drops that and nothing else.
"""

import secrets
from array import array
from collections import abc, defaultdict
from typing import Any

import attrs

from samebits_chunking import Anchor, fork_before

from .._api.events import CacheReport, FinishReason, Token
from .._api.requests import Constraint, Request
from .._backend import Adapter, BackendInfo, SamplingInput, ScheduledChunk
from .._cache.forecast import Visit
from .._cache.namespace import Namespace
from .._cache.prefix_cache import Lease
from .._config import EngineConfig
from .prompt_images import PromptImages
from .request_checks import check_requests
from .served import Served
from .token_masks import TokenMasks

_MOST_RESTARTS = 8


@attrs.define(eq=False, kw_only=True)
class RunningState:
    """The resources and progress of a running sequence."""

    slot: int
    adapter_slot: int | None
    lease: Lease
    resumed_at: int
    """The length of the cached prefix from which it started."""
    computed: int
    """How many tokens have been computed, which is the position of the running state."""
    prefill_end: int
    """Tokens before this position are computed in chunks, and later ones singly."""
    anchors: dict[int, Anchor]
    """Positions where a snapshot is wanted and that the prefill has not reached yet."""
    awaited: set[int] = attrs.field(factory=set)
    """The anchors for which queued sequences are waiting."""
    started_at: int
    """How many steps the scheduler had run when it started."""
    last_step: int = 0
    in_flight: ScheduledChunk | None = None
    """Its chunk in a batch whose results have not been taken yet."""
    snapshots_queued: bool = False
    """A chunk that is queued behind that one writes snapshots, so the rolling one may hold a later state."""
    embeddings: dict[str, bytes] = attrs.field(factory=dict)
    """Of the images that its next chunk can touch, by their keys, as far as they have arrived."""

    @property
    def scheduled(self) -> int:
        """The position at which its next chunk starts."""
        return self.computed if self.in_flight is None else self.in_flight.end


@attrs.define(eq=False)
class Submission:
    """What the sequences of one job share."""

    started: bool = False
    """One of them has been reported as started, which binds them all to the present weights."""
    setbacks: int = 0
    """How many updates of the weights have undone its work, and that of the jobs that it repeats."""

    @property
    def restartable(self) -> bool:
        """A job that takes longer than the time between updates must not start again for ever."""
        return self.setbacks <= _MOST_RESTARTS


@attrs.define(eq=False, repr=False, kw_only=True)
class Sequence:
    submission: Submission
    request: Request
    request_index: int
    index: int
    seed: int
    adapter: Adapter | None
    """The one that had the request's name for it when the request was accepted."""
    max_tokens: int
    stop_tokens: frozenset[int]
    masks: TokenMasks
    fork: int | None
    prompt: "array[int]"
    """As the cache knows it: once the sequence is queued, each image's placeholders are replaced by its own id."""
    scores: list[Token]
    """The prompt's log-probabilities so far. The sequences of a request share this list and `prompt`."""
    output: list[int] = attrs.field(factory=list)
    report: CacheReport | None = None
    admitted_at: float = 0.0
    """These two are fixed at the first admission."""
    started: bool = False
    preempted_at: int = 0
    """The position at which it was last preempted."""
    constraint: Constraint | None = None
    visit: Visit = attrs.field(init=False)
    namespace: Namespace = attrs.field(init=False)
    fingerprint: str = attrs.field(init=False)
    """These three are set when it is queued, and again if it starts anew under other weights."""
    uncached: int = 0
    """How many of its tokens it would have had to compute, when that was last looked up."""
    images: PromptImages = attrs.field(factory=PromptImages)
    images_encoded: int = 0
    """How many the tower ran for on its behalf."""

    @property
    def length(self) -> int:
        return len(self.prompt) + len(self.output)

    @property
    def scoring(self) -> bool:
        return self.request.score_prompt and len(self.scores) < len(self.prompt) - 1

    @property
    def expected_reuse(self) -> int:
        """How much of the prompt the next request is likeliest to repeat."""
        return len(self.prompt) - 1 if self.fork is None else min(self.fork, len(self.prompt) - 1)

    def bind(self, info: BackendInfo) -> None:
        """These base weights will compute it."""
        self.fingerprint = info.fingerprint_with(self.adapter, images=bool(self.request.images))
        self.namespace = Namespace(info.state_format_with(self.adapter), self.request.cache_salt)

    def forget_progress(self) -> None:
        """For a sequence that has reported nothing, and is neither running nor queued."""
        self.scores.clear()
        self.report, self.preempted_at = None, 0

    def tokens(self, start: int, stop: int) -> "array[int]":
        """A slice of the prompt followed by the output, as the cache knows them."""
        boundary = len(self.prompt)
        return self.prompt[start:stop] + array("I", self.output[max(start - boundary, 0) : max(stop - boundary, 0)])

    def input_ids(self, start: int, stop: int) -> "array[int]":
        """The same slice as the model reads it, with placeholders for images."""
        tokens = self.tokens(start, stop)
        if self.images.within(start, stop):
            own = self.request.prompt[start:stop]
            tokens[: len(own)] = array("I", own)
        return tokens

    def sampling_input(self, drafts: abc.Sequence[int] = ()) -> SamplingInput:
        """How to sample the token after `drafts`, which the constraint has accepted. Raises what it raises."""
        if self.constraint is None and self.request.constraint is not None:
            self.constraint = self.request.constraint()
            for token in self.output:
                self.constraint.accept(token)
        allowed = None if self.constraint is None else self.constraint.allowed()
        return SamplingInput(
            sampling=self.masks.sampling,
            seed=self.seed % 2**64,
            choice=self.index,
            prompt=self.request.prompt,
            output=self.output,
            drafts=tuple(drafts),
            allowed=self.masks.combine(allowed, len(self.output) + len(drafts)),
        )

    def accept(self, token: int) -> FinishReason | None:
        """Append a token, and return the finish reason if it is the last. Raises what the constraint raises."""
        self.output.append(token)
        if self.constraint is not None:
            self.constraint.accept(token)
        if token in self.stop_tokens:
            return FinishReason.STOP
        return FinishReason.LENGTH if len(self.output) == self.max_tokens else None


def make_sequences(
    requests: abc.Sequence[Request], config: EngineConfig, served: Served | None = None
) -> list[Sequence]:
    """The sequences of all the requests, in order. Raises `RequestError` if the model cannot serve one of them."""
    masks, submission = check_requests(requests, config), Submission()
    served = served or Served(config.info)
    adapters = [served.adapter_for(request) for request in requests]
    return [
        seq
        for index, request in enumerate(requests)
        for seq in _sequences(request, index, masks[index], adapters[index], submission, config)
    ]


def fresh_copies(seqs: abc.Sequence[Sequence]) -> list[Sequence]:
    """A job's sequences as they were made, with the same seeds and adapters."""
    submission = Submission(setbacks=seqs[0].submission.setbacks if seqs else 0)
    scores = defaultdict[int, list[Token]](list)
    unused: dict[str, Any] = {"report": None, "started": False, "preempted_at": 0, "constraint": None}
    return [
        attrs.evolve(seq, submission=submission, scores=scores[seq.request_index], output=[], **unused) for seq in seqs
    ]


def _sequences(
    request: Request,
    request_index: int,
    masks: TokenMasks,
    adapter: Adapter | None,
    submission: Submission,
    config: EngineConfig,
) -> list[Sequence]:
    sampling, fork = request.sampling, request.fork
    if fork is None and config.options.fork_token is not None:
        fork = fork_before(request.prompt, config.options.fork_token)
    if fork is None and request.score_prompt and not request.publish:
        # Another ending can reuse a snapshot only if the token after it is shared, and so has its score already.
        fork = max(len(request.prompt) - 2, 0)
    room = config.context_limit - len(request.prompt)
    first = Sequence(
        submission=submission,
        request=request,
        request_index=request_index,
        index=0,
        # 53 bits survive a trip through any JSON parser.
        seed=secrets.randbits(53) if sampling.seed is None else sampling.seed,
        adapter=adapter,
        max_tokens=room if sampling.max_tokens is None else min(sampling.max_tokens, room),
        stop_tokens=masks.stop_tokens,
        masks=masks,
        fork=fork,
        prompt=array("I", request.prompt),
        scores=[],
    )
    return [attrs.evolve(first, index=index, output=[]) for index in range(sampling.n)]
