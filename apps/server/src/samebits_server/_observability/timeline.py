"""When a request arrived, and when the engine computed the tokens of each of its choices.

Tokens reach the event loop in batches, and a slow client takes them later still. So they are timed on the engine's
thread, which must do little here. All times are those of `time.monotonic`.
"""

import time
from collections.abc import Callable, Sequence

import attrs

from samebits_engine import Event, Generated, Started


@attrs.define
class ChoiceTimes:
    started: Started
    first_token_at: float
    last_token_at: float
    tokens: int = 0
    ended_at: float | None = None


@attrs.define(eq=False)
class Timeline:
    on_first_token: Callable[[float], None]
    """It gets the seconds since the arrival, for each choice."""
    on_later_token: Callable[[float], None]
    """It gets the seconds since the choice's last token. Tokens of one step, as with speculation, count once."""
    arrived_at: float = attrs.field(factory=time.monotonic)
    submitted_at: float | None = None
    """None while the request is being read or prepared."""
    choices: dict[tuple[int, int], ChoiceTimes] = attrs.field(factory=dict)
    """Those whose prompt has been read, by the index of the request and of the choice."""

    def submitting(self) -> None:
        self.submitted_at = time.monotonic()

    def watch(self, events: Sequence[Event]) -> None:
        """The engine's listener. A choice that starts again under new weights has only one first token."""
        now = time.monotonic()
        for event in events:
            times = self.choices.get(key := (event.request, event.choice))
            if isinstance(event, Started):
                self.choices[key] = ChoiceTimes(event, now, now)
                if times is None:
                    self.on_first_token(now - self.arrived_at)
            elif times is not None and isinstance(event, Generated):
                if now > times.last_token_at:
                    self.on_later_token(now - times.last_token_at)
                times.last_token_at, times.tokens = now, times.tokens + 1
            elif times is not None:
                times.ended_at = now
