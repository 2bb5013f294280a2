"""Copies between the pools and host memory, on a stream of their own. Blocks are laid out as on the CPU.

Only the compute stream ever touches a pool: it gathers a batch of blocks into a staging ring, or scatters them from
it, at the speed of the GPU's memory. So copies take effect in order with the steps, while the slow half over the bus
overlaps with them. Each segment of the ring is handed between the streams by an event, which a stream records after
its turn and the other awaits before its own. The host never waits.

A staged block has the layout of its pinned cells, with room for the header and the padding. So one copy crosses the
bus for each run of adjacent cells, however many blocks it holds.
"""

import itertools
import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import attrs
import numpy as np
import torch

from samebits_hicache import HEADER_BYTES, Copied, Copy, Move

from .pinned import PinnedBlocks

STAGING_BYTES = 256 << 20
"""Or two of the largest blocks, if that is more."""
_SEGMENTS = 32
_ALIGNMENT = 64
_WORDS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}
_MOST_BLOCKS = 4096
"""In one batch. CUDA takes that many slot numbers from pageable memory without waiting for the stream."""


@attrs.frozen
class _Copy:
    _event: Any

    def done(self) -> bool:
        return bool(self._event.query())

    def wait(self) -> None:
        self._event.synchronize()


@attrs.frozen(eq=False)
class _Layout:
    """Of one component."""

    parts: Sequence[torch.Tensor]
    """The pools, as the widest integers that their rows allow."""
    payload: int
    stride: int
    """The bytes from one staged block to the next."""


@attrs.frozen(eq=False)
class _Batch:
    segments: slice
    slots: list[int]
    pools: list[tuple[torch.Tensor, torch.Tensor]]
    """Each pool, with a view of the ring that has a row of it for each slot."""
    hosts: list[torch.Tensor]
    staged: list[torch.Tensor]
    """The place in the ring of each of `hosts`."""


