"""Runs a step's spans through the layers as one recorded graph.

A graph is recorded for each shape of batch. It reads the batch from tables at fixed addresses, so a decode step only
fills those in and replays it. Where the device rounds shapes up, the sequences that pad a batch are empty, and the
rows that pad it belong to no sequence.
"""

import collections
import functools
from collections.abc import Callable, Sequence

import torch

from samebits_row_kernels import PAGE_TOKENS

from .._backend import Pools, Span
from .._model import Buffers, Decoder, Device, Kernels, Step

_GRAPHS_KEPT = 48
_NARROWEST_TABLE = 16


class Steps:
    def __init__(self, decoder: Decoder, pools: Pools, kv: torch.Tensor, states: torch.Tensor, device: Device) -> None:
        self._decoder, self._kv, self._states, self._device = decoder, kv, states, device
        self._first_snapshot = pools.running
        rows, sequences = device.bucket(pools.step_tokens), device.bucket(pools.running)
        self._buffers = Buffers(device, rows)
        self._by_row = device.table(3, rows)
        """Tokens, positions and snapshot slots."""
        self._by_sequence = device.table(3, sequences + 1)
        """First rows, first positions and running slots."""
        self._pages = device.table(sequences, -(-decoder.config.context // PAGE_TOKENS))
        self._graphs = collections.OrderedDict[tuple[int, int, int], Callable[[], torch.Tensor]]()

    def run(self, spans: Sequence[Span]) -> torch.Tensor:
        """The hidden state of every row, valid until the next call."""
        rows, widest = self._tabulate(spans)
        device = self._device
        device.send(self._by_row)
        device.send(self._by_sequence)
        device.send(self._pages, slice(len(spans)), slice(widest))

        width = 1 << (max(widest, _NARROWEST_TABLE) - 1).bit_length()
        shape = device.bucket(rows), device.bucket(len(spans)), width
        replay = self._graphs.pop(shape, None) or device.record(functools.partial(self._hidden_states, *shape))
        self._graphs[shape] = replay
        if len(self._graphs) > _GRAPHS_KEPT:
            self._graphs.popitem(last=False)
        return replay()

    def _tabulate(self, spans: Sequence[Span]) -> tuple[int, int]:
        """Returns the number of rows, and the most pages that a sequence has."""
        tokens, positions, snapshots = self._by_row.host
        starts, first_positions, slots = self._by_sequence.host
        rows = widest = 0
        snapshots[:] = -1
        for index, span in enumerate(spans):
            first, rows = rows, rows + len(span.tokens)
            end = span.start + len(span.tokens)
            pages = -(-end // PAGE_TOKENS)
            widest = max(widest, pages)
            tokens[first:rows] = span.tokens
            positions[first:rows] = range(span.start, end)
            for position, slot in span.snapshots:
                snapshots[first:rows][position - 1 - span.start] = self._first_snapshot + slot
            starts[index], first_positions[index], slots[index] = first, span.start, span.slot
            self._pages.host[index, :pages] = span.pages[:pages]
        starts[len(spans) :] = rows
        return rows, widest

    def _hidden_states(self, rows: int, sequences: int, width: int, kernels: Kernels) -> torch.Tensor:
        tokens, positions, snapshots = self._by_row.device[:, :rows]
        starts = self._by_sequence.device[0, : sequences + 1]
        first_positions, slots = self._by_sequence.device[1:, :sequences]
        step = Step(
            tokens=tokens,
            positions=positions,
            paged=kernels.paged_batch(starts, first_positions, self._pages.device[:sequences, :width]),
            recurrent=kernels.state_batch(starts, slots, snapshots, first_positions),
            kv=self._kv,
            states=self._states,
            buffers=self._buffers,
            kernels=kernels,
        )
        return self._decoder.hidden_states(step)
