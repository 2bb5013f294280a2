"""Tiers on a device made of dictionaries, over a store in memory that can be held up or broken."""

import collections
import hashlib
import itertools
import threading

from samebits_hicache import Chain, Component, Schema, StoreError, TierOptions, Tiers
from waiting import wait_until

KV = Component("kv", 192, cumulative=True)
STATE = Component("state", 960, cumulative=False)
SCHEMA = Schema("model", 4, [KV, STATE])
PAGE, SNAPSHOT = 256, 1024
"""Their sizes with a header."""


def content(block):
    return hashlib.shake_128(block.key).digest(block.component.size)


def chain(seed, length=40, salt="", schema=SCHEMA):
    return Chain(schema, range(1000 * seed, 1000 * seed + length), salt)


def prefix(chain, length):
    return chain.path(0, length) + chain.state(length)


class LateCopy:
    """Happens only when it is waited for, or asked about for the second time. Earlier copies happen first."""

    def __init__(self, stream, action):
        self._stream = stream
        self._asked = False
        self.action = action
        stream.pending.append(self)

    def done(self):
        if self._asked:
            self.wait()
        self._asked = True
        return self.action is None

    def wait(self):
        with self._stream.lock:
            while self.action is not None:
                first = self._stream.pending.popleft()
                first.action()
                first.action = None


class Stream:
    def __init__(self):
        self.pending = collections.deque()
        self.lock = threading.Lock()


class LateDevice:
    """`slots` changes in the order of issue, as on a stream. The host's side of each copy is as late as is allowed."""

    def __init__(self):
        self.slots = {}
        self._stream = Stream()

    def host_buffer(self, size):
        return memoryview(bytearray(b"\xff" * size))

    def copy_out(self, moves):
        values = [self.slots[move.component, move.slot] for move in moves]

        def fill():
            for move, value in zip(moves, values, strict=True):
                move.data[:] = value

        return LateCopy(self._stream, fill)

    def copy_in(self, moves):
        values = [bytearray(len(move.data)) for move in moves]
        self.slots.update({(move.component, move.slot): value for move, value in zip(moves, values, strict=True)})

        def fill():
            for move, value in zip(moves, values, strict=True):
                value[:] = move.data

        return LateCopy(self._stream, fill)


class MemoryStore:
    """Calls wait while `open` is clear. `before` is given each call's name, and may raise."""

    name = "memory"
    usage = None

    def __init__(self):
        self.values = {}
        self.touched = []
        self.open = threading.Event()
        self.open.set()
        self.before = lambda call: None

    def fail(self, *calls, error=StoreError):
        """Raise at these calls from now on. With no argument, work again."""

        def before(call):
            if call in calls:
                raise error("unplugged")

        self.before = before

    def _enter(self, call):
        self.open.wait()
        self.before(call)

    def contains(self, keys):
        self._enter("contains")
        return [key in self.values for key in keys]

    def touch(self, keys):
        self._enter("touch")
        self.touched += keys
        return [key in self.values for key in keys]

    def read(self, keys, buffers):
        self._enter("read")
        values = [self.values.get(key) for key in keys]
        for value, buffer in zip(values, buffers, strict=True):
            if value is not None:
                buffer[: len(value)] = value[: len(buffer)]
        return [None if value is None else len(value) for value in values]

    def write(self, keys, values):
        self._enter("write")
        self.values.update(zip(keys, map(bytes, values), strict=True))

    def delete(self, keys):
        for key in keys:
            self.values.pop(key, None)

    def close(self):
        pass


class Rig:
    """Keyword arguments are tier options."""

    def __init__(self, store=None, schema=SCHEMA, **options):
        self.device = LateDevice()
        self.tiers = Tiers(schema, self.device, store, TierOptions(**options))
        self.held = {}
        self._numbers = itertools.count()

    @property
    def stats(self):
        return self.tiers.stats()

    def compute(self, blocks):
        for block in blocks:
            if block not in self.held:
                self.held[block] = next(self._numbers)
                self.device.slots[block.component.name, self.held[block]] = content(block)
        self.tiers.offer(blocks, [self.held[block] for block in blocks])

    def evict(self, blocks):
        for name, group in itertools.groupby(blocks, lambda block: block.component.name):
            slots = [self.held.pop(block) for block in group]
            self.tiers.release(name, slots)
            for slot in slots:
                del self.device.slots[name, slot]

    def save(self, blocks):
        """Compute, let the writes end, and evict."""
        self.compute(blocks)
        self.settle()
        self.evict(blocks)
        self.settle()

    def until(self, condition):
        return wait_until(lambda: self.tiers.poll() or condition())

    def settle(self):
        """Wait for all that is under way, even for a call that is past its timeout."""
        # In this order, since a call stops counting as busy at the moment when it passes its timeout.
        self.until(lambda: not self.tiers.busy and "does not answer" not in (self.stats.store_error or ""))
        assert self.stats.staging_used == 0

    def restore(self, chain, **wanted):
        """Fetch, and check every byte of what is said to be restored."""
        placed = {}
        fetch = self.tiers.fetch(chain, lambda block: placed.setdefault(block, next(self._numbers)), **wanted)
        result = self.until(lambda: fetch.result)
        start = wanted.get("start", 0)
        if result.length > start:
            for block in chain.path(wanted.get("held", start), result.length) + chain.state(result.length):
                assert self.device.slots[block.component.name, placed[block]] == content(block)
        assert sum(result.tiers.values()) == result.length
        return result
