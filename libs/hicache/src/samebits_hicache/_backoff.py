"""Exponential backoff: when something that has failed may be tried again."""

import math
import time


class Backoff:
    def __init__(self, first: float, longest: float) -> None:
        self._first = self._pause = first
        self._longest = longest
        self._began = -math.inf

    @property
    def due(self) -> bool:
        return time.monotonic() >= self._began + self._pause

    def clear(self) -> None:
        """End the pause, and forget the earlier ones."""
        self._began, self._pause = -math.inf, self._first

    def reset(self) -> None:
        """Begin the shortest pause."""
        self._began, self._pause = time.monotonic(), self._first

    def lengthen(self) -> None:
        """Begin a pause that is twice as long as the last."""
        self._began, self._pause = time.monotonic(), min(2 * self._pause, self._longest)
