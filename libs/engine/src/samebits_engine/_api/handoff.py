"""Prefill/decode disaggregation: the contract between an engine that decodes and one that prefills for it.

The decoding engine sends a `Request` with `publish` set. The other computes it, writes the prefix to their shared store
and reports what it stored. Both end the prefix at the request's fork, which is a grid point. The prompt has one more
token, or all the rest of an image that the fork lies in.
"""

import enum
from collections.abc import Callable
from concurrent.futures import Future

from .errors import UnknownAdapterError
from .events import Published
from .requests import Request


class Handoff(enum.StrEnum):
    """The outcome of a prompt on an engine that has a prefiller. Unless it is `complete`, that engine prefilled it."""

    COMPLETE = "complete"
    BELOW_THRESHOLD = "below_threshold"
    STORE_DOWN = "store_down"
    """Not tried, since nothing could have been read back."""
    PREFILL_FAILED = "prefill_failed"
    TIMEOUT = "timeout"
    MISMATCH = "mismatch"
    """The other side has other weights or another adapter, or stored another position or other tokens."""
    NOT_STORED = "not_stored"
    """The other side computed the prefix, but could not write it."""
    NOT_RESTORED = "not_restored"
    """The other side wrote the prefix, but it could not be read."""


class HandoffError(Exception):
    def __init__(self, outcome: Handoff, message: str) -> None:
        super().__init__(message)
        self.outcome = outcome


Prefiller = Callable[[Request], Future[Published]]
"""Called on the engine's thread, so it must return at once. Its future must finish, and is cancelled if unneeded."""


def ask_safely(prefiller: Prefiller, request: Request) -> Future[Published]:
    """A prefiller that raises fails its own handoff, not the engine."""
    try:
        return prefiller(request)
    except Exception as error:
        failed: Future[Published] = Future()
        unknown = isinstance(error, UnknownAdapterError)
        failed.set_exception(HandoffError(Handoff.MISMATCH, f"at the prefiller, {error}") if unknown else error)
        return failed
