"""What the engine reports.

Each choice of a request gets one `Started`, a `Generated` for each token, and one `Finished`, in that order.
A choice that is cancelled or fails before its prompt has been read gets `Finished` alone.
"""

import enum
from collections.abc import Mapping

import attrs


@attrs.frozen
class Token:
    """A token with its FP32 log-probability, taken before temperature, penalties, bias and masks."""

    id: int
    logprob: float
    top: tuple[tuple[int, float], ...] = ()
    """The likeliest (id, log-probability) pairs at this position, best first."""


@attrs.frozen
class CacheReport:
    """Where each token of a prompt came from. The two mappings add up to the prompt's length."""

    reused: Mapping[str, int]
    """Tokens by tier: `device`, `host` and `storage`."""
    recomputed: Mapping[str, int]
    """Tokens by reason; `new`, `alignment` and `no_snapshot` are always listed."""
    prefetch: str
    """What became of the search of storage."""
    handoff: str | None = None
    """What became of prefilling elsewhere, on an engine that has a prefiller."""

    @property
    def cached_tokens(self) -> int:
        return sum(self.reused.values())


class FinishReason(enum.StrEnum):
    STOP = "stop"
    """The last token is an end token or one of `stop_token_ids`."""
    LENGTH = "length"
    CANCELLED = "cancelled"
    ERROR = "error"


@attrs.frozen
class Started:
    """The prompt has been read."""

    request: int
    """The request's index among those submitted together."""
    choice: int
    seed: int
    cache_report: CacheReport
    prompt_scores: tuple[Token, ...] = ()
    """With `score_prompt`, one for each prompt token after the first."""


@attrs.frozen
class Generated:
    request: int
    choice: int
    token: Token


@attrs.frozen
class Published:
    """A prefix in the store."""

    position: int
    digest: str
    """The hash of the fingerprint, the salt and the tokens before `position`."""


@attrs.frozen
class Finished:
    request: int
    choice: int
    reason: FinishReason
    error: str | None = None
    published: Published | None = None
    """For a request with `publish`, once it is computed. If there is an `error` too, this is what was not stored."""


Event = Started | Generated | Finished
