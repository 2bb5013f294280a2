"""A pool's free numbers.

Pool memory is touched only when it is first written, so the number freed last goes out first, then the lowest that
was never used.
"""

from collections.abc import Iterable, Sequence

from samebits_radix import AuditError


class SlotAllocator:
    def __init__(self, total: int) -> None:
        self.total = total
        self._untouched = 0
        self._freed: list[int] = []

    @property
    def used(self) -> int:
        return self._untouched - len(self._freed)

    @property
    def free(self) -> int:
        return self.total - self.used

    def take(self) -> int:
        if self._freed:
            return self._freed.pop()
        if self._untouched == self.total:
            raise RuntimeError("a slot was taken from an empty pool")
        self._untouched += 1
        return self._untouched - 1

    def give(self, slot: int) -> None:
        self._freed.append(slot)

    def give_all(self, slots: Sequence[int]) -> None:
        """Free slots so that they go out again in the same order."""
        self._freed += reversed(slots)

    def audit(self, held: Iterable[int], kind: str) -> None:
        """Every number that went out is either free or in `held`, once."""
        if sorted([*held, *self._freed]) != list(range(self._untouched)):
            raise AuditError(f"broken invariant: each {kind} is free or has one owner")
