"""Attention on a context-parallel rank. It follows `context_plan`, and owns the buffers for what the ranks exchange.

The ranks of a group all have the same queries. Each computes partials for all of the group's heads, but receives and
merges only those of its own. The buffers for all layers together take `BUFFER_SHARE` of the rank's KV memory, or in a
very small pool what one row needs.
"""

import functools
from collections.abc import Sequence

import numpy as np
import torch

from samebits_row_kernels import PAGE_TOKENS, PARTIAL_HEADER

from .._backend import PoolSizes, ScheduledChunk, pages_per_rank
from .._layers.device import Device
from .cache_layout import CacheLayout
from .context_plan import ContextPlanner, Ints, Window, Work

BUFFER_SHARE = 0.06
_LARGEST_WINDOW = 32 << 20  # In bytes. A larger one would save no time.


class ContextAttention:
    def __init__(self, layout: CacheLayout, pools: PoolSizes, device: Device) -> None:
        shard, config, rank_pages = layout.shard, layout.config.attention, pages_per_rank(pools, layout.shard.cp_size)
        assert shard.context_group is not None
        self._group, self._device, self._ranks = shard.context_group, device, shard.cp_size
        heads, kv_heads = shard.attention.size(config.num_heads), shard.attention.size(config.num_kv_heads)
        self._own_heads, self._own_kv_heads = shard.within_attention.of(heads), shard.within_attention.of(kv_heads)
        own, own_kv = shard.size(config.num_heads), shard.size(config.num_kv_heads)
        width, page = PARTIAL_HEADER + config.head_dim, PAGE_TOKENS * config.head_dim

        longest = min(layout.config.rope.max_positions, pools.pages * PAGE_TOKENS)
        starts = np.array(device.kernels.split_starts(longest))
        split_pages, budget = np.diff(starts) // PAGE_TOKENS, int(BUFFER_SHARE / 2 * rank_pages * layout.page_bytes)
        slots = max(budget // (4 * width * (heads + 2 * self._ranks * own)), rank_pages // int(split_pages[0]) + 1)
        pages = max(min(budget, _LARGEST_WINDOW) // (4 * page * (kv_heads + own_kv)), int(split_pages.max()))
        self._planner = ContextPlanner(
            rank=shard.cp_rank,
            ranks=self._ranks,
            rank_pages=rank_pages,
            split_starts=starts,
            partial_bytes=4 * width * own,
            token_bytes=4 * config.head_dim * kv_heads,
            rank_slots=slots,
            all_slots=self._ranks * slots + pools.step_tokens,
            window_pages=pages,
        )
        self._computed = device.zeros((slots, heads, width))
        self._sent = device.zeros((self._ranks * slots, own, width))
        self._partials = device.zeros((self._planner.all_slots, own, width))
        # Pages are copied as int32, which numpy and every collective can hold.
        self._gathered = device.zeros((pages, 2, kv_heads, page // 2), torch.int32)
        self._window = device.zeros((2, own_kv, pages, page), torch.bfloat16)
        self.load([])

    def local_pages(self, pages: Ints) -> Ints:
        """Their numbers in this rank's pool. The other ranks' all become its last page, which nothing reads."""
        rank, local = np.divmod(pages, self._planner.rank_pages)
        return np.where(rank == self._planner.rank, local, self._planner.rank_pages)

    def connect(self) -> None:
        """Use each collective between all ranks. NCCL makes its buffers then, which must precede measuring memory."""
        self._exchange([1] * self._ranks)
        self._group.broadcast_parts(self._sent[: self._ranks].split(1))

    def load(self, chunks: Sequence[ScheduledChunk]) -> None:
        """The first layer that attends makes the plan, and sends its tables to the device for all layers."""
        self._plan = functools.cache(functools.partial(self._planner.plan, chunks))
        self._tables: dict[int, torch.Tensor] = {}

    def attend(
        self, q: torch.Tensor, cache: torch.Tensor, *, gate: torch.Tensor | None, skip_first: bool, out: torch.Tensor
    ) -> None:
        for each in self._plan(len(q)):
            if any(each.counts):
                self._attend(q, cache, each.own_work, self._computed, skip_first)
                self._exchange(each.counts)
            for window in each.windows:
                self._attend(
                    q[:, self._own_heads], self._gather(cache, window), window.work, self._partials, skip_first
                )
            lists = self._table(each.starts), self._table(each.slots)
            self._device.kernels.merge_partials(self._partials, *lists, gate=gate, out=out)

    def _attend(self, q: torch.Tensor, cache: torch.Tensor, work: Work, into: torch.Tensor, skip_first: bool) -> None:
        for items, most_rows in work.launches:
            tables = self._table(items), self._table(work.pages)
            self._device.kernels.attend_splits(q, cache, *tables, into, most_rows=most_rows, skip_first=skip_first)

    def _exchange(self, counts: Sequence[int]) -> None:
        """Send each rank its heads' partials. Neighbours have the same heads if the weights are not sharded further."""
        count, slot = counts[self._planner.rank], self._sent.shape[1:]
        by_heads = self._computed[:count].unflatten(1, (-1, slot[0])).movedim(1, 0)
        sent = self._sent[: self._ranks * count]
        self._device.assign(sent.view(len(by_heads), self._ranks // len(by_heads), count, *slot), by_heads[:, None])
        self._group.all_to_all(sent, self._partials[: sum(counts)], counts)

    def _gather(self, cache: torch.Tensor, window: Window) -> torch.Tensor:
        """A cache that holds the window's pages, for this rank's heads."""
        device, gathered = self._device, self._gathered[: sum(window.counts)]
        parts = gathered.split(window.counts)
        if window.own_pages:
            device.copy(_by_page(cache), window.own_pages, parts[self._planner.rank])
        self._group.broadcast_parts(parts)
        device.assign(_by_page(self._window)[: len(gathered)], gathered[:, :, self._own_kv_heads])
        return self._window

    def _table(self, values: Ints) -> torch.Tensor:
        if id(values) not in self._tables:
            table = self._device.table(*values.shape)
            table.host[...] = values
            self._device.send(table)  # Unlike `place`, this does not wait for the layers that are queued.
            self._tables[id(values)] = table.device
        return self._tables[id(values)]


def _by_page(cache: torch.Tensor) -> torch.Tensor:
    return cache.view(torch.int32).movedim(2, 0)
