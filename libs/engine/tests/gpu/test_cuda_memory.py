"""What the CUDA back end does to memory outside the kernels."""

import subprocess
import sys

import numpy as np
import pytest
import torch

from triton_rig import DEVICE, INTERPRETED, normal  # isort: skip

import cuda_doubles
from samebits_engine._runner.cuda import transfer
from samebits_engine._runner.cuda.pinned import PinnedBlocks
from samebits_hicache import Move, TierOptions

PAGE_BYTES = 3 * 2 * 8 * 4


def shuffle_pages(pool, where, blocks):
    """Copy pages out, reuse their slots at once, and bring them back in other slots. Returns the last copy."""
    transfers = transfer.Transfers({"kv": pool.movedim(2, 0).tensor_split([1], dim=1)}, where)
    buffers = [blocks.take(PAGE_BYTES + 3)[3:] for _ in range(7)]
    transfers.copy_out([Move("kv", slot, data) for slot, data in enumerate(buffers)])
    pool.zero_()
    copy = transfers.copy_in([Move("kv", 6 - slot, data) for slot, data in enumerate(buffers)])
    pool.neg_()
    return copy, buffers


@pytest.fixture
def small_staging(monkeypatch):
    monkeypatch.setattr(transfer, "STAGING_BYTES", 2 * PAGE_BYTES + 5)


def test_copies_take_effect_in_order_with_compute(small_staging):
    pool = normal(3, 2, 7, 8)
    before = pool.clone()
    copy, buffers = shuffle_pages(pool, torch.device(DEVICE), PinnedBlocks(TierOptions(), pin=not INTERPRETED))
    copy.wait()
    assert copy.done()
    assert pool.equal(-before.flip(2))
    assert bytes(buffers[4]) == before[:, :, 4].cpu().numpy().tobytes()


@pytest.mark.parametrize("ahead", ["compute", "bus"])
def test_the_order_holds_whichever_stream_runs_ahead(small_staging, monkeypatch, ahead):
    pool, streams = normal(3, 2, 7, 8).cpu(), cuda_doubles.Streams()
    before = pool.clone()
    monkeypatch.setattr("torch.get_device_module", lambda where: streams)
    with streams:
        copy, _ = shuffle_pages(pool, pool.device, PinnedBlocks(TierOptions(), pin=False))
    assert (copy.done(), pool.equal(before)) == (False, True)
    streams.drain(getattr(streams, ahead))
    assert copy.done()
    assert pool.equal(-before.flip(2))


def test_a_pinned_block_is_reused_only_after_its_last_view_is_gone():
    def address(data):
        return np.frombuffer(data, np.uint8).ctypes.data

    blocks = PinnedBlocks(TierOptions(), pin=not INTERPRETED)
    view = blocks.take(2**20 + 64)[64:]
    first, other = address(view) - 64, blocks.take(2**20 + 64)
    assert abs(address(other) - first) >= len(other) == 2**20 + 64
    del view
    assert address(blocks.take(2**20 + 64)) == first


def test_the_cuda_back_end_imports_without_numba():
    script = "import sys; sys.modules['numba'] = None; import samebits_engine._runner.cuda.runner"
    subprocess.run([sys.executable, "-c", script], check=True)