class Transfers:
    def __init__(self, pools: Mapping[str, Sequence[torch.Tensor]], pinned: PinnedBlocks, where: torch.device) -> None:
        """`pools` is `MemoryPool.blocks`. Moves may also use memory that is not `pinned`, but then the host waits."""
        self._pinned, self._where, self._api = pinned, where, torch.get_device_module(where)
        self._layouts = {component: _layout(parts, pinned) for component, parts in pools.items()}
        size = max(STAGING_BYTES, *(2 * layout.stride for layout in self._layouts.values()))
        self._segment_bytes = -(-size // (_SEGMENTS * _ALIGNMENT)) * _ALIGNMENT
        self._ring = torch.empty(_SEGMENTS * self._segment_bytes, dtype=torch.uint8, device=where)
        self._slots = torch.empty(_MOST_BLOCKS, dtype=torch.int64, device=where)
        self._bus = self._api.Stream()
        self._released = [self._mark(self._compute)] * _SEGMENTS
        self._next_segment = 0

    @property
    def _compute(self) -> Any:
        return self._api.current_stream(self._where)

    def copy_out(self, moves: Sequence[Move]) -> Copy:
        copy: Copy = Copied()
        for batch in self._batches(moves):
            self._use_pools(batch, gather=True)
            copy = self._cross_bus(batch.segments, batch.staged, batch.hosts)
        return copy

    def copy_in(self, moves: Sequence[Move]) -> Copy:
        """No slot may be named twice."""
        copy: Copy = Copied()
        for batch in self._batches(moves):
            copy = self._cross_bus(batch.segments, batch.hosts, batch.staged)
            self._use_pools(batch, gather=False)
        return copy

    def close(self) -> None:
        """Wait for the bus, before the ring or the pinned memory goes to another use."""
        self._mark(self._bus).synchronize()

    def _batches(self, moves: Sequence[Move]) -> Iterator[_Batch]:
        """Each has one component, and takes at most half of the ring, so that the next need not wait for it."""
        located = [(move, self._pinned.spans(move)) for move in moves]
        located.sort(key=lambda each: (each[0].component, each[1] or []))
        for component, group in itertools.groupby(located, lambda each: each[0].component):
            layout = self._layouts[component]
            most = min(_MOST_BLOCKS, len(self._ring) // 2 // layout.stride)
            while batch := list(itertools.islice(group, most)):
                yield self._stage(layout, batch)

    def _stage(self, layout: _Layout, located: Sequence[tuple[Move, list[tuple[int, int]] | None]]) -> _Batch:
        slots = [move.slot for move, _ in located]
        if not 0 <= min(slots) <= max(slots) < len(layout.parts[0]):
            raise IndexError(f"slots {min(slots)} to {max(slots)} are not all in a pool of {len(layout.parts[0])}")
        segments = self._claim(size := len(slots) * layout.stride)
        ring = self._ring[segments.start * self._segment_bytes :][:size]

        pools, column = [], HEADER_BYTES
        for part in layout.parts:
            columns = ring.view(-1, layout.stride)[:, column : column + _row_bytes(part)]
            pools.append((part, columns.view(part.dtype).unflatten(1, part.shape[1:])))
            column += _row_bytes(part)

        hosts, staged, runs = [], [], list[list[int]]()
        for row, (move, spans) in enumerate(located):
            pieces, place = (move.data, *move.rest), row * layout.stride
            if (given := sum(map(len, pieces))) != layout.payload:
                raise ValueError(f"a {move.component} block has {layout.payload} bytes, not {given}")
            if spans is None:
                place += HEADER_BYTES
                for piece in filter(len, pieces):
                    hosts.append(torch.frombuffer(piece, dtype=torch.uint8))
                    staged.append(ring[place : (place := place + len(piece))])
            for start, stop in spans or ():
                if runs and runs[-1][1] == start:
                    runs[-1][1] = stop
                else:
                    runs.append([start, stop])
        if runs:  # The pinned blocks are sorted last.
            lengths = [stop - start for start, stop in runs]
            hosts += [torch.from_numpy(self._pinned.memory[start:stop]) for start, stop in runs]
            staged += ring[size - sum(lengths) :].split_with_sizes(lengths)
        return _Batch(segments, slots, pools, hosts, staged)

    def _claim(self, size: int) -> slice:
        count = -(-size // self._segment_bytes)
        first = self._next_segment if self._next_segment + count <= _SEGMENTS else 0
        self._next_segment = first + count
        return slice(first, first + count)

    def _use_pools(self, batch: _Batch, *, gather: bool) -> None:
        compute, slots = self._compute, self._slots[: len(batch.slots)]
        self._await(batch.segments, compute)
        slots.copy_(torch.from_numpy(np.array(batch.slots, np.int64)), non_blocking=True)
        for pool, staged in batch.pools:
            # Both work in place on any strides, with no scratch.
            if gather:
                torch.ops.aten.index.Tensor_out(pool, [slots], out=staged)
            else:
                pool.index_copy_(0, slots, staged)
        self._release(batch.segments, compute)

    def _cross_bus(self, segments: slice, sources: list[torch.Tensor], targets: list[torch.Tensor]) -> Copy:
        self._await(segments, self._bus)
        with self._api.stream(self._bus):
            torch._foreach_copy_(targets, sources, non_blocking=True)
        return _Copy(self._release(segments, self._bus))

    def _await(self, segments: slice, stream: Any) -> None:
        for event in {id(event): event for event in self._released[segments]}.values():
            event.wait(stream)

    def _release(self, segments: slice, stream: Any) -> Any:
        event = self._mark(stream)
        self._released[segments] = [event] * (segments.stop - segments.start)
        return event

    def _mark(self, stream: Any) -> Any:
        event = self._api.Event()
        event.record(stream)
        return event


def _layout(parts: Sequence[torch.Tensor], pinned: PinnedBlocks) -> _Layout:
    parts = [part for part in parts if _row_bytes(part)]
    payload = sum(map(_row_bytes, parts))
    word = _WORDS[math.gcd(max(_WORDS), *map(_alignment, parts))]
    return _Layout([part.view(word) for part in parts], payload, pinned.padded(HEADER_BYTES + payload))


def _alignment(part: torch.Tensor) -> int:
    return math.gcd(part.shape[-1], int(part.storage_offset()), *part.stride()[:-1]) * part.element_size()


def _row_bytes(part: torch.Tensor) -> int:
    return math.prod(part.shape[1:]) * part.element_size()
