"""The device tier. The caller owns the device's memory and performs the copies.

Copies may be asynchronous, but they take effect in the order in which they and the caller's own work were issued, as
on one CUDA stream or on two that are joined by events. So a device slot may be reused as soon as its copy is issued.
A host buffer is neither read nor freed until its copy has completed.

Blocks of several sizes fragment a fixed pool, such as one of pinned memory. So a device may lend a block in pieces. A
store takes whole values, so such a block passes through one `host_buffer` on the I/O queue's thread.
"""

import contextlib
import ctypes
from collections.abc import Iterator, Sequence
from typing import Protocol

import attrs

from ._format import HEADER_BYTES, stored_size
from ._keys import Block


@attrs.frozen
class Move:
    """A copy of one block between a device slot and host memory."""

    component: str
    slot: int
    data: memoryview
    rest: Sequence[memoryview] = ()
    """The pieces that follow `data`. Only a device with `host_pieces` gets any."""


class Copy(Protocol):
    """A batch of copies in progress. Any thread may query it."""

    def done(self) -> bool: ...

    def wait(self) -> None: ...


class Copied:
    """The `Copy` of a device that finishes before it returns."""

    def done(self) -> bool:
        return True

    def wait(self) -> None:
        pass


class Device(Protocol):
    """It may also have `host_pieces(size) -> Sequence[memoryview]`, which then supplies the memory of all blocks.

    That is like `host_buffer`, but the bytes may lie in several pieces. The first begins with the whole header, of
    `HEADER_BYTES`. A header is written after its block's `copy_out` has completed, so that copy may overwrite it.
    """

    def host_buffer(self, size: int) -> memoryview:
        """A writable buffer for copies, such as pinned memory, freed with its last view. Called from any thread."""

    def copy_out(self, moves: Sequence[Move]) -> Copy:
        """Fill each move's data from its slot."""

    def copy_in(self, moves: Sequence[Move]) -> Copy:
        """Fill each move's slot from its data."""


@attrs.define(eq=False)
class Buffer:
    """A block in the host's memory, laid out as it is stored."""

    data: memoryview
    copy: Copy = attrs.field(factory=Copied)
    """The latest copy to or from it."""
    rest: Sequence[memoryview] = ()
    """The pieces that follow `data`."""

    @property
    def payload(self) -> memoryview:
        return self.data[HEADER_BYTES:]

    def gather(self, whole: memoryview) -> None:
        """Copy the block to what `DeviceTier.contiguous` returned for it."""
        for piece, part in self._pairs(whole):
            _copy_bytes(piece, part)

    def scatter(self, whole: memoryview) -> None:
        """The reverse of `gather`."""
        for piece, part in self._pairs(whole):
            _copy_bytes(part, piece)

    def _pairs(self, whole: memoryview) -> Iterator[tuple[memoryview, memoryview]]:
        if whole is not self.data:
            for piece in (self.data, *self.rest):
                yield piece, whole[: len(piece)]
                whole = whole[len(piece) :]


class DeviceTier:
    """Maps offered slots to blocks. Prefixes that diverge between grid points hold one block in several slots."""

    def __init__(self, device: Device) -> None:
        self._device = device
        self._slots: dict[Block, list[int]] = {}
        self._blocks: dict[tuple[str, int], Block] = {}

    def __contains__(self, block: Block) -> bool:
        return block in self._slots

    def __iter__(self) -> Iterator[Block]:
        """In the order in which they were offered."""
        return iter(self._slots)

    def __reversed__(self) -> Iterator[Block]:
        return reversed(self._slots)

    def __len__(self) -> int:
        return len(self._blocks)

    def add(self, block: Block, slot: int) -> bool:
        """Returns whether the block is new to the device."""
        if (known := self._blocks.get((block.component.name, slot))) is not None:
            if known != block:
                raise ValueError(f"slot {slot} of {block.component.name} is offered again without having been released")
            return False
        self._blocks[block.component.name, slot] = block
        self._slots.setdefault(block, []).append(slot)
        return len(self._slots[block]) == 1

    @contextlib.contextmanager
    def removing(self, component: str, slots: Sequence[int]) -> Iterator[list[Block]]:
        """Yields the blocks that lose their last slot. They can still be copied until the context ends."""
        leaving = []
        for slot in slots:
            if (block := self._blocks.pop((component, slot), None)) is None:
                continue
            if len(self._slots[block]) > 1:
                self._slots[block].remove(slot)
            else:
                leaving.append(block)
        try:
            yield leaving
        finally:
            for block in leaving:
                del self._slots[block]

    def buffer(self, block: Block) -> Buffer:
        if (host_pieces := getattr(self._device, "host_pieces", None)) is None:
            return Buffer(self._device.host_buffer(stored_size(block)))
        first, *rest = host_pieces(stored_size(block))
        return Buffer(first, rest=rest)

    def contiguous(self, block: Block, buffer: Buffer) -> memoryview:
        """Room for the block in one piece: the buffer's own memory, if that is one."""
        return self._device.host_buffer(stored_size(block)) if buffer.rest else buffer.data

    def copy_out(self, blocks: Sequence[Block]) -> list[Buffer]:
        buffers = [self.buffer(block) for block in blocks]
        if blocks:
            slots = [self._slots[block][0] for block in blocks]
            _attach_copy(buffers, self._device.copy_out(_moves(blocks, slots, buffers)))
        return buffers

    def copy_in(self, blocks: Sequence[Block], slots: Sequence[int], buffers: Sequence[Buffer]) -> Copy:
        return _attach_copy(buffers, self._device.copy_in(_moves(blocks, slots, buffers)))


def _moves(blocks: Sequence[Block], slots: Sequence[int], buffers: Sequence[Buffer]) -> list[Move]:
    triples = zip(blocks, slots, buffers, strict=True)
    return [Move(block.component.name, slot, buffer.payload, buffer.rest) for block, slot, buffer in triples]


def _copy_bytes(source: memoryview, target: memoryview) -> None:
    """Assigning to a slice would hold the GIL, and so stop the thread that feeds the device."""
    start, place = (ctypes.byref(ctypes.c_char.from_buffer(each)) for each in (source, target))
    ctypes.memmove(place, start, len(source))


def _attach_copy(buffers: Sequence[Buffer], copy: Copy) -> Copy:
    for buffer in buffers:
        buffer.copy = copy
    return copy
