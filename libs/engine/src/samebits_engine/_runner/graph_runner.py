"""Runs a step's chunks through the layers as one recorded graph: a CUDA graph, or its equivalent on a CPU.

A graph is recorded for each shape of batch. It reads the batch from tables at fixed addresses, so a decode step only
fills those in and replays it. Where the device rounds shapes up, the sequences that pad a batch are empty, and the
rows that pad it belong to no sequence.
"""

import collections
import functools
from collections.abc import Callable, Sequence

import torch

from samebits_row_kernels import PAGE_TOKENS

from .._backend import PoolSizes, ScheduledChunk
from .._layers.device import Device
from .._layers.forward_batch import Buffers, ForwardBatch
from .._layers.kernels import Kernels
from .._models.config import ModelConfig
from .state_pool import StatePool

_GRAPHS_KEPT = 96
_NARROWEST_TABLE = 16

Pass = Callable[[ForwardBatch], torch.Tensor]


class GraphRunner:
    def __init__(
        self, config: ModelConfig, pools: PoolSizes, states: StatePool, sampled_tokens: torch.Tensor, device: Device
    ) -> None:
        self._states, self._sampled_tokens, self._device = states, sampled_tokens, device
        rows, sequences = device.bucket(pools.step_tokens), device.bucket(pools.running)
        self._buffers = Buffers(device, rows)
        self.residual, self.previous = (
            self._buffers.get(name, rows, config.hidden_size) for name in ("residual", "previous")
        )
        self._by_row = device.table(3, rows)
        """Tokens, positions and snapshot slots."""
        self._by_sequence = device.table(4, sequences + 1)
        """First rows, first positions, rows of the state pool, and running slots."""
        self._pages = device.table(sequences, -(-config.rope.max_positions // PAGE_TOKENS))
        self._graphs = collections.OrderedDict[tuple[Pass, int, int, int], Callable[[], torch.Tensor]]()
        self._shape = 0, 0, 0

    def load(self, chunks: Sequence[ScheduledChunk]) -> None:
        """Make these chunks the batch on which passes run."""
        rows, widest = self._fill_tables(chunks)
        device = self._device
        device.send(self._by_row)
        device.send(self._by_sequence)
        device.send(self._pages, slice(len(chunks)), slice(widest))
        if following := [index for index, chunk in enumerate(chunks) if chunk.follows_sample]:
            slots, first_rows = [chunks[index].slot for index in following], self._by_sequence.host[0, following]
            device.copy(self._sampled_tokens, slots, self._by_row.device[0], first_rows.tolist())

        width = 1 << (max(widest, _NARROWEST_TABLE) - 1).bit_length()
        self._shape = device.bucket(rows), device.bucket(len(chunks)), width

    def run(self, compute: Pass) -> torch.Tensor:
        """A row for each token of the batch, valid until the same pass runs again."""
        key = compute, *self._shape
        replay = self._graphs.pop(key, None) or self._device.record(functools.partial(self._launch, *key))
        self._graphs[key] = replay
        if len(self._graphs) > _GRAPHS_KEPT:
            self._graphs.popitem(last=False)
        return replay()

    def _fill_tables(self, chunks: Sequence[ScheduledChunk]) -> tuple[int, int]:
        """Returns the number of rows, and the most pages that a sequence has."""
        tokens, positions, snapshots = self._by_row.host
        starts, first_positions, slots, running = self._by_sequence.host
        rows = widest = 0
        snapshots[:] = -1
        for index, chunk in enumerate(chunks):
            first, rows = rows, rows + len(chunk.tokens)
            end = chunk.start + len(chunk.tokens)
            pages = -(-end // PAGE_TOKENS)
            widest = max(widest, pages)
            tokens[first:rows] = chunk.tokens
            positions[first:rows] = range(chunk.start, end)
            for row, place in self._states.intermediate_states(chunk):
                snapshots[first:rows][row] = place
            starts[index], first_positions[index], slots[index] = first, chunk.start, self._states.row_of(chunk.slot)
            running[index] = chunk.slot
            self._pages.host[index, :pages] = chunk.pages[:pages]
        starts[len(chunks) :] = rows
        return rows, widest

    def _launch(self, compute: Pass, rows: int, sequences: int, width: int, kernels: Kernels) -> torch.Tensor:
        tokens, positions, snapshots = self._by_row.device[:, :rows]
        starts = self._by_sequence.device[0, : sequences + 1]
        first_positions, slots, running = self._by_sequence.device[1:, :sequences]
        batch = ForwardBatch(
            tokens=tokens,
            positions=positions,
            live=starts[-1:],
            residual=self.residual[:rows],
            previous=self.previous[:rows],
            paged=kernels.paged_batch(starts, first_positions, self._pages.device[:sequences, :width]),
            recurrent=kernels.state_batch(starts, slots, snapshots, first_positions, running),
            buffers=self._buffers,
            kernels=kernels,
        )
        return compute(batch)
