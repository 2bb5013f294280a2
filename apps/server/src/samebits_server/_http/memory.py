"""The memory that accepted requests hold until their replies end: their prompts, images, grammars and output.

Sizes are estimates, and a request that does not fit gets 429. Large requests and large replies may fill only a part of
the budget. So when it runs short, large newcomers are refused first, then the largest replies fail, and small requests
and ordinary replies go on.
"""

import attrs

from .._errors import ApiError, busy
from .queue_limit import Budget

_SMALL_REQUEST_BYTES = 2**20
_SHARE_FOR_LARGE_REQUESTS = 1 / 2
_SHARE_FOR_LARGE_REPLIES = 3 / 4


@attrs.define
class Holding:
    """One request's part of the budget. Thread-safe."""

    _budget: Budget
    _size: int = 0

    def admit(self, size: int) -> None:
        """Take what a new request needs before it runs."""
        self._take(size, 1 if size <= _SMALL_REQUEST_BYTES else _SHARE_FOR_LARGE_REQUESTS)

    def grow(self, size: int, *, large: bool) -> None:
        """Take more, for a reply that is being generated or an image that is being downloaded."""
        self._take(size, _SHARE_FOR_LARGE_REPLIES if large else 1)

    def release(self, size: int | None = None) -> None:
        """By default, all."""
        with self._budget.lock:
            size = self._size if size is None else min(size, self._size)
            self._budget.held -= size
            self._size -= size

    def _take(self, size: int, share: float) -> None:
        budget = self._budget
        room = int(budget.limit * share)
        with budget.lock:
            if self._size + size > room:
                needed = f"this request and its reply need more than {mebibytes(room)} of memory"
                raise ApiError(f"{needed}, the most that one can have; --request-memory raises it")
            if budget.held + size > room:
                raise busy(f"other requests hold {mebibytes(budget.held - self._size)} of --request-memory")
            budget.held += size
            self._size += size


def mebibytes(size: int) -> str:
    return f"{size / 2**20:.1f} MiB"
