"""Collects the events of sequences until the engine's thread delivers them, and counts what they report."""

from collections import Counter

import attrs

from .._api.events import ErrorInfo, Event, Finished, FinishReason, Generated, Published, Started, Token
from .._api.stats import Counters
from .sequence import Sequence


class Reporter:
    def __init__(self, counters: Counters) -> None:
        self._counters = counters
        self._events: list[tuple[Sequence, Event]] = []
        self.open_by_adapter = Counter[str]()
        """For each name of an adapter, the sequences that were accepted with it and have not ended."""

    def accept(self, seq: Sequence) -> None:
        if (name := seq.request.adapter) is not None:
            self.open_by_adapter[name] += 1

    def start(self, seq: Sequence) -> None:
        report = seq.report
        assert report is not None
        if seq.request.images:
            report = attrs.evolve(report, images=len(seq.request.images), encoded_images=seq.images_encoded)
        seq.started = seq.submission.started = True
        started = Started(
            seq.request_index,
            seq.index,
            seq.seed,
            report,
            tuple(seq.scores),
            fingerprint=seq.fingerprint,
            admitted_at=seq.admitted_at,
        )
        self._events.append((seq, started))
        self._counters.counts["prompt_tokens"] += len(seq.prompt)
        self._counters.reused.update(report.reused)
        self._counters.recomputed.update(report.recomputed)

    def token(self, seq: Sequence, token: Token) -> None:
        self._events.append((seq, Generated(seq.request_index, seq.index, token)))
        self._counters.counts["generated_tokens"] += 1

    def end(
        self, seq: Sequence, reason: FinishReason, error: ErrorInfo | None = None, published: Published | None = None
    ) -> None:
        self._counters.finished[reason.value] += 1
        kind, message = (error.kind, error.message) if error else (None, None)
        self._events.append((seq, Finished(seq.request_index, seq.index, reason, message, published, error_kind=kind)))
        if (name := seq.request.adapter) is not None:
            self.open_by_adapter -= Counter([name])

    def take_events(self) -> list[tuple[Sequence, Event]]:
        events, self._events = self._events, []
        return events
