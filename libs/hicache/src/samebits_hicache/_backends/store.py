"""The interface of a storage backend: a key-value store with keys of 32 bytes.

A store may lose any value at any time, and need not verify one. Its methods may block, are called from several
threads at once, and raise `StoreError` on failure. No message may hold a credential.
"""

from collections.abc import Sequence
from typing import Protocol


class StoreError(Exception):
    """The store could not be reached, or could not do what it was asked."""


class StoreFullError(StoreError):
    """The store has no room for a value, and cannot make any."""


class Store(Protocol):
    """It may also have `measure()`, which brings `usage` up to date and is called about once a second."""

    @property
    def name(self) -> str:
        """For the log."""

    @property
    def usage(self) -> tuple[int, int] | None:
        """The bytes in use and the capacity as last seen, or None if they are not known. Never blocks."""

    def contains(self, keys: Sequence[bytes]) -> list[bool]: ...

    def touch(self, keys: Sequence[bytes]) -> list[bool]:
        """As `contains`, and mark the values as used, one after another."""

    def read(self, keys: Sequence[bytes], buffers: Sequence[memoryview]) -> list[int | None]:
        """Fill each buffer as far as its value goes. Returns each value's whole length, or None if it is absent."""

    def write(self, keys: Sequence[bytes], values: Sequence[memoryview]) -> None:
        """Set or replace values. A reader sees each one whole or not at all."""

    def delete(self, keys: Sequence[bytes]) -> None: ...

    def close(self) -> None: ...
