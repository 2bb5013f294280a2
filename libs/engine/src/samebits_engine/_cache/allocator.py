"""The free list of a pool of pages or slots.

A pool's memory becomes resident only when it is first written. So the slot that was freed last is taken first, and then
the lowest that was never used.
"""

from collections.abc import Iterable, Sequence

from samebits_radix import require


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
        """Free slots so that they are taken again in the same order."""
        self._freed += reversed(slots)

    def audit(self, held: Iterable[int], kind: str) -> None:
        """Check that every slot that was ever taken is either free or in `held`, exactly once."""
        require(sorted([*held, *self._freed]) == list(range(self._untouched)), f"each {kind} is free or has one owner")
