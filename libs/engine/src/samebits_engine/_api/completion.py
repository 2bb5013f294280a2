"""The events of one choice, gathered into one value."""

from collections import defaultdict
from collections.abc import Iterable

import attrs

from .events import CacheReport, ErrorKind, Event, Finished, FinishReason, Generated, Started, Token


@attrs.frozen(kw_only=True)
class Completion:
    request: int
    choice: int
    tokens: tuple[Token, ...]
    finish_reason: FinishReason
    error: str | None
    seed: int | None
    cache_report: CacheReport | None
    """This, `seed` and `fingerprint` are None if the choice ended before its prompt had been read."""
    prompt_scores: tuple[Token, ...]
    error_kind: ErrorKind | None = attrs.field(default=None, eq=False)
    fingerprint: str | None = attrs.field(default=None, eq=False)
    """Of the weights that computed it, its adapter included."""

    @property
    def token_ids(self) -> list[int]:
        return [token.id for token in self.tokens]


def gather(events: Iterable[Event]) -> list[Completion]:
    """A completion for each choice that has finished, ordered by request and choice."""
    by_choice: defaultdict[tuple[int, int], list[Event]] = defaultdict(list)
    for event in events:
        by_choice[event.request, event.choice].append(event)
    return [_complete(own, own[-1]) for _, own in sorted(by_choice.items()) if isinstance(own[-1], Finished)]


def _complete(events: list[Event], finished: Finished) -> Completion:
    started = events[0] if isinstance(events[0], Started) else None
    return Completion(
        request=finished.request,
        choice=finished.choice,
        tokens=tuple(event.token for event in events if isinstance(event, Generated)),
        finish_reason=finished.reason,
        error=finished.error,
        error_kind=finished.error_kind,
        seed=started.seed if started else None,
        fingerprint=started.fingerprint if started else None,
        cache_report=started.cache_report if started else None,
        prompt_scores=started.prompt_scores if started else (),
    )
