"""Sampling on a GPU. A tile of rows takes one table, one upload of token masks if it has any, one graph and one fetch.

Each running slot's logit bias and token counts stay on the GPU. They are written when its sequence first samples, and
after that the table carries only the tokens that are new.
"""

import functools
import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import attrs
import numpy as np
import torch
from numpy.typing import ArrayLike, NDArray

from samebits_row_kernels.triton import pack_sampler, sample_and_score
from samebits_row_kernels.triton_primitives import cdiv

from ..._api.events import Token
from ..._backend import PoolSizes, SamplingInput, ScheduledChunk
from ..._layers.device import Device
from ..._layers.kernels import Kernels
from ..._models.config import ModelConfig
from ..._models.transformer import Transformer
from ..sampler import Row, Sampler, reports_processed, row_sampler
from . import sampling_rows
from .device import CudaDevice
from .sampling_rows import ROW, TASK_COLUMNS

_COLUMNS, _PLANES, _MOST_NEW = sampling_rows.COLUMNS.value, sampling_rows.PLANES.value, sampling_rows.MOST_NEW.value
_MOST_DRAFTS = 32  # The MTP module's drafts follow those that were accepted.
_GRAPH_TOP = 20  # The `top_logprobs` that a graph has room for, which is OpenAI's limit. More run eagerly.
_MOST_RESULTS = 1 << 21  # A tile is halved if it would list more tokens than this, which take 32 MiB.
_ENTRIES = 1 << 16  # Prompts and biases are uploaded this many tokens at a time.
_SAMPLE, _NO_MASK, _REWRITE = -1, -1, 2
_NO_SAMPLER, _NO_PROCESSING = (0,) * 6, (0.0, 1.0, 0.0, 0.0)


@attrs.define(kw_only=True)
class _Sequence:
    """What the host keeps for a running slot."""

    sampler: tuple[int, ...]
    processing: tuple[float, float, float, float]
    """Whether it has a logit bias, and its repetition, frequency and presence penalties."""
    truncates: bool
    """Top-k or top-p applies."""
    rewrites: bool
    """It reports processed log-probabilities."""
    penalized: bool
    counted: int = 0
    """How many of its output tokens are in the GPU's counts."""


