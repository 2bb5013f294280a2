"""Detects prefixes that take turns, and chooses which of them the host tier gives up.

LRU evicts the prefix that is due next in a rotation, so a cache slightly too small for it restores nothing. While
prefixes return at regular intervals, the one used last is due last, and is dropped instead. Irregular returns, or
none, leave the tier to LRU.

Time is counted in uses: calls of `Tiers.keep`. Only keys are held here, also of evicted blocks, as in a ghost list.
The work is constant for each block of a use, amortized.
"""

from collections import OrderedDict, deque
from collections.abc import Iterable, Sequence

import attrs

from ._format import stored_size
from ._keys import Block

_REMEMBERED_CAPACITIES = 16
_INTERVALS = 8
_FEWEST_INTERVALS = 4
_REGULAR_RATIO = 2
"""Intervals are regular if the longest is at most this many times the shortest, apart from one outlier each way."""


@attrs.define(eq=False)
class _Use:
    time: int
    last: Block
    blocks: dict[Block, int | None] = attrs.Factory(dict)
    """Those that no later use has had, in order of position. Each has the time since its use before this one."""
    offloaded: set[Block] = attrs.Factory(set)
    """Those that have left the device since."""
    dropped: bool = False


class Rotation:
    def __init__(self, capacity: int) -> None:
        self._room = _REMEMBERED_CAPACITIES * capacity
        self._now = 0
        self._last_use: dict[Block, _Use] = {}
        self._uses: OrderedDict[_Use, None] = OrderedDict()
        self._retained: OrderedDict[_Use, None] = OrderedDict()
        """The uses that are not dropped. Both are in order of time."""
        self._intervals: deque[int] = deque(maxlen=_INTERVALS)
        self._shortest = self._longest = self._active_until = 0

    @property
    def active(self) -> bool:
        return self._now < self._active_until

    def record_use(self, blocks: Sequence[Block]) -> list[Block]:
        """Returns the blocks of the prefix's previous turn that this one supersedes, if it is part of a rotation."""
        if not blocks:
            return []
        self._now += 1
        previous = next((self._last_use[block] for block in reversed(blocks) if block in self._last_use), None)
        interval = None
        # A return that the device served alone says nothing about the host tier.
        if previous is not None and not previous.offloaded.isdisjoint(blocks):
            self._record_interval(interval := self._now - previous.time)
        if interval is None or not self.active or self._is_shared(interval):
            previous = None
        if previous is not None and not previous.last.component.cumulative and previous.last != blocks[-1]:
            # The state at which the previous turn ended is superseded. An earlier one may be a branch point.
            blocks = [block for block in blocks if block != previous.last]
        self._add(blocks)
        superseded = [] if previous is None else self._drop(previous)
        while self._room < 0:
            for block in list(next(iter(self._uses)).blocks):
                self._forget(block)
        return superseded

    def record_offload(self, blocks: Iterable[Block]) -> None:
        for block in blocks:
            if (use := self._last_use.get(block)) is not None:
                use.offloaded.add(block)

    def is_due(self, block: Block) -> bool:
        """Whether the rotation should come back to this block. One that has missed its turn is not waited for."""
        use = self._last_use.get(block)
        return self.active and use is not None and not use.dropped and self._now - use.time <= self._longest

    def is_dropped(self, block: Block) -> bool:
        use = self._last_use.get(block)
        return self.active and use is not None and use.dropped and not self._is_shared(use.blocks[block])

    def drop_latest(self) -> list[Block]:
        """Give up a whole prefix, since pages are useless without their state. Some block must be due."""
        return self._drop(next(reversed(self._retained)))

    def _drop(self, use: _Use) -> list[Block]:
        use.dropped = True
        self._retained.pop(use, None)
        return [block for block, interval in use.blocks.items() if not self._is_shared(interval)]

    def _is_shared(self, interval: int | None) -> bool:
        """A block that is used far more often than the rotation turns, such as a system prompt's, serves others too."""
        return interval is not None and _REGULAR_RATIO * interval < self._shortest

    def _record_interval(self, interval: int) -> None:
        self._intervals.append(interval)
        if len(self._intervals) >= _FEWEST_INTERVALS:
            _, self._shortest, *_, self._longest, _ = sorted(self._intervals)
            regular = self._shortest > 1 and self._longest <= _REGULAR_RATIO * self._shortest
            self._active_until = self._now + self._longest if regular else 0

    def _add(self, blocks: Sequence[Block]) -> None:
        use = _Use(self._now, blocks[-1])
        self._uses[use] = self._retained[use] = None
        for block in dict.fromkeys(blocks):
            use.blocks[block] = self._now - self._forget(block).time if block in self._last_use else None
            self._last_use[block] = use
            self._room -= stored_size(block)

    def _forget(self, block: Block) -> _Use:
        use = self._last_use.pop(block)
        del use.blocks[block]
        use.offloaded.discard(block)
        self._room += stored_size(block)
        if not use.blocks:
            del self._uses[use]
            self._retained.pop(use, None)
        return use
