"""Runs a generation request on the engine, and feeds the engine's events to its choices. Every API uses this.

The engine's thread only enqueues events; everything else happens on the event loop. A slow client never blocks the
engine, so tokens count against the limits on replies when they are enqueued, and not when they are sent.

A reply is computed under one fingerprint. When the weights change, a stream ends with the tokens that it has, and any
other reply drops all of its choices and starts again, for as long as its job is restartable.
"""

import asyncio
import copy
import functools
import time
from collections import Counter
from collections.abc import Callable, Collection, Iterator, Sequence

import attrs

from samebits_engine import CacheReport, ErrorKind, Event, Finished, FinishReason, Generated, Job, Started, Token

from .._errors import ApiError
from .output_processor import BlockEvent, Choice, StopReason
from .reply_size import ReplySize
from .request import GenerationRequest
from .service import ModelService

# Each wake-up of the event loop takes a core from the kernels, which costs far more than handling its tokens.
# So tokens are delivered in batches: often if they are streamed or checked for stop strings, and otherwise rarely.
_STREAMING_INTERVAL_SECONDS = 0.03
_NON_STREAMING_INTERVAL_SECONDS = 0.25
# Each choice takes a copy of the prompt in the history of chats, so only the first few of a request are recorded.
_REMEMBERED_CHOICES, _REMEMBERED_TOKENS = 16, 2**18


@attrs.define
class ChoiceUpdate:
    """What one engine event did to a choice. `choice` is mutable, so use this before taking the next update."""

    choice: Choice
    token: Token | None = None
    block_events: Sequence[BlockEvent] = ()
    first: bool = False
    """The prefill has just finished."""


@attrs.define
class _EventBatcher:
    """The engine's listener. It batches tokens for `interval` seconds, but passes on a start or a finish at once."""

    loop: asyncio.AbstractEventLoop
    deliver: Callable[[Sequence[Event]], None]
    interval: float
    watch: Callable[[Sequence[Event]], None]
    """It sees every event at once, on the engine's thread."""
    _held: list[Event] = attrs.field(factory=list)
    _due: float = 0.0

    def __call__(self, events: Sequence[Event]) -> None:
        self.watch(events)
        self._held += events
        now = time.monotonic()
        if now < self._due and all(isinstance(event, Generated) for event in events):
            return
        # Deadlines are multiples of the interval, so that one wake-up of the loop serves all requests.
        held, self._held, self._due = self._held, [], now - now % self.interval + self.interval
        if not self.loop.is_closed():
            self.loop.call_soon_threadsafe(self.deliver, held)


