"""Top-k routing for a mixture of experts, and the weighted sum of the experts' outputs.

Experts are ranked by their logits, and the lower number wins a tie. Every sum over a row's experts runs in rank order,
so it does not depend on which other rows those experts served.
"""

import math

import torch

from .._shared import MAX_EXPERTS, check_shared_expert
from .runtime.checks import check, output
from .runtime.kernel import Kernel
from .runtime.thread_pool import Runner, submit
from .simd.elementary import exp, sigmoid
from .simd.memory import FloatRows, Floats, IntRows, Ints, load, load_masked, row, store, store_masked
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
    """Each row's `top` experts as int32, best first, and their routing weights.

    The weights are the softmax over the chosen experts, or without `normalize` over all. A row with a NaN gets valid
    expert numbers and NaN weights. If `live` holds one int32, the rows from that number on are padding: they are routed
    like the first row, so that they cause no extra expert to be read.
    """
    check("logits", logits, None, None)
    rows, experts = logits.shape
    if not 0 < top <= experts <= MAX_EXPERTS:
        raise ValueError(f"{top} of {experts} experts cannot be chosen; there may be up to {MAX_EXPERTS}")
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
    weights: FloatRows,
) -> int:
    top_logits = scratch + MAX_EXPERTS
    for r in range(task * _ROWS_PER_TASK, min(rows, (task + 1) * _ROWS_PER_TASK)):
        source = row(logits, r if r < live[0] else 0)
        _top_k(source, experts, row(chosen, r), top, scratch)
        for rank in range(top):
            top_logits[rank] = source[row(chosen, r)[rank]]
        sum_of_all = _sum_exp(source, experts, top_logits[0])
        total = _sum_exp(top_logits, top, top_logits[0]) if normalize and not math.isnan(sum_of_all) else sum_of_all
        for i in range(0, top, LANES):
            store_masked(row(weights, r) + i, exp(load(top_logits + i) - top_logits[0]) / total, top - i)
    return 0


@inline
def _top_k(logits: Floats, experts: int, chosen: Ints, top: int, candidates: Floats) -> None:
    """`candidates` holds the logits, with NaN and -inf raised to _LOWEST. Chosen experts and padding are -inf."""
    for i in range(0, experts, LANES):
        store(candidates + i, splat(-math.inf))
        store_masked(candidates + i, maximum(load_masked(logits + i, experts - i, 0.0), _LOWEST), experts - i)
    for rank in range(top):
        maxima = splat(_LOWEST)
        for i in range(0, experts, LANES):
            maxima = maximum(load(candidates + i), maxima)
        max_logit, expert = lane_max(maxima), 0
        while not any_lane(load(candidates + expert) == max_logit):
            expert += LANES
        while candidates[expert] != max_logit:
            expert += 1
        chosen[rank], candidates[expert] = expert, -math.inf


@inline
def _sum_exp(logits: Floats, count: int, max_logit: float) -> float:
    totals = zeros()
    for i in range(0, count, LANES):
        totals += exp(load_masked(logits + i, count - i, -math.inf) - max_logit)
    return float(lane_sum(totals))


@Kernel
def _add_experts(
    r: int,
    scratch: Floats,
    products: FloatRows,
    top: int,
    width: int,
    weights: FloatRows,
    shared: FloatRows,
    gate: FloatRows,
    out: FloatRows,
) -> int:
    shared_weight = sigmoid(splat(row(gate, r)[0]))
    for i in range(0, width, LANES):
        total = zeros()
        for rank in range(top):
            total = fma(load_masked(row(products, r) + rank * width + i, width - i, 0.0), row(weights, r)[rank], total)
        total = fma(load_masked(row(shared, r) + i, width - i, 0.0), shared_weight, total)
        store_masked(row(out, r) + i, load_masked(row(out, r) + i, width - i, 0.0) + total, width - i)
    return 0
