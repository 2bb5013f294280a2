"""Depthwise causal convolution, then SiLU. Taps are added oldest first; the state is the last inputs, in FP32."""

import torch

from samebits_row_kernels import Graph, Team
from samebits_row_kernels._cpu.runtime.checks import check, output
from samebits_row_kernels._cpu.runtime.kernel import Kernel
from samebits_row_kernels._cpu.runtime.thread_pool import submit
from samebits_row_kernels._cpu.simd.elementary import silu
from samebits_row_kernels._cpu.simd.memory import FloatRows, Floats, Ints, copy, load_some, prefetch, row, store_some
from samebits_row_kernels._cpu.simd.varlen import sequence_of
from samebits_row_kernels._cpu.simd.vector import LANES, fma, inline

from .batch import StateBatch, batch_arguments, in_range

_TAPS = 4
_KEPT = _TAPS - 1
_ROWS_PER_TASK = 32
_CHANNELS_PER_TASK = 1024


def causal_conv(
    x: torch.Tensor,
    weight: torch.Tensor,
    states: torch.Tensor,
    batch: StateBatch,
    *,
    out: torch.Tensor | None = None,
    on: Team | Graph | None = None,
) -> torch.Tensor:
    """Convolve x [rows, channels] with weight [4, channels]. `states` is [slots, 3, channels]; `out` may not be `x`."""
    check("x", x, None, None)
    rows, channels = x.shape
    check("weight", weight, _TAPS, channels)
    check("states", states, None, _KEPT, channels)
    out = output(out, rows, channels)
    if rows and out.data_ptr() == x.data_ptr():
        raise ValueError("the convolution cannot run in place")
    parts, arguments = -(-channels // _CHANNELS_PER_TASK), batch_arguments(batch, rows, states)
    submit(
        on,
        _convolve.launch(-(-rows // _ROWS_PER_TASK) * parts, x, channels, weight, out, *arguments),
        _keep_inputs.launch(len(batch.slots) * parts, x, channels, *arguments),
    )
    return out


@inline
def _input(x: FloatRows, r: int, start: int, state: Floats, channels: int) -> Floats:
    """Row r of a sequence that starts at `start`; the rows before that are in its state."""
    return row(x, r) if r >= start else state + (_KEPT + r - start) * channels


@Kernel
def _convolve(
    task: int,
    scratch: Floats,
    x: FloatRows,
    channels: int,
    weight: FloatRows,
    out: FloatRows,
    states: FloatRows,
    pool: int,
    starts: Ints,
    slots: Ints,
    snapshots: Ints,
    sequences: int,
    rows: int,
) -> int:
    band, part = divmod(task, -(-channels // _CHANNELS_PER_TASK))
    for r in range(band * _ROWS_PER_TASK, min(rows, (band + 1) * _ROWS_PER_TASK)):
        sequence = sequence_of(r, starts, sequences)
        if sequence < 0 or not 0 <= slots[sequence] < pool:
            return 1
        start, state = starts[sequence], row(states, slots[sequence])
        oldest, older = _input(x, r - 3, start, state, channels), _input(x, r - 2, start, state, channels)
        old, new = _input(x, r - 1, start, state, channels), row(x, r)
        for i in range(part * _CHANNELS_PER_TASK, min(channels, (part + 1) * _CHANNELS_PER_TASK), LANES):
            left = channels - i
            prefetch(row(x, r + 1) + i)
            prefetch(row(out, r + 1) + i)
            total = load_some(oldest + i, left, 0.0) * load_some(row(weight, 0) + i, left, 0.0)
            total = fma(load_some(older + i, left, 0.0), load_some(row(weight, 1) + i, left, 0.0), total)
            total = fma(load_some(old + i, left, 0.0), load_some(row(weight, 2) + i, left, 0.0), total)
            total = fma(load_some(new + i, left, 0.0), load_some(row(weight, 3) + i, left, 0.0), total)
            store_some(row(out, r) + i, silu(total), left)
    return 0


@Kernel
def _keep_inputs(
    task: int,
    scratch: Floats,
    x: FloatRows,
    channels: int,
    states: FloatRows,
    pool: int,
    starts: Ints,
    slots: Ints,
    snapshots: Ints,
    sequences: int,
    rows: int,
) -> int:
    """Snapshots are written before the running state, whose old rows they may need."""
    sequence, part = divmod(task, -(-channels // _CHANNELS_PER_TASK))
    if not in_range(sequence, pool, starts, slots, snapshots, sequences, rows):
        return 1
    start, end, state = starts[sequence], starts[sequence + 1], row(states, slots[sequence])
    first = part * _CHANNELS_PER_TASK
    count = min(_CHANNELS_PER_TASK, channels - first)
    for r in range(start, end + 1):
        slot, after = (snapshots[r], r + 1) if r < end else (slots[sequence], r)
        if slot >= 0:
            for age in range(_KEPT):
                source = _input(x, after - _KEPT + age, start, state, channels)
                copy(row(states, slot) + age * channels + first, source + first, count)
    return 0
