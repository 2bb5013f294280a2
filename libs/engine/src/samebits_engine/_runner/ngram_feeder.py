"""Reads the rows of the n-gram tables for a step, and keeps each state's recent tokens.

The tables are mapped on the host, so this runs before the step's graph, which finds the rows at a fixed address. The
first n-grams of a chunk reach back into its state, and with async scheduling its token may just be being sampled. Both
are on the device, so the host waits for the step before. Meanwhile it reads the rows for all other n-grams.
"""

from collections.abc import Sequence

import numpy as np
import torch
from numpy.typing import NDArray

from .._backend import ScheduledChunk
from .._layers.device import Device
from .._layers.ngram_embedding import NgramEmbedding
from .state_pool import StatePool


class NgramFeeder:
    """For one layer's embedding. `tokens` is where the device has a step's tokens, once the step is loaded."""

    def __init__(self, embedding: NgramEmbedding, tokens: torch.Tensor, states: StatePool, device: Device) -> None:
        self._embedding, self._tokens, self._states, self._device = embedding, tokens, states, device
        self._hash, self._recent = embedding.config.hash, embedding.config.hash.length - 1
        self._looked_up = device.table(len(tokens), embedding.config.size)
        embedding.looked_up = self._looked_up.device.view(torch.float32)
        self._before = device.zeros((len(tokens), self._recent))
        self._after = device.table(len(tokens), self._recent)
        """The recent tokens before each chunk, and after each row."""

    def feed(self, chunks: Sequence[ScheduledChunk]) -> None:
        device, recent, in_pool = self._device, self._recent, self._embedding.recent_tokens
        lengths = np.array([len(chunk.tokens) for chunk in chunks])
        running = [self._states.row_of(chunk.slot) for chunk in chunks]
        firsts, rows = lengths.cumsum() - lengths, int(lengths.sum())
        device.copy(in_pool, running, self._before)
        before, tokens = device.fetch(self._before[: len(chunks)]), device.fetch(self._tokens[:rows])

        # All chunks in one line, each after a gap for its recent tokens. An n-gram is read backwards from its place.
        chunk_of = np.arange(len(chunks)).repeat(lengths)
        places, line = np.arange(rows) + (chunk_of + 1) * recent, np.zeros(rows + len(chunks) * recent, np.int64)
        windows, early = places[:, None] - np.arange(recent + 1), np.arange(rows) - firsts[chunk_of] >= recent
        if early.any():
            line[places] = np.concatenate([chunk.tokens for chunk in chunks])
            self._look_up(early, line[windows[early]])
        line[places], line[windows[firsts, 1:]] = tokens(), np.array(before(), np.int64) - 1
        self._look_up(~early, line[windows[~early]])
        device.send(self._looked_up, slice(rows))

        self._after.host[:rows].view(np.float32)[...] = line[windows[:, :recent]] + 1
        device.send(self._after, slice(rows))
        kept = [
            (first + row, place)
            for first, chunk, own in zip(firsts.tolist(), chunks, running, strict=True)
            for row, place in [*self._states.intermediate_states(chunk), (len(chunk.tokens) - 1, own)]
        ]
        after = self._after.device.view(torch.float32)
        device.copy(after, [row for row, _ in kept], in_pool, [place for _, place in kept])

    def _look_up(self, wanted: NDArray[np.bool_], ngrams: NDArray[np.int64]) -> None:
        values = self._embedding.table.mapped.read(self._hash.rows(ngrams).ravel())
        self._looked_up.host[: len(wanted)].view(np.float32)[wanted] = values.reshape(len(ngrams), -1)