class CudaSampler(Sampler):
    _device: CudaDevice
    tile_rows = 256
    """Up to about here, an H100 takes no longer to multiply by the LM head than to read it."""

    def __init__(self, model: Transformer, device: Device, pools: PoolSizes) -> None:
        super().__init__(model, device, pools)
        rows = self.tile_rows = min(self.tile_rows, device.bucket(pools.step_tokens))
        vocabulary = model.config.vocab_size
        self._sequences: dict[int, _Sequence] = {}
        self._slots = device.zeros((pools.running, _PLANES, vocabulary), torch.int32)
        self._hidden = device.zeros((rows, model.config.hidden_size), device.operand)
        self._logits, self._processed = device.zeros((rows, vocabulary)), device.zeros((rows, vocabulary))
        self._results = device.zeros(((1 + _GRAPH_TOP) * 2 * rows,), torch.float64)
        self._table = device.table(rows * (_COLUMNS + _MOST_NEW + _MOST_DRAFTS))
        """A `ROW` for each row of the graph, and then the rows' recent tokens."""
        self._masks = device.table(rows, cdiv(vocabulary, 32))
        self._planes, self._entries = device.table(_PLANES * rows), device.table(_ENTRIES, 3)
        self._graphs, self._adapted_graphs = self._record(adapted=False), self._record(adapted=True)

    def _record(self, *, adapted: bool) -> dict[tuple[int, bool, bool], Callable[[], None]]:
        """By rows, `truncate` and `rewrite`, so that a tile pays only for the passes that one of its rows needs."""
        return {
            (size, truncate, rewrite): self._device.record(
                functools.partial(self._run, self._graph_results(size), truncate, rewrite, adapted)
            )
            for size in sorted({self._padded(count) for count in range(1, self.tile_rows + 1)}, reverse=True)
            for truncate, rewrite in itertools.product((True, False), repeat=2)
        }

    @classmethod
    def slot_bytes(cls, config: ModelConfig) -> int:
        return int(_PLANES * config.vocab_size * torch.int32.itemsize)

    def begin(self, slot: int) -> None:
        self._sequences.pop(slot, None)

    def warm_up(self) -> None:
        if not self._device.warms_up:
            return
        self._run_on_padding(self._graphs.values())
        sampling_rows.clear_planes(self._device.zeros((1, *self._slots.shape[1:]), torch.int32), self._table.device[:1])
        self._add([_entries(0, [0], 0)])

    def warm_up_adapted(self) -> None:
        if self._device.warms_up:
            self._run_on_padding(self._adapted_graphs.values())

    def _run_on_padding(self, graphs: Iterable[Callable[[], None]]) -> None:
        """A table of zeros is all padding, and changes no state."""
        self._table.host[:] = 0
        self._device.send(self._table)
        for graph in graphs:
            graph()

    def _launch_tile(
        self, rows: Sequence[Row], chunks: Sequence[ScheduledChunk], hidden: torch.Tensor
    ) -> Iterator[Token]:
        if hidden.dtype != torch.float32 or hidden.stride(1) != 1:
            raise ValueError(f"hidden states must be FP32 with contiguous rows, not {hidden.dtype}, {hidden.stride()}")
        device, size, top = self._device, self._padded(len(rows)), max(row.top for row in rows)
        if top * size > _MOST_RESULTS and size > self._padded(1):
            halves = rows[: len(rows) // 2], rows[len(rows) // 2 :]
            return itertools.chain(*(self._launch_tile(half, chunks, hidden) for half in halves))
        samples = {chunks[row.chunk].slot: row.wanted for row in rows if isinstance(row.wanted, SamplingInput)}
        self._catch_up(samples)
        self._send_rows(rows, chunks, hidden, size)
        truncate = any(self._sequences[slot].truncates for slot in samples)
        rewrite = any(self._sequences[slot].rewrites for slot in samples)
        adapted = self._send_adapters(rows, chunks)
        if top <= _GRAPH_TOP:
            results = self._graph_results(size)
            (self._adapted_graphs if adapted else self._graphs)[size, truncate, rewrite]()
        else:
            results = device.zeros((1 + top, 2, size), torch.float64)
            self._run(results, truncate, rewrite, adapted, device.kernels)
        return _tokens(rows, device.fetch(results[: 1 + top]))

    def _padded(self, rows: int) -> int:
        return min(self._device.bucket(rows), self.tile_rows)

    def _graph_results(self, rows: int) -> torch.Tensor:
        return self._results[: (1 + _GRAPH_TOP) * 2 * rows].view(-1, 2, rows)

    def _run(self, results: torch.Tensor, truncate: bool, rewrite: bool, adapted: bool, kernels: Kernels) -> None:
        rows, table = results.shape[2], self._table.device
        hidden, logits, processed = self._hidden[:rows], self._logits[:rows], self._processed[:rows]
        sampling_rows.load_rows(table, self._slots, hidden)
        self._lm_head(hidden, logits, adapted, kernels)
        sampling_rows.process_logits(table, self._slots, self._masks.device, logits, processed)
        tasks = table[: rows * _COLUMNS].view(rows, _COLUMNS)[:, :TASK_COLUMNS]
        sample_and_score(logits, tasks, results, processed=processed, truncate=truncate, rewrite=rewrite)
        sampling_rows.keep_tokens(table, results[0, 0], self.sampled_tokens)

    def _catch_up(self, samples: dict[int, SamplingInput]) -> None:
        """Write the slots of new sequences, and count the output of any that is too far behind for the table."""
        cleared, entries = list[int](), list[NDArray[np.int32]]()
        for slot, sample in samples.items():
            counts, bias = (slot * _PLANES + plane.value for plane in (sampling_rows.COUNTS, sampling_rows.BIAS))
            if (seq := self._sequences.get(slot)) is None:
                seq = self._sequences[slot] = _new_sequence(sample)
                if amounts := sample.sampling.logit_bias:
                    cleared.append(bias)
                    entries.append(_entries(bias, [*amounts], np.array([*amounts.values()], np.float32).view(np.int32)))
                if seq.penalized:
                    cleared.append(counts)
                if sample.sampling.repetition_penalty != 1:
                    entries.append(_entries(counts, [*set(sample.prompt)], sampling_rows.IN_PROMPT.value))
            if seq.penalized and len(sample.output) - seq.counted > _MOST_NEW:
                entries.append(_entries(counts, sample.output[seq.counted :], sampling_rows.IN_OUTPUT.value))
                seq.counted = len(sample.output)
        if cleared:
            self._planes.host[: len(cleared)] = cleared
            self._device.send(self._planes, slice(len(cleared)))
            sampling_rows.clear_planes(self._slots, self._planes.device[: len(cleared)])
        if entries:
            self._add(entries)

    def _add(self, entries: Sequence[NDArray[np.int32]]) -> None:
        joined = np.concatenate(entries)
        for first in range(0, len(joined), _ENTRIES):
            piece = joined[first : first + _ENTRIES]
            self._entries.host[: len(piece)] = piece
            self._device.send(self._entries, slice(len(piece)))
            sampling_rows.add_to_planes(self._slots, self._entries.device[: len(piece)])

    def _send_rows(
        self, rows: Sequence[Row], chunks: Sequence[ScheduledChunk], hidden: torch.Tensor, size: int
    ) -> None:
        host, end, words = self._table.host, size * _COLUMNS, self._masks.host.shape[1]
        address, row_bytes = hidden.data_ptr(), hidden.stride(0) * hidden.itemsize
        packed, recent, masks = list[bytes](), list[int](), list[NDArray[np.int32]]()
        for index, number, top, wanted in rows:
            own = address + number * row_bytes
            if not isinstance(wanted, SamplingInput):
                packed.append(
                    ROW.pack(*_NO_SAMPLER, 0, wanted, 1 + top, 0, own, 0, 0, _NO_MASK, 0, 0, 0, *_NO_PROCESSING)
                )
                continue
            chunk, first, mask = chunks[index], end + len(recent), _NO_MASK
            seq, new, drafts = self._sequences[chunk.slot], 0, 0
            if seq.penalized:
                new, drafts = len(wanted.output) - seq.counted, len(wanted.drafts)
                recent += [*wanted.output[seq.counted :], *wanted.drafts]
                seq.counted += new
            if wanted.allowed is not None:
                mask = len(masks)
                masks.append(wanted.allowed[:words])
            processed = mask != _NO_MASK or seq.processing != _NO_PROCESSING
            task = *seq.sampler, wanted.position, _SAMPLE, 1 + top, _REWRITE if seq.rewrites else processed
            packed.append(ROW.pack(*task, own, chunk.slot, not chunk.verify, mask, first, new, drafts, *seq.processing))
        host[:end] = np.frombuffer(b"".join(packed).ljust(size * ROW.size, b"\0"), np.int32)
        host[end : end + len(recent)] = recent
        self._device.send(self._table, slice(end + len(recent)))
        if masks:
            np.concatenate(masks, out=self._masks.host[: len(masks)].reshape(-1))
            self._device.send(self._masks, slice(len(masks)))


def _new_sequence(sample: SamplingInput) -> _Sequence:
    sampling = sample.sampling
    penalties = sampling.repetition_penalty, sampling.frequency_penalty, sampling.presence_penalty
    return _Sequence(
        sampler=pack_sampler(row_sampler(sample, position=0)),  # The position is the counter of each row.
        processing=(bool(sampling.logit_bias), *penalties),
        truncates=sampling.temperature > 0 and (sampling.top_k > 0 or sampling.top_p < 1),
        rewrites=reports_processed(sample),
        penalized=penalties != _NO_PROCESSING[1:],
    )


def _entries(plane: int, tokens: Sequence[int], amounts: ArrayLike) -> NDArray[np.int32]:
    entries = np.empty((len(tokens), 3), np.int32)
    entries[:, 0], entries[:, 1], entries[:, 2] = plane, tokens, amounts
    return entries


def _tokens(rows: Sequence[Row], wait: Callable[[], list[Any]]) -> Iterator[Token]:
    (tokens, logprobs), *likeliest = wait()
    for index, row in enumerate(rows):
        top = tuple((int(ids[index]), values[index]) for ids, values in likeliest[: row.top])
        yield Token(int(tokens[index]), logprobs[index], top)