class Generation:
    def __init__(self, request: GenerationRequest, service: ModelService) -> None:
        self.request = request
        self.first_output_at: float | None = None
        self.restarts = 0
        self.outdated = False
        """The weights have changed under a reply that is not streamed. Call `restart`."""
        self._engine, self._history, self._template = service.engine, service.history, service.template
        self._fixed_fingerprint = service.fixed_fingerprint(request.adapter, images=bool(request.images))
        self._job: Job | None = None
        self._overflow: ApiError | None = None
        self._aborted: set[int] = set()
        self._streamed = self._closed = False
        self._begin_attempt()

    def _begin_attempt(self) -> None:
        self._unfinished = len(self.request.engine_requests) * self.request.sampling.n
        self.choices = [Choice(index, self.request, self._template) for index in range(self._unfinished)]
        self.fingerprint = self._fixed_fingerprint
        """What computes the reply, adapter included. It is known at the latest once a prompt has been read."""
        self._reports: dict[int, CacheReport] = {}
        self._steps: asyncio.Queue[Sequence[Event]] = asyncio.Queue()

    @property
    def finished(self) -> bool:
        return self._unfinished == 0

    @property
    def behind(self) -> bool:
        """The engine has reported more than `step` has returned."""
        return not self._steps.empty()

    @property
    def output_tokens(self) -> int:
        return sum(len(choice.tokens) for choice in self.choices)

    @property
    def reasoning_tokens(self) -> int:
        return sum(choice.reasoning_tokens for choice in self.choices)

    @property
    def cache_report(self) -> CacheReport | None:
        """The sum over the prompts prefilled so far. Each counts once, with the report of its first choice to start."""
        if not self._reports:
            return None
        reused, recomputed = Counter[str](), Counter[str]()
        for report in self._reports.values():
            reused.update(report.reused)
            recomputed.update(report.recomputed)
        return attrs.evolve(
            self._reports[min(self._reports)],
            reused=dict(reused),
            recomputed=dict(recomputed),
            images=sum(report.images for report in self._reports.values()),
            encoded_images=sum(report.encoded_images for report in self._reports.values()),
        )

    @property
    def cached_tokens(self) -> int:
        return sum(report.cached_tokens for report in self._reports.values())

    def start(
        self,
        loop: asyncio.AbstractEventLoop,
        size: ReplySize,
        watch: Callable[[Sequence[Event]], None],
        *,
        streamed: bool,
    ) -> None:
        """Submit the request. This may be called from any thread. The engine's thread calls `watch` with each event."""
        if streamed and not self._engine.healthy:  # A stream's status is sent first, and routers retry by it alone.
            raise ApiError("the engine is unhealthy", status=503)
        self._size, self._watch, self._streamed = size, watch, streamed
        for choice in self.choices:
            choice.streamed = streamed
        self._submit(functools.partial(self._engine.submit, self.request.engine_requests), loop)

    async def restart(self) -> None:
        """It keeps its adapter, even if that was replaced or unloaded. Submitting can be slow, so it takes a thread."""
        job, self._job, self.outdated = self._job, None, False
        assert job is not None
        job.cancel()
        self.restarts += 1
        self._size.drop_output()
        self._begin_attempt()
        await asyncio.to_thread(self._submit, job.resubmit, asyncio.get_running_loop())
        self.abort(tuple(self._aborted))

    def _submit(self, submit: Callable[[_EventBatcher], Job], loop: asyncio.AbstractEventLoop) -> None:
        often = self._streamed or self.request.stop
        interval = _STREAMING_INTERVAL_SECONDS if often else _NON_STREAMING_INTERVAL_SECONDS
        deliver = functools.partial(self._enqueue, self.restarts)
        try:
            self._job = job = submit(_EventBatcher(loop, deliver, interval, self._watch))
        except RuntimeError as error:
            raise self._server_error(str(error)) from None
        if self._closed:  # Its client has left during a restart.
            self._job = None
            job.cancel()

    def abort(self, prompts: Collection[int]) -> None:
        """End the choices of these prompts with the tokens that they have."""
        self._aborted.update(prompts)
        if (job := self._job) is None:
            return
        for prompt in [None] if len(prompts) == len(self.request.engine_requests) else prompts:
            job.cancel(prompt)

    def close(self) -> None:
        """Cancel what has not finished. The job refers back to this, so it is dropped, which frees both at once."""
        self._closed = True  # First, since a restart may be submitting in its thread.
        job, self._job = self._job, None
        if job is not None and not self.finished:
            job.cancel()
            for choice in self.choices:
                if choice.started and choice.stop_reason is None:
                    self._remember(choice)

    async def step(self) -> Iterator[ChoiceUpdate]:
        """Wait for the engine. Cancelling the wait loses nothing, but the returned iterator must be exhausted."""
        if self.behind:
            await asyncio.sleep(0)  # A backlog must not hold the event loop.
        if self._overflow is None:
            events = await self._steps.get()
        if self._overflow is not None:
            raise copy.copy(self._overflow)
        return self._updates(events)

    def _enqueue(self, attempt: int, events: Sequence[Event]) -> None:
        if self._closed or self._overflow is not None or attempt != self.restarts:
            return
        try:
            self._size.add(sum(isinstance(event, Generated) for event in events))
        except ApiError as error:
            self._overflow = error.with_traceback(None)
            if self._job is not None:
                self._job.cancel()  # Now, since a client that does not read keeps `step` from being called.
        self._steps.put_nowait(events)

    def _updates(self, events: Sequence[Event]) -> Iterator[ChoiceUpdate]:
        for event in events:
            choice = self.choices[event.request * self.request.sampling.n + event.choice]
            if choice.stop_reason is not None:
                continue
            if self._must_restart(event):
                self.outdated = True
                return
            update = self._update(choice, event)
            if choice.stop_reason is not None:
                self._release(event)
                if choice.started:
                    self._remember(choice)
            yield update

    def _must_restart(self, event: Event) -> bool:
        updated = isinstance(event, Finished) and event.reason is FinishReason.WEIGHTS_UPDATED
        if not updated or self._streamed or event.request in self._aborted:
            return False
        return self._job is not None and self._job.restartable

    def _update(self, choice: Choice, event: Event) -> ChoiceUpdate:
        match event:
            case Generated():
                return ChoiceUpdate(choice, event.token, choice.add_token(event.token))
            case Started():
                choice.started, self.fingerprint = event, event.fingerprint
                self._reports.setdefault(event.request, event.cache_report)
                self.first_output_at = self.first_output_at or time.monotonic()
                return ChoiceUpdate(choice, first=True)
            case Finished(reason=FinishReason.LENGTH):
                return ChoiceUpdate(choice, block_events=choice.finish(StopReason.LENGTH))
            case Finished(reason=FinishReason.STOP):
                return ChoiceUpdate(choice, block_events=choice.finish(StopReason.END_TURN))
            case Finished(reason=FinishReason.WEIGHTS_UPDATED):
                return ChoiceUpdate(choice, block_events=choice.finish(StopReason.WEIGHTS_UPDATED))
            case Finished(reason=FinishReason.ABORTED | FinishReason.CANCELLED):
                return ChoiceUpdate(choice, block_events=choice.finish(StopReason.ABORTED))
            case Finished(error_kind=ErrorKind.BAD_REQUEST):
                raise ApiError(str(event.error))  # Such as a schema that no output fits. Clients would retry a 500.
            case Finished():
                raise self._server_error(event.error or "the engine stopped")

    def _remember(self, choice: Choice) -> None:
        """The last token is never computed, so a later turn loses nothing if it lacks that one."""
        copied = choice.index * self.request.prompt_tokens
        if self.request.turn is not None and choice.index < _REMEMBERED_CHOICES and copied < _REMEMBERED_TOKENS:
            output = [token.id for token in choice.tokens[:-1]]
            self._history.record(self.request.turn.with_reply(choice.message(), output))

    def _server_error(self, cause: str) -> ApiError:
        return ApiError(f"generation failed: {cause}", status=500 if self._engine.healthy else 503)

    def _release(self, last: Event) -> None:
        """The engine sees only token ids, so a choice that ended on its text, as at a stop string, is cancelled."""
        self._unfinished -= 1
        if self._job is not None and isinstance(last, Generated):
            self._job.cancel(last.request, last.choice)
