"""FlashInfer's paged attention (FA2) in place of ours, on the same pages.

Keys are split at fixed positions. But FlashInfer picks its tile of queries from the batch's mean length, so a row's
bits depend on the batch, on where the prompt was cut, and on whether it is decoded. It plans each step on the host,
which rules out CUDA graphs.
"""

import importlib
from typing import Any

import torch

from samebits_row_kernels.triton import PAGE_TOKENS, PagedBatch

SPLIT_TOKENS = 512
_HEAD_SIZES = (64, 128, 256)
_LARGEST_TILE = 128
_WORKSPACE_BYTES = 128 << 20


class FlashInfer:
    def __init__(self, where: torch.device) -> None:
        try:
            library = importlib.import_module("flashinfer")
        except ImportError as error:
            raise ValueError(f"attention 'flashinfer' needs the package flashinfer-python: {error}") from error
        self.version: str = library.__version__
        self._where, self._library = where, library
        self._planned: PagedBatch | None = None
        self._rows = 0
        self._make_wrapper(_WORKSPACE_BYTES)

    def _make_wrapper(self, size: int) -> None:
        self._workspace = torch.zeros(size, dtype=torch.uint8, device=self._where)
        self._wrapper: Any = self._library.BatchPrefillWithPagedKVCacheWrapper(self._workspace, "HND", backend="fa2")

    def attend(
        self,
        q: torch.Tensor,
        cache: torch.Tensor,
        batch: PagedBatch,
        *,
        gate: torch.Tensor | None,
        skip_first: bool = False,
        out: torch.Tensor,
    ) -> torch.Tensor:
        _, heads, size = q.shape
        if skip_first or size not in _HEAD_SIZES:
            raise ValueError(
                f"FlashInfer takes no MTP module, and heads of {_HEAD_SIZES} only; this model's are {size}"
            )
        if batch is not self._planned:  # The layers of one step share a batch.
            self._plan(batch, heads, cache.shape[1], size)
        keys, values = cache.unflatten(3, (PAGE_TOKENS, size)).transpose(1, 2)  # Each [pages, heads, tokens, size].
        mixed = self._wrapper.run(q[: self._rows].to(torch.bfloat16).contiguous(), (keys, values))
        out[: self._rows] = mixed if gate is None else mixed * gate[: self._rows].sigmoid()
        return out

    def _plan(self, batch: PagedBatch, heads: int, kv_heads: int, size: int) -> None:
        """Reading the tables back waits for the last step, so its plan is no longer in use."""
        counts = batch.starts.diff().cpu()
        present = counts > 0
        counts, table = counts[present], batch.pages.cpu()[present]
        lengths = batch.positions.cpu()[present] + counts
        pages = (lengths + PAGE_TOKENS - 1) // PAGE_TOKENS

        # Each split of each tile of queries leaves FP32 partial sums in the workspace.
        queries = counts.long() * (heads // kv_heads) + _LARGEST_TILE
        needed = int((queries * (lengths // SPLIT_TOKENS + 1)).sum()) * kv_heads * (size + 2) * 4
        if needed > len(self._workspace):
            self._make_wrapper(needed * 3 // 2)
        self._wrapper.plan(
            qo_indptr=_offsets(counts),
            paged_kv_indptr=_offsets(pages),
            paged_kv_indices=table[torch.arange(table.shape[1]) < pages[:, None]].to(self._where),
            paged_kv_last_page_len=(lengths - 1) % PAGE_TOKENS + 1,
            num_qo_heads=heads,
            num_kv_heads=kv_heads,
            head_dim_qk=size,
            page_size=PAGE_TOKENS,
            causal=True,
            q_data_type=torch.bfloat16,
            fixed_split_size=SPLIT_TOKENS // PAGE_TOKENS,
        )
        self._planned, self._rows = batch, int(counts.sum())


def _offsets(counts: torch.Tensor) -> torch.Tensor:
    return torch.cat([counts.new_zeros(1), counts.cumsum(0, dtype=torch.int32)])
