"""What the engine reports.

Each choice of a request gets one `Started`, a `Generated` for each token, and one `Finished`, in that order.
A choice that is cancelled or fails before its prompt has been read gets `Finished` alone.
"""

import enum
from collections.abc import Mapping

import attrs


@attrs.frozen
class Token:
    """A token with its FP32 log-probability: by default that before temperature, penalties, bias and masks."""

    id: int
    logprob: float
    top: tuple[tuple[int, float], ...] = ()
    """The likeliest (id, log-probability) pairs at this position, best first."""


@attrs.frozen(kw_only=True)
class Divergence:
    """Where a prompt stops repeating an earlier turn of its chat, and why. Only the caller can know this."""

    position: int
    """The first token that differs."""
    end: int
    """The tokens from `position` to here are of messages that the earlier turn had too."""
    cause: str
    field: str | None = None
    """The part of the request that is affected."""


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
    divergence: Divergence | None = attrs.field(default=None, kw_only=True)
    """That of the request, unless another prompt has been computed past it."""
    images: int = attrs.field(default=0, kw_only=True)
    """How many the prompt has."""
    encoded_images: int = attrs.field(default=0, kw_only=True)
    """How many of them the vision tower ran for. The others lay in the reused prefix, or had been encoded before."""

    @property
    def cached_tokens(self) -> int:
        return sum(self.reused.values())


class FinishReason(enum.StrEnum):
    STOP = "stop"
    """The last token is an end token or one of `stop_token_ids`."""
    LENGTH = "length"
    CANCELLED = "cancelled"
    ERROR = "error"
    ABORTED = "abort"
    """The engine was paused with the mode `abort`."""
    WEIGHTS_UPDATED = "weights_updated"
    """The weights changed, and its job had begun to report or is not `restartable`. Its tokens are of the old ones."""


class ErrorKind(enum.StrEnum):
    """Why a choice ended with `FinishReason.ERROR`. Decide by this, since the wording of a message may change."""

    BAD_REQUEST = "bad_request"
    """Its constraint raised `RequestError`: the same request would fail again."""
    CONSTRAINT_FAILED = "constraint_failed"
    """Its constraint raised anything else."""
    NO_TOKEN_ALLOWED = "no_token_allowed"
    NOT_FINITE = "not_finite"
    """The model's logits hold an infinity or a NaN."""
    STEP_FAILED = "step_failed"
    NOT_STORED = "not_stored"
    """A request with `publish` was computed, but could not be written to the store."""
    ENGINE_STOPPED = "engine_stopped"


@attrs.frozen
class ErrorInfo:
    kind: ErrorKind
    message: str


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
    fingerprint: str = attrs.field(default="", kw_only=True, eq=False)
    """Of the weights that compute all of this choice, its adapter included, and with images the vision tower."""
    admitted_at: float = attrs.field(default=0.0, kw_only=True, eq=False, repr=False)
    """The `time.monotonic()` at which it first left the queue."""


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
    """The hash of the fingerprint, the salt, and the tokens and images before `position`."""


@attrs.frozen
class Finished:
    request: int
    choice: int
    reason: FinishReason
    error: str | None = None
    published: Published | None = None
    """For a request with `publish`, once it is computed. If there is an `error` too, this is what was not stored."""
    error_kind: ErrorKind | None = attrs.field(default=None, kw_only=True, eq=False)


Event = Started | Generated | Finished
