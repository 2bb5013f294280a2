"""Decides which adapters are on the device. A slot keeps its adapter for as long as a running sequence uses it.

Each scan of the queue promises slots in the queue's order. A sequence whose adapter has no slot is promised the one
that is likely to be free first. No sequence behind it may start with the adapter that is there now, so that slot
drains and every wait ends. If all who use the slot have a worse priority, they are preempted.

Adapters that alternate in the queue would then run one sequence at a time. So a slot that comes into use stays open
for a turn of some steps, in which others with its adapter may still overtake.

Adapters are told apart by their digests, so two names for the same adapter share a slot.
"""

import itertools
from collections.abc import Collection, Iterable, Iterator, Mapping

import attrs

from samebits_radix import require

from .._api.stats import Counters
from .._backend import Adapter, Backend
from .sequence import RunningState, Sequence


@attrs.define(eq=False)
class _Slot:
    number: int
    digest: str | None = None
    users: dict[Sequence, None] = attrs.field(factory=dict)
    """The running sequences."""
    used_at: int = 0
    """0 if it is empty, or if its adapter has been unloaded."""
    turn_ends: int = 0
    promised_to: Sequence | None = None


class AdapterSlots:
    def __init__(self, backend: Backend, slots: int, turn_steps: int, counters: Counters) -> None:
        self._backend, self._turn_steps, self._counters = backend, turn_steps, counters
        self._slots = [_Slot(number) for number in range(slots)]
        self._promises: dict[str, _Slot] = {}
        self._to_copy: dict[_Slot, Adapter] = {}
        self._clock = itertools.count(1)

    @property
    def copies_due(self) -> bool:
        return bool(self._to_copy)

    def users(self) -> Iterator[Sequence]:
        return (seq for slot in self._slots for seq in slot.users)

    def begin_scan(self) -> None:
        while self._promises:
            self._promises.popitem()[1].promised_to = None

    def promise(self, seq: Sequence) -> bool:
        """Set a slot aside for a waiting sequence until the next scan. False if it cannot start in it yet."""
        if seq.adapter is None:
            return True
        digest = seq.adapter.digest
        if (slot := self._promises.get(digest)) is None:
            slot = self._holding(digest) or self._soonest_free(seq)
            if slot is None:
                return False
            if slot.promised_to is not None:
                in_turn = bool(slot.users) and self._counters.counts["steps"] < slot.turn_ends
                return in_turn and not _outranks(slot.promised_to, [seq])
            self._promises[digest], slot.promised_to = slot, seq
        return slot.digest == digest or not slot.users

    def to_preempt(self, seq: Sequence) -> list[Sequence]:
        """The users of the slot that is promised to a blocked sequence, if they must all give way to it."""
        slot = None if seq.adapter is None else self._promises.get(seq.adapter.digest)
        return list(slot.users) if slot is not None and _outranks(seq, slot.users) else []

    def take(self, seq: Sequence) -> int | None:
        """A sequence starts, as `promise` allowed. Call `copy` before it is in a batch."""
        if seq.adapter is None:
            return None
        slot = self._holding(seq.adapter.digest) or self._promises[seq.adapter.digest]
        if not slot.users:
            slot.turn_ends = self._counters.counts["steps"] + self._turn_steps
        self._assign(slot, seq.adapter)
        slot.users[seq] = None
        return slot.number

    def give(self, seq: Sequence, number: int | None) -> None:
        if number is not None:
            del self._slots[number].users[seq]

    def preload(self, adapter: Adapter) -> None:
        """Copy an adapter to a slot that is not in use, if there is one. Raises what the back end raises."""
        idle = [slot for slot in self._slots if not slot.users]
        if (slot := self._holding(adapter.digest) or min(idle, key=lambda slot: slot.used_at, default=None)) is None:
            return
        self._assign(slot, adapter)
        for _, error in self.copy():
            raise error

    def keep_only(self, digests: Collection[str]) -> None:
        """All other adapters have been unloaded: free their memory if they are idle. Nothing may be in flight."""
        for slot in self._slots:
            if slot.digest is not None and slot.digest not in digests:
                slot.used_at = 0
                if not slot.users:
                    self._backend.load_adapter(slot.number, None)
                    slot.digest = None

    def copy(self) -> list[tuple[list[Sequence], Exception]]:
        """Make the copies that are due, with nothing in flight. Returns each failure, with the sequences it stops."""
        failures = []
        while self._to_copy:
            slot, adapter = self._to_copy.popitem()
            try:
                self._backend.load_adapter(slot.number, adapter)
            except Exception as error:
                slot.digest, slot.used_at = None, 0
                failures.append((list(slot.users), error))
            else:
                self._counters.counts["adapter_swaps"] += 1
        return failures

    def audit(self, running: Mapping[Sequence, RunningState]) -> None:
        held = {seq: (slot.number, slot.digest) for slot in self._slots for seq in slot.users}
        needed = {seq: (state.adapter_slot, seq.adapter.digest) for seq, state in running.items() if seq.adapter}
        require(held == needed, "each running sequence holds the slot of its adapter, and no other holds any")
        digests = [slot.digest for slot in self._slots if slot.digest is not None]
        require(len(set(digests)) == len(digests), "an adapter has one slot at most")
        require(not self._to_copy, "adapters are copied in the step that gives them a slot")

    def _holding(self, digest: str) -> _Slot | None:
        return next((slot for slot in self._slots if slot.digest == digest), None)

    def _soonest_free(self, seq: Sequence) -> _Slot | None:
        """After its turn a promised slot only loses users, so the fewest users of any slot fall to none."""
        return min(
            (slot for slot in self._slots if slot.promised_to is None),
            key=lambda slot: (not _outranks(seq, slot.users), len(slot.users), slot.used_at),
            default=None,
        )

    def _assign(self, slot: _Slot, adapter: Adapter) -> None:
        if slot.digest != adapter.digest:
            slot.digest, self._to_copy[slot] = adapter.digest, adapter
        slot.used_at = next(self._clock)


def _outranks(seq: Sequence, others: Iterable[Sequence]) -> bool:
    return all(seq.request.priority < other.request.priority for other in others)
