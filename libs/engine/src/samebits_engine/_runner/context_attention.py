"""Attention on a context-parallel rank. It follows `context_plan`, and owns the buffers for what the ranks exchange.

The ranks of a group all have the same queries. Each computes partials for all of the group's heads, but receives and
merges only those of its own. The buffers take up to `BUFFER_SHARE` of the rank's KV memory, but no less than one row
needs. A slot of partials for each of a step's tokens comes on top.

A rank's pool has its own pages, then room for those that it borrows, and last one page that nothing reads. That one
takes the KV of the tokens that other ranks hold, so that `store_kv` need not know of ranks.
"""

import functools
from collections.abc import Sequence

import numpy as np
import torch

from samebits_row_kernels import PAGE_TOKENS, PARTIAL_HEADER

from .._backend import PoolSizes, ScheduledChunk, pages_per_rank
from .._layers.device import Device
from .cache_layout import CacheLayout
from .context_plan import ContextPlanner, Ints, SentPages, Work

BUFFER_SHARE = 0.05
_SLOTS_SHARE, _BORROWED_SHARE = 0.02, 0.02  # The window gets what these leave.
_LARGEST_WINDOW = 32 << 20  # In bytes. A larger one would save no time.


def pages_in_pool(pools: PoolSizes, ranks: int) -> int:
    """On each of that many context-parallel ranks."""
    own = pages_per_rank(pools, ranks)
    return own if ranks == 1 else own + int(_BORROWED_SHARE * own) + 1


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
        split_pages, kv_bytes = np.diff(starts) // PAGE_TOKENS, rank_pages * layout.page_bytes
        self._unread_page = pages_in_pool(pools, self._ranks) - 1
        slot_bytes, page_bytes = 4 * width * (heads + 2 * self._ranks * own), 4 * page * (kv_heads + own_kv)
        of_one_row = min(len(split_pages), self._unread_page // int(split_pages[0]) + 1)
        slots = max(int(_SLOTS_SHARE * kv_bytes) // slot_bytes, of_one_row)
        left = int((BUFFER_SHARE - _BORROWED_SHARE) * kv_bytes) - slots * slot_bytes
        pages = max(min(left, _LARGEST_WINDOW) // page_bytes, int(split_pages.max()))
        self._planner = ContextPlanner(
            rank=shard.cp_rank,
            ranks=self._ranks,
            rank_pages=rank_pages,
            most_borrowed=min(self._unread_page - rank_pages, pages),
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
        """Their numbers in this rank's pool. All pages of other ranks become the one that nothing reads."""
        rank, local = np.divmod(pages, self._planner.rank_pages)
        return np.where(rank == self._planner.rank, local, self._unread_page)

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
            if any(each.borrowed.counts):
                borrowed = self._gather(cache, each.borrowed)
                self._device.assign(_by_page(cache)[self._planner.rank_pages :][: len(borrowed)], borrowed)
            if any(each.counts):
                self._attend(q, cache, each.own_work, self._computed, skip_first)
                self._exchange(each.counts)
            for window in each.windows:
                gathered = self._gather(cache, window.pages)[:, :, self._own_kv_heads]
                self._device.assign(_by_page(self._window)[: len(gathered)], gathered)
                self._attend(q[:, self._own_heads], self._window, window.work, self._partials, skip_first)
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

    def _gather(self, cache: torch.Tensor, pages: SentPages) -> torch.Tensor:
        """The pages along the first dimension, valid until the next call."""
        gathered = self._gathered[: sum(pages.counts)]
        parts = gathered.split(pages.counts)
        if pages.own:
            self._device.copy(_by_page(cache), pages.own, parts[self._planner.rank])
        self._group.broadcast_parts(parts)
        return gathered

    def _table(self, values: Ints) -> torch.Tensor:
        if id(values) not in self._tables:
            table = self._device.table(*values.shape)
            table.host[...] = values
            self._device.send(table)  # Unlike `place`, this does not wait for the layers that are queued.
            self._tables[id(values)] = table.device
        return self._tables[id(values)]


def _by_page(cache: torch.Tensor) -> torch.Tensor:
    return cache.view(torch.int32).movedim(2, 0)
