"""A stand-in for FlashInfer 0.7.8's paged prefill (FA2, sm_80 or later), with its demands on the workspaces.

It tests the code around FlashInfer, and says nothing of FlashInfer's kernels.
"""

from types import SimpleNamespace

import torch

from samebits_row_kernels import reference

INT_WORKSPACE_BYTES = 8 << 20


def _ceil(count, unit):
    return -(-count // unit)


def _packed(*sizes):
    """Allocations begin at multiples of 16 bytes."""
    end = 0
    for size in sizes:
        end = _ceil(end, 16) * 16 + size
    return end


class PagedPrefill:
    """`BatchPrefillWithPagedKVCacheWrapper`."""

    def __init__(self, float_workspace_buffer, kv_layout, *, backend):
        assert (kv_layout, backend) == ("HND", "fa2")
        self.room = float_workspace_buffer.nbytes, INT_WORKSPACE_BYTES

    def workspace_size(
        self,
        qo_indptr,
        paged_kv_indptr,
        paged_kv_indices,
        paged_kv_last_page_len,
        num_qo_heads,
        num_kv_heads,
        head_dim_qk,
        page_size,
        *,
        causal,
        q_data_type,
        fixed_split_size,
    ):
        """The bytes of partial sums and of the plan. As in FlashInfer, a batch of no sequences divides by zero."""
        tables = qo_indptr, paged_kv_indptr, paged_kv_indices, paged_kv_last_page_len
        assert {each.dtype for each in tables} == {torch.int32}
        assert len(paged_kv_indices) == paged_kv_indptr[-1]
        assert all(0 < last <= page_size for last in paged_kv_last_page_len.tolist())
        assert (causal, q_data_type) == (True, torch.bfloat16)

        group, rows = num_qo_heads // num_kv_heads, qo_indptr.diff().tolist()
        mean = sum(rows) * group // len(rows)
        tile = 16 if mean <= 16 else 128 if mean > 64 and head_dim_qk < 256 else 64
        splits = [_ceil(pages, fixed_split_size) for pages in paged_kv_indptr.diff().tolist()]
        programs = sum(_ceil(count * group, tile) * each for count, each in zip(rows, splits, strict=True))
        plan = [4 * programs] * 3 + [4 * (len(rows) + 2)]
        if max(splits) == 1:
            return 0, _packed(*plan)
        sums = 4 * num_qo_heads * _ceil(programs * tile, group)
        return _packed(sums * head_dim_qk, sums), _packed(*plan, 4 * (sum(rows) + 1))

    def plan(self, **plan):
        if any(needed > room for needed, room in zip(self.workspace_size(**plan), self.room, strict=True)):
            raise RuntimeError("Buffer overflow: a workspace is too small for this plan")
        self.planned = SimpleNamespace(**plan)

    def run(self, q, paged_kv_cache, *, out):
        plan = self.planned
        assert (q.shape, q.dtype) == ((plan.qo_indptr[-1], plan.num_qo_heads, plan.head_dim_qk), plan.q_data_type)
        assert (out.shape, out.dtype) == (q.shape, q.dtype)
        for n, last in enumerate(plan.paged_kv_last_page_len):
            pages = plan.paged_kv_indices[plan.paged_kv_indptr[n] : plan.paged_kv_indptr[n + 1]]
            length, rows = (len(pages) - 1) * plan.page_size + last, slice(*plan.qo_indptr[n : n + 2])
            k, v = (half[pages].transpose(1, 2).flatten(0, 1)[:length] for half in paged_kv_cache)
            out[rows] = reference.attend(q[rows], k, v)
        return out


FLASHINFER = SimpleNamespace(__version__="0.0", BatchPrefillWithPagedKVCacheWrapper=PagedPrefill)
