"""FlashInfer's paged attention (FA2) in place of ours, on the same pages.

FlashInfer picks its tile of queries from the batch's mean length, so a row's bits depend on the batch, on where the
prompt was cut, and on whether it is decoded. It plans each step on the host, which rules out CUDA graphs, and makes
each step wait for the one before.

Each split of the keys leaves partial sums in a workspace, whose size is fixed. A step takes the shortest split that
fits; an unsplit step needs no workspace. The choice depends on the step alone, so identical steps repeat their bits.
"""

import importlib
from typing import Any

import torch

from samebits_row_kernels.triton import PAGE_TOKENS, PagedBatch

SPLIT_TOKENS = 512
"""The shortest split. The others are its doubles."""
WORKSPACE_BYTES = 384 << 20
"""FlashInfer adds 8 MiB for plans, and 16 MiB of pinned memory. A plan whose sums fit the workspace fits those."""
_HEAD_SIZES = (64, 128, 256)


class FlashInfer:
    def __init__(self, where: torch.device) -> None:
        try:
            library = importlib.import_module("flashinfer")
        except ImportError as error:
            raise ValueError(f"attention 'flashinfer' needs the package flashinfer-python: {error}") from error
        self.version: str = library.__version__
        self._workspace = torch.zeros(WORKSPACE_BYTES, dtype=torch.uint8, device=where)
        self._wrapper: Any = library.BatchPrefillWithPagedKVCacheWrapper(self._workspace, "HND", backend="fa2")
        self._indices = torch.empty(0, dtype=torch.int32, device=where)
        self._planned: PagedBatch | None = None
        self._rows = 0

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

        # Scratch covers the padding rows too, so a run on an empty batch shows how much a shape needs.
        queries = q.to(torch.bfloat16).contiguous()
        mixed, rows = torch.zeros_like(queries), self._rows
        if rows:
            self._wrapper.run(queries[:rows], (keys, values), out=mixed[:rows])
        out[:rows] = (mixed if gate is None else mixed * gate.sigmoid())[:rows]
        return out

    def _plan(self, batch: PagedBatch, heads: int, kv_heads: int, size: int) -> None:
        """Only the lengths are read back. The page numbers stay on the device."""
        if len(self._indices) < batch.pages.numel():
            self._indices = self._indices.new_empty(batch.pages.numel())
        starts, positions = torch.cat([batch.starts, batch.positions]).cpu().split([len(batch) + 1, len(batch)])
        if rows := int(starts[-1]):
            (present,) = starts.diff().nonzero(as_tuple=True)
            counts = starts.diff()[present]
            lengths = positions[present] + counts
            pages = (lengths + PAGE_TOKENS - 1) // PAGE_TOKENS
            tables = [batch.pages[row, :count] for row, count in zip(present.tolist(), pages.tolist(), strict=True)]
            step = {
                "qo_indptr": _offsets(counts),
                "paged_kv_indptr": _offsets(pages),
                "paged_kv_indices": torch.cat(tables, out=self._indices[: int(pages.sum())]),
                "paged_kv_last_page_len": (lengths - 1) % PAGE_TOKENS + 1,
                "num_qo_heads": heads,
                "num_kv_heads": kv_heads,
                "head_dim_qk": size,
                "page_size": PAGE_TOKENS,
                "causal": True,
                "q_data_type": torch.bfloat16,
            }
            self._wrapper.plan(**step, fixed_split_size=self._split_pages(step, int(pages.max())))
        self._planned, self._rows = batch, rows

    def _split_pages(self, step: dict[str, Any], longest: int) -> int:
        split = SPLIT_TOKENS // PAGE_TOKENS
        while split < longest:
            sums, _ = self._wrapper.workspace_size(**step, fixed_split_size=split)
            if sums <= len(self._workspace):
                break
            split *= 2
        return split


def _offsets(counts: torch.Tensor) -> torch.Tensor:
    return torch.cat([counts.new_zeros(1), counts.cumsum(0, dtype=torch.int32)])
