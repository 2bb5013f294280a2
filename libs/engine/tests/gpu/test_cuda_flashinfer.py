"""Every step fits FlashInfer's fixed workspace. Under the interpreter FlashInfer is a stand-in."""

import itertools
import sys
from unittest import mock

import pytest
import torch
from hypothesis import example, given, settings
from hypothesis import strategies as st

from triton_rig import DEVICE, INTERPRETED, ints, nans, normal, rounded  # isort: skip

import flashinfer_double
from samebits_engine._runner.cuda import flashinfer
from samebits_row_kernels import reference
from samebits_row_kernels.triton import PAGE_TOKENS, PagedBatch


@pytest.fixture(scope="module", autouse=True)
def _library():
    with pytest.MonkeyPatch.context() as patch:
        if INTERPRETED:
            patch.setitem(sys.modules, "flashinfer", flashinfer_double.FLASHINFER)
        else:
            pytest.importorskip("flashinfer")
        yield


def attention(workspace=flashinfer.WORKSPACE_BYTES):
    with mock.patch.object(flashinfer, "WORKSPACE_BYTES", workspace):
        made = flashinfer.FlashInfer(torch.device(DEVICE))
    made._wrapper = mock.Mock(wraps=made._wrapper)
    return made


def split_tokens(made):
    return made._wrapper.plan.call_args.kwargs["fixed_split_size"] * PAGE_TOKENS


def batch_of(sequences, width):
    """Of (first position, rows). Each sequence has its own pages, in reverse."""
    positions, counts = zip(*sequences, strict=True)
    pages = torch.arange(len(counts) * width, dtype=torch.int32, device=DEVICE).flip(0).view(-1, width)
    return PagedBatch(ints([0, *itertools.accumulate(counts)]), ints(positions), pages)


@pytest.fixture(scope="module")
def full_size():
    return attention()


@given(
    st.lists(st.tuples(st.integers(0, 250_000), st.just(1) | st.integers(0, 700)), max_size=40),
    st.integers(1, 8192),
    st.sampled_from([(16, 4, 256), (16, 2, 256), (64, 4, 128), (1, 1, 64)] if INTERPRETED else [(16, 4, 256)]),
)
@example([(250_000, 1)] * 255, 8192, (16, 4, 256))
@example([(250_000, 1)] * 255, 1, (16, 4, 256))
@settings(max_examples=40, deadline=None)
def test_any_step_is_planned_with_the_shortest_split_that_fits(full_size, others, rows, shape):
    full_size._plan(batch_of([(3000, rows), *others], 16_384), *shape)
    plan = full_size._wrapper.plan.call_args.kwargs
    if split_tokens(full_size) > flashinfer.SPLIT_TOKENS:
        with pytest.raises(RuntimeError, match="Buffer overflow"):
            full_size._wrapper.plan(**plan | {"fixed_split_size": plan["fixed_split_size"] // 2})


@pytest.mark.parametrize(("workspace", "split"), [(1 << 20, 512), (20_000, 1024), (16, 2048)])
def test_a_smaller_workspace_gives_longer_splits_and_right_results(workspace, split):
    made, sequences, width = attention(workspace), [(1600, 3), (77, 0), (14, 2), (600, 1), (5, 0)], 128
    q, gate, cache = normal(8, 2, 64), normal(8, 2, 64, seed=1), normal(2, 1, 5 * width, PAGE_TOKENS * 64).bfloat16()

    def run(sequences):
        return made.attend(q, cache, batch_of(sequences, width), gate=gate, out=nans(*q.shape))

    out, batch = run(sequences), batch_of(sequences, width)
    assert split_tokens(made) == split
    assert out[6:].isnan().all()
    for (position, count), first, pages in zip(sequences, batch.starts.tolist(), batch.pages, strict=False):
        if count:
            k, v = cache[:, 0, pages].view(2, -1, 1, 64)[:, : position + count].cpu()
            expected = reference.attend(rounded(q[first:][:count]).cpu(), k, v, gate[first:][:count].cpu())
            torch.testing.assert_close(out[first:][:count].cpu().double(), expected.double(), atol=0.01, rtol=0.02)

    run([(2000, 8), *[(0, 0)] * 4])
    assert run(sequences)[:6].equal(out[:6])
    assert split_tokens(made) == split


def test_an_empty_batch_plans_nothing_and_takes_the_scratch_of_a_full_one():
    made, q, cache = attention(1 << 20), normal(64, 2, 64), normal(2, 1, 16, PAGE_TOKENS * 64).bfloat16()

    def allocations(sequences):
        batch, out = batch_of(sequences, 8), nans(*q.shape)
        with torch.profiler.profile(profile_memory=True, acc_events=True) as profile:
            made.attend(q, cache, batch, gate=q, out=out)
        used = (max(each.self_cpu_memory_usage, each.self_device_memory_usage) for each in profile.events())
        return out, sorted(size for size in used if size >= q.numel())

    out, empty = allocations([(0, 0), (9, 0)])
    assert out.isnan().all()
    assert made._wrapper.mock_calls == []
    made._wrapper.run = mock.Mock()  # The stand-in's own scratch is not FlashInfer's.
    indices = made._indices
    assert allocations([(0, 60), (99, 4)])[1] == empty != []
    assert made._indices is indices
