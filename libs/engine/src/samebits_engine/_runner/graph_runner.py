"""Runs a step's chunks through the layers as one recorded graph: a CUDA graph, or its equivalent on a CPU.

A graph is recorded for each shape of batch. It reads the batch from tables at fixed addresses, so a decode step only
fills those in and replays it. Where the device rounds shapes up, the sequences that pad a batch are empty, and the
rows that pad it belong to no sequence. A batch in which some row has an adapter has graphs of its own.
"""

import abc
import functools
from collections.abc import Callable, Sequence
from typing import NamedTuple

import attrs
import numpy as np
import torch

from .._backend import PoolSizes, ScheduledChunk
from .._layers.device import Device
from .._layers.forward_batch import Buffers, ForwardBatch
from .._layers.kernels import Kernels
from .._models.config import ModelConfig
from .context_attention import ContextAttention
from .image_tables import ImageTables
from .page_tables import PageTables
from .state_pool import StatePool

Pass = Callable[[ForwardBatch], torch.Tensor]


@attrs.frozen
class Adapted:
    """A pass that applies each row's adapter."""

    compute: Pass

    def __call__(self, batch: ForwardBatch) -> torch.Tensor:
        return self.compute(batch)


class Shape(NamedTuple):
    rows: int
    sequences: int
    pages: int
    """The width of the page table."""


class GraphRunner(abc.ABC):
    def __init__(
        self,
        config: ModelConfig,
        pools: PoolSizes,
        states: StatePool,
        sampled_tokens: torch.Tensor,
        device: Device,
        mrope_section: tuple[int, int, int] | None = None,
        context: ContextAttention | None = None,
    ) -> None:
        """With `mrope_section`, chunks may hold images."""
        self._states, self._sampled_tokens, self._device = states, sampled_tokens, device
        rows = device.bucket(pools.step_tokens)
        self.buffers = Buffers(device, rows)
        self.residual, self.previous = (
            self.buffers.get(name, rows, config.residual_size) for name in ("residual", "previous")
        )
        self._by_row = device.table(4, rows)
        """Tokens, positions, snapshot slots and adapter slots."""
        self._by_sequence = device.table(4, pools.running + 1)
        """First rows, first positions, rows of the state pool, and running slots."""
        self._context, local_pages = context, context.local_pages if context else np.asarray
        self.pages = PageTables(pools.running, config.rope.max_positions, device, local_pages)
        self._images = mrope_section and ImageTables(mrope_section, rows, config.hidden_size, device)
        self._graphs: dict[tuple[Pass, Shape], Callable[[], torch.Tensor]] = {}
        self._shape = Shape(0, 0, 0)

    @property
    def tokens(self) -> torch.Tensor:
        """On the device, for each row of the batch that is loaded."""
        return self._by_row.device[0]

    def warm_up(self, compute: Pass, most_rows: int) -> None:  # noqa: B027 (a CPU records a graph in no time)
        """Prepare a pass for every batch of up to `most_rows`."""

    def forget_adapted(self) -> None:
        """Drop the graphs with adapters."""
        self._graphs = {key: graph for key, graph in self._graphs.items() if not isinstance(key[0], Adapted)}

    def load(self, chunks: Sequence[ScheduledChunk]) -> None:
        """Make these chunks the batch on which passes run."""
        device, rows = self._device, self._fill_tables(chunks)
        device.send(self._by_row)
        device.send(self._by_sequence)
        self.pages.load(chunks)
        if self._context:
            self._context.load(chunks)
        if self._images:
            self._images.load(chunks, self._by_row.host[1])
        if following := [index for index, chunk in enumerate(chunks) if chunk.follows_sample]:
            slots, first_rows = [chunks[index].slot for index in following], self._by_sequence.host[0, following]
            device.copy(self._sampled_tokens, slots, self._by_row.device[0], first_rows.tolist())
        self._shape = self._shape_of(chunks, rows)

    @abc.abstractmethod
    def run(self, compute: Pass) -> torch.Tensor:
        """A row for each token of the batch, valid until the same pass runs again."""

    @abc.abstractmethod
    def _shape_of(self, chunks: Sequence[ScheduledChunk], rows: int) -> Shape: ...

    def _fill_tables(self, chunks: Sequence[ScheduledChunk]) -> int:
        """Returns the number of rows."""
        tokens, positions, snapshots, adapters = self._by_row.host
        starts, first_positions, slots, running = self._by_sequence.host
        count, rows = len(chunks), 0
        snapshots[:] = adapters[:] = -1
        for index, chunk in enumerate(chunks):
            first, rows = rows, rows + len(chunk.tokens)
            starts[index] = first
            tokens[first:rows] = chunk.tokens
            if chunk.adapter is not None:
                adapters[first:rows] = chunk.adapter
            for row, place in self._states.intermediate_states(chunk):
                snapshots[first:rows][row] = place
        starts[count:] = rows
        first_positions[:count] = [chunk.start for chunk in chunks]
        slots[:count] = [self._states.row_of(chunk.slot) for chunk in chunks]
        running[:count] = [chunk.slot for chunk in chunks]
        positions[:rows] = np.arange(rows) + (first_positions - starts).repeat(np.diff(starts, append=rows))
        return rows

    def _record(self, compute: Pass, shape: Shape) -> Callable[[], torch.Tensor]:
        return self._device.record(functools.partial(self._launch, compute, shape))

    def _launch(self, compute: Pass, shape: Shape, kernels: Kernels) -> torch.Tensor:
        rows, sequences, width = shape
        tokens, positions, snapshots, adapters = self._by_row.device[:, :rows]
        starts = self._by_sequence.device[0, : sequences + 1]
        first_positions, slots, running = self._by_sequence.device[1:, :sequences]
        batch = ForwardBatch(
            tokens=tokens,
            positions=positions,
            live=starts[-1:],
            residual=self.residual[:rows],
            previous=self.previous[:rows],
            paged=kernels.paged_batch(starts, first_positions, self.pages.in_batch_order[:sequences, :width]),
            recurrent=kernels.state_batch(starts, slots, snapshots, first_positions, running),
            buffers=self.buffers,
            kernels=kernels,
            adapters=adapters if isinstance(compute, Adapted) else None,
            images=self._images.batch(rows) if self._images else None,
            context_parallel=self._context,
        )
        return compute(batch)
