"""The self-test of attention in parts, which each context-parallel rank runs on its own at start-up.

Such ranks have the fingerprint of a single process, but run other kernels, and the test of invariance only compares
those with themselves. So this compares their bits with `attend`'s, which start-up has compared with float64. It tries
every variant that a step can launch, and so compiles them all.
"""

import itertools

import torch

import samebits_row_kernels.triton as row
from samebits_row_kernels import PAGE_TOKENS, PARTIAL_HEADER

from ..._layers.attention import AttentionConfig
from ..._layers.shard import Shard
from ..self_test import SelfTestError

_FEWEST_ROWS = 16
_LAST_SPLIT_TOKENS = 6  # So that even the fewest rows lie on both sides of a split's start.


def check_context(config: AttentionConfig, shard: Shard, most_rows: int, where: torch.device) -> None:
    """For chunks of up to `most_rows`. Raises `SelfTestError`."""
    # Kernels choose their tiles by the next power of two of the rows.
    row_counts = [_FEWEST_ROWS << power for power in range(((most_rows - 1) // _FEWEST_ROWS).bit_length() + 1)]
    in_group, own = ((each.size(config.num_heads), each.size(config.num_kv_heads)) for each in (shard.attention, shard))
    trial = _Trial(config, *in_group, row_counts[-1], where)
    for skip_first in (False, True) if shard.mtp and shard.is_last_stage else (False,):
        expected = trial.whole(skip_first=skip_first)
        for rows, (heads, kv_heads) in itertools.product(row_counts, dict.fromkeys([in_group, own])):
            got = trial.in_parts(rows, heads, kv_heads, skip_first=skip_first)
            if differing := float((got != expected[-rows:, :heads]).float().mean()):
                raise SelfTestError(
                    f"the kernels attend_splits and merge_partials differ from attend in {differing:.1%} of their "
                    f"results, for {rows} rows of {heads} heads"
                )


class _Trial:
    """The last rows of one sequence of three splits."""

    def __init__(self, config: AttentionConfig, heads: int, kv_heads: int, rows: int, where: torch.device) -> None:
        self._where, generator, size = where, torch.Generator().manual_seed(0), config.head_dim
        *_, self._second, self._third = row.split_starts(row.split_starts(1)[-1] + 1)
        self._tokens = self._third + _LAST_SPLIT_TOKENS
        self._pages = self._ints(list(range(self._tokens // PAGE_TOKENS, -1, -1)))

        def normal(*shape: int) -> torch.Tensor:
            return torch.randn(shape, generator=generator).bfloat16().to(where)

        self._q, gate = normal(2, min(rows, self._tokens), heads, size)
        self._gate = gate if config.output_gate else None
        self._cache = normal(2, kv_heads, len(self._pages), PAGE_TOKENS * size)

    def _ints(self, values: list[int] | list[list[int]]) -> torch.Tensor:
        return torch.tensor(values, dtype=torch.int32, device=self._where)

    def whole(self, *, skip_first: bool) -> torch.Tensor:
        q = self._q
        batch = row.PagedBatch(self._ints([0, len(q)]), self._ints([self._tokens - len(q)]), self._pages[None])
        return row.attend(q, self._cache, batch, gate=self._gate, skip_first=skip_first, out=q.new_empty(q.shape))

    def in_parts(self, most_rows: int, heads: int, kv_heads: int, *, skip_first: bool) -> torch.Tensor:
        """Of the first heads. The second split continues the first one's slots, and the third has its own."""
        q, cache = self._q[-most_rows:, :heads], self._cache[:, :kv_heads]
        rows, positions = len(q), range(self._tokens - len(q), self._tokens)
        partials = q.new_full((2 * rows, heads, PARTIAL_HEADER + q.shape[2]), torch.nan, dtype=torch.float32)

        def item(start: int, stop: int, slot: int, *, continues: bool = False) -> list[int]:
            return [0, rows, positions.start, start, stop, start // PAGE_TOKENS, slot, int(continues)]

        for work in (
            [item(0, self._second, 0), item(self._third, self._tokens, rows)],
            [item(self._second, self._third, 0, continues=True)],
        ):
            row.attend_splits(
                q, cache, self._ints(work), self._pages, partials, most_rows=most_rows, skip_first=skip_first
            )
        lists = [[r, rows + r] if position >= self._third else [r] for r, position in enumerate(positions)]
        starts, slots = [0, *itertools.accumulate(map(len, lists))], list(itertools.chain(*lists))
        gate = None if self._gate is None else self._gate[-rows:, :heads]
        out: torch.Tensor = q.new_empty(q.shape)
        row.merge_partials(partials, self._ints(starts), self._ints(slots), gate=gate, out=out)
        return out
