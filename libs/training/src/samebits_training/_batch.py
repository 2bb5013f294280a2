"""A batch of sequences, packed one token to a row and without padding, as the engine's kernels take it."""

from collections.abc import Callable, Sequence

import torch

from samebits_engine.modeling import ModelConfig
from samebits_row_kernels import PAGE_TOKENS

from ._backend import Backend
from ._ngram_tables import NgramTables

_MOST_PADDING = 1.25
"""Sequences share a padded tensor in the backward pass if the longest is at most this many times the shortest."""


class Batch:
    def __init__(
        self, sequences: Sequence[torch.Tensor], config: ModelConfig, tables: NgramTables | None, backend: Backend
    ) -> None:
        """`sequences` are token ids, and none is empty. They are on the CPU, which must be torch's default device."""
        self.backend, self.sequences = backend, len(sequences)
        kernels, lengths = backend.kernels, torch.tensor([len(each) for each in sequences])
        self.tokens = self._ints(torch.cat(list(sequences)))
        self.positions = self._ints(torch.cat([torch.arange(len(each)) for each in sequences]))
        looked_up = tables.look_up(sequences) if tables else {}
        self.ngram_rows = {layer: rows.to(backend.device, backend.operand) for layer, rows in looked_up.items()}

        rope = config.rope
        self.angles = kernels.rotary_angles(self.positions, rope.frequencies().to(backend.device), scale=rope.scale)

        # Each sequence starts at position 0, with a state of its own and with consecutive pages.
        starts, first_pages = _starts(lengths), _starts(page_counts := -(-lengths // PAGE_TOKENS))
        self.pages = int(first_pages[-1])
        table = (first_pages[:-1, None] + torch.arange(int(page_counts.max()))).clamp(max=self.pages - 1)
        rows, zeros, slots = map(self._ints, (starts, torch.zeros_like(lengths), torch.arange(len(lengths))))
        self.paged = kernels.paged_batch(rows, zeros, self._ints(table))
        self.recurrent = kernels.state_batch(rows, slots, torch.full_like(self.tokens, -1), zeros, slots)

        padded, real = _pad_by_length(starts[:-1], lengths)
        self._padded, self._real = [each.to(backend.device) for each in padded], real.to(backend.device)

    def by_sequence(self, causal: Callable[..., torch.Tensor], *packed: torch.Tensor) -> torch.Tensor:
        """Apply a function of [sequences, tokens, ...] to packed rows. Padding follows each sequence, unseen by it."""
        results = [
            causal(*(each.index_select(0, rows.flatten()).unflatten(0, rows.shape) for each in packed)).flatten(0, 1)
            for rows in self._padded
        ]
        return torch.cat(results).index_select(0, self._real)

    def empty_cache(self, k: torch.Tensor) -> torch.Tensor:
        """KV pages for keys of [rows, heads, size]."""
        return k.new_empty((2, k.shape[1], self.pages, PAGE_TOKENS * k.shape[2]), dtype=torch.bfloat16)

    def _ints(self, values: torch.Tensor) -> torch.Tensor:
        return values.to(self.backend.device, torch.int32)


def _starts(lengths: torch.Tensor) -> torch.Tensor:
    return torch.nn.functional.pad(lengths.cumsum(0), (1, 0))


def _pad_by_length(starts: torch.Tensor, lengths: torch.Tensor) -> tuple[list[torch.Tensor], torch.Tensor]:
    """For each group of sequences, their rows as [sequences, longest]. And where each row is among all of those."""
    ordered, padded, place = lengths.argsort(descending=True, stable=True), [], 0
    places = torch.empty_like(lengths)
    while len(ordered):
        longest = int(lengths[ordered[0]])
        group, ordered = ordered.tensor_split([int((lengths[ordered] * _MOST_PADDING >= longest).sum())])
        padded.append(starts[group, None] + torch.arange(longest).minimum(lengths[group, None] - 1))
        places[group] = place + longest * torch.arange(len(group))
        place += longest * len(group)
    return padded, torch.arange(int(lengths.sum())) + (places - starts).repeat_interleave(lengths)
