"""Choosing a row's experts, and adding up what they give.

Experts are ranked by their logits, and of equal ones the lower number comes first. Every sum over a row's chosen
experts goes by rank, so it is the same whichever other rows those experts served.
"""

import math

import torch

from .._shared import MOST_EXPERTS, check_shared_expert
from .runtime.checks import check, output
from .runtime.kernel import Kernel
from .runtime.thread_pool import Runner, submit
from .simd.elementary import exp, sigmoid
from .simd.memory import FloatRows, Floats, IntRows, Ints, load, load_some, row, store, store_some
from .simd.vector import (
    LANES,
    any_lane,
    fma,
    inline,
    lane_max,
    lane_sum,
    maximum,
    splat,
    zeros,
)

_ROWS_PER_TASK = 4
_LOWEST = -3.0e38


def route(
    logits: torch.Tensor,
    top: int,
    *,
    normalize: bool = True,
    live: torch.Tensor | None = None,
    out: tuple[torch.Tensor, torch.Tensor] | None = None,
    on: Runner = None,
) -> tuple[torch.Tensor, torch.Tensor]:
    """Each row's `top` experts as int32, best first, and their shares: the softmax over those, or else over all.

    A row with a NaN gets experts that exist, and shares that are NaN. If `live` holds one int32, the rows from that
    number on are padding, and are routed like the first row so that no expert is read for their sake.
    """
    check("logits", logits, None, None)
    rows, experts = logits.shape
    if not 0 < top <= experts <= MOST_EXPERTS:
        raise ValueError(f"{top} of {experts} experts cannot be chosen; there may be up to {MOST_EXPERTS}")
    chosen = torch.empty(rows, top, dtype=torch.int32, device="cpu") if out is None else out[0]
    check("out", chosen, rows, top, dtype=torch.int32)
    shares = output(None if out is None else out[1], rows, top)
    live = torch.tensor([rows], dtype=torch.int32, device="cpu") if live is None else live
    check("live", live, 1, dtype=torch.int32)
    submit(on, _route.launch(-(-rows // _ROWS_PER_TASK), logits, rows, live, experts, top, normalize, chosen, shares))
    return chosen, shares


def add_experts(
    out: torch.Tensor,
    products: torch.Tensor,
    shares: torch.Tensor,
    shared: torch.Tensor | None = None,
    gate: torch.Tensor | None = None,
    *,
    on: Runner = None,
) -> None:
    """Add to `out` the experts' `products` [rows, top, width], weighted by their routing weights, `shares`.

    If the model has a shared expert, its output `shared` is added too, weighted by sigmoid(`gate` [rows, 1]).
    """
    check_shared_expert(shared, gate)
    check("products", products, None, None, None)
    rows, top, width = products.shape
    check("shares", shares, rows, top)
    if shared is None or gate is None:  # Every row reads the same row of zeros, which adds nothing.
        shared, gate = (products.new_zeros(columns).expand(rows, columns) for columns in (width, 1))
    check("shared", shared, rows, width)
    check("gate", gate, rows, 1)
    check("out", out, rows, width)
    submit(on, _add_experts.launch(rows, products, top, width, shares, shared, gate, out))


@Kernel
def _route(
    task: int,
    scratch: Floats,
    logits: FloatRows,
    rows: int,
    live: Ints,
    experts: int,
    top: int,
    normalize: int,
    chosen: IntRows,
    shares: FloatRows,
) -> int:
    picked = scratch + MOST_EXPERTS
    for r in range(task * _ROWS_PER_TASK, min(rows, (task + 1) * _ROWS_PER_TASK)):
        source = row(logits, r if r < live[0] else 0)
        _rank(source, experts, row(chosen, r), top, scratch)
        for rank in range(top):
            picked[rank] = source[row(chosen, r)[rank]]
        over_all = _sum_of_powers(source, experts, picked[0])
        total = _sum_of_powers(picked, top, picked[0]) if normalize and not math.isnan(over_all) else over_all
        for i in range(0, top, LANES):
            store_some(row(shares, r) + i, exp(load(picked + i) - picked[0]) / total, top - i)
    return 0


@inline
def _rank(logits: Floats, experts: int, chosen: Ints, top: int, left: Floats) -> None:
    """In `left`, an expert that can still be chosen is at least _LOWEST, whatever its logit, and others are below."""
    for i in range(0, experts, LANES):
        store(left + i, splat(-math.inf))
        store_some(left + i, maximum(load_some(logits + i, experts - i, 0.0), _LOWEST), experts - i)
    for rank in range(top):
        peaks = splat(_LOWEST)
        for i in range(0, experts, LANES):
            peaks = maximum(load(left + i), peaks)
        peak, expert = lane_max(peaks), 0
        while not any_lane(load(left + expert) == peak):
            expert += LANES
        while left[expert] != peak:
            expert += 1
        chosen[rank], left[expert] = expert, -math.inf


@inline
def _sum_of_powers(logits: Floats, count: int, peak: float) -> float:
    totals = zeros()
    for i in range(0, count, LANES):
        totals += exp(load_some(logits + i, count - i, -math.inf) - peak)
    return float(lane_sum(totals))


@Kernel
def _add_experts(
    r: int,
    scratch: Floats,
    products: FloatRows,
    top: int,
    width: int,
    shares: FloatRows,
    shared: FloatRows,
    gate: FloatRows,
    out: FloatRows,
) -> int:
    opening = sigmoid(splat(row(gate, r)[0]))
    for i in range(0, width, LANES):
        total = zeros()
        for rank in range(top):
            total = fma(load_some(row(products, r) + rank * width + i, width - i, 0.0), row(shares, r)[rank], total)
        total = fma(load_some(row(shared, r) + i, width - i, 0.0), opening, total)
        store_some(row(out, r) + i, load_some(row(out, r) + i, width - i, 0.0) + total, width - i)
    return 0
