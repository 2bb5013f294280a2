"""Runs a generation request on the engine, and feeds the engine's events to its choices. Every API uses this.

The engine's thread only enqueues events; everything else happens on the event loop. The queue between the two is
unbounded, so a slow client never blocks the engine.
"""

import asyncio
import time
from collections import Counter
from collections.abc import Iterator, Sequence

import attrs

from samebits_engine import CacheReport, ErrorKind, Event, Finished, FinishReason, Generated, Job, Started, Token

from .._errors import ApiError
from .output_processor import BlockEvent, Choice, StopReason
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
    queue: asyncio.Queue[Sequence[Event]]
    interval: float
    _held: list[Event] = attrs.field(factory=list)
    _due: float = 0.0

    def __call__(self, events: Sequence[Event]) -> None:
        self._held += events
        now = time.monotonic()
        if now < self._due and all(isinstance(event, Generated) for event in events):
            return
        # Deadlines are multiples of the interval, so that one wake-up of the loop serves all requests.
        held, self._held, self._due = self._held, [], now - now % self.interval + self.interval
        if not self.loop.is_closed():
            self.loop.call_soon_threadsafe(self.queue.put_nowait, held)


class Generation:
    def __init__(self, request: GenerationRequest, service: ModelService) -> None:
        count = len(request.engine_requests) * request.sampling.n
        self.request = request
        self.choices = [Choice(index, request, service.template) for index in range(count)]
        self.first_output_at: float | None = None
        self._engine, self._history = service.engine, service.history
        self._unfinished = count
        self._reports: dict[int, CacheReport] = {}
        self._steps: asyncio.Queue[Sequence[Event]] = asyncio.Queue()
        self._job: Job | None = None

    @property
    def finished(self) -> bool:
        return self._unfinished == 0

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
        return attrs.evolve(self._reports[min(self._reports)], reused=dict(reused), recomputed=dict(recomputed))

    @property
    def cached_tokens(self) -> int:
        return sum(report.cached_tokens for report in self._reports.values())

    def start(self, loop: asyncio.AbstractEventLoop, *, streamed: bool) -> None:
        """Submit the request. This may be called from any thread."""
        interval = _STREAMING_INTERVAL_SECONDS if streamed or self.request.stop else _NON_STREAMING_INTERVAL_SECONDS
        for choice in self.choices:
            choice.streamed = streamed
        try:
            self._job = self._engine.submit(self.request.engine_requests, _EventBatcher(loop, self._steps, interval))
        except RuntimeError as error:
            raise self._server_error(str(error)) from None

    def cancel(self) -> None:
        if self._job is not None and not self.finished:
            self._job.cancel()
            for choice in self.choices:
                if choice.started and choice.stop_reason is None:
                    self._remember(choice)

    async def step(self) -> Iterator[ChoiceUpdate]:
        """Wait for the engine. Cancelling the wait loses nothing, but the returned iterator must be exhausted."""
        return self._updates(await self._steps.get())

    def _updates(self, events: Sequence[Event]) -> Iterator[ChoiceUpdate]:
        for event in events:
            choice = self.choices[event.request * self.request.sampling.n + event.choice]
            if choice.stop_reason is not None:
                continue
            update = self._update(choice, event)
            if choice.stop_reason is not None:
                self._release(event)
                self._remember(choice)
            yield update

    def _update(self, choice: Choice, event: Event) -> ChoiceUpdate:
        match event:
            case Generated():
                return ChoiceUpdate(choice, event.token, choice.add_token(event.token))
            case Started():
                choice.started = event
                self._reports.setdefault(event.request, event.cache_report)
                self.first_output_at = self.first_output_at or time.monotonic()
                return ChoiceUpdate(choice, first=True)
            case Finished(reason=FinishReason.LENGTH):
                return ChoiceUpdate(choice, block_events=choice.finish(StopReason.LENGTH))
            case Finished(reason=FinishReason.STOP):
                return ChoiceUpdate(choice, block_events=choice.finish(StopReason.END_TURN))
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
