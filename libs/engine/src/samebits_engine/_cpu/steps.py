"""Runs a step's spans through the layers as one recorded graph.

A graph is recorded for each shape of batch. It reads the batch from tables at fixed addresses, so a decode step only
fills those in and replays it.
"""

import collections
from collections.abc import Sequence

import numpy as np
import torch
from numpy.typing import NDArray

from samebits_gdn_kernels import StateBatch
from samebits_row_kernels import PAGE_TOKENS, Graph, PagedBatch, Team, allocate

from .._backend import Pools, Span
from .._model import Buffers, Decoder, Step

_GRAPHS_KEPT = 48
_NARROWEST_TABLE = 16


class Steps:
    def __init__(self, decoder: Decoder, pools: Pools, kv: torch.Tensor, states: torch.Tensor, team: Team) -> None:
        self._decoder, self._kv, self._states, self._team = decoder, kv, states, team
        self._first_snapshot = pools.running
        self._buffers = Buffers(pools.step_tokens)
        self._tokens, self._positions, self._snapshots = np.zeros((3, pools.step_tokens), np.int32)
        self._starts, self._first_positions, self._slots = np.zeros((3, pools.running + 1), np.int32)
        self._pages = allocate((pools.running, -(-decoder.config.context // PAGE_TOKENS)), torch.int32).numpy()
        self._graphs = collections.OrderedDict[tuple[int, int, int], tuple[Graph, NDArray[np.float32]]]()

    def run(self, spans: Sequence[Span]) -> NDArray[np.float32]:
        """The hidden state of every row, valid until the next call."""
        rows, widest = 0, _NARROWEST_TABLE
        for index, span in enumerate(spans):
            first, rows = rows, rows + len(span.tokens)
            end = span.start + len(span.tokens)
            pages = -(-end // PAGE_TOKENS)
            widest = max(widest, pages)
            self._tokens[first:rows] = span.tokens
            self._positions[first:rows] = range(span.start, end)
            self._snapshots[first:rows] = -1
            for position, slot in span.snapshots:
                self._snapshots[first:rows][position - 1 - span.start] = self._first_snapshot + slot
            self._starts[index + 1], self._first_positions[index], self._slots[index] = rows, span.start, span.slot
            self._pages[index, :pages] = span.pages[:pages]

        shape = rows, len(spans), 1 << (widest - 1).bit_length()
        graph, hidden = self._graphs[shape] = self._graphs.pop(shape, None) or self._record(*shape)
        if len(self._graphs) > _GRAPHS_KEPT:
            self._graphs.popitem(last=False)
        graph.replay()
        return hidden

    def _record(self, rows: int, sequences: int, width: int) -> tuple[Graph, NDArray[np.float32]]:
        table = torch.from_numpy
        starts = table(self._starts[: sequences + 1])
        step = Step(
            tokens=table(self._tokens[:rows]),
            positions=table(self._positions[:rows]),
            paged=PagedBatch(starts, table(self._first_positions[:sequences]), table(self._pages[:sequences, :width])),
            recurrent=StateBatch(starts, table(self._slots[:sequences]), table(self._snapshots[:rows])),
            kv=self._kv,
            states=self._states,
            buffers=self._buffers,
            on=Graph(self._team),
        )
        return step.on, self._decoder.hidden_states(step).numpy()
