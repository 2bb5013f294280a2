"""Top-k routing for a mixture of experts, and the weighted sum of the experts' outputs. A program has one row.

Experts are ranked by their logits, and the lower number wins a tie. Their outputs are added in rank order.
"""

import torch
import triton.language as tl

from .._shared import MAX_EXPERTS, check_shared_expert
from .checks import FP32, INT32, aligned, check, strided
from .language import LOWEST, AlignedPointer, AnyPointer, Kernel, block_size, cdiv, row, sigmoid, store

_COLUMNS = 512


def route(
    logits: torch.Tensor,
    top: int,
    *,
    normalize: bool = True,
    live: torch.Tensor | None = None,
    out: tuple[torch.Tensor, torch.Tensor] | None = None,
) -> tuple[torch.Tensor, torch.Tensor]:
    """Each row's `top` experts as int32, best first, and their routing weights.

    The weights are the softmax over the chosen experts, or without `normalize` over all. A row with a NaN gets valid
    expert numbers and NaN weights. If `live` holds one int32, the rows from that number on are padding: they are routed
    like the first row, so that they cause no extra expert to be read.
    """
    source = strided("logits", logits, None, None)
    rows, experts = logits.shape
    if not 0 < top <= experts <= MAX_EXPERTS:
        raise ValueError(f"{top} of {experts} experts cannot be chosen; there may be up to {MAX_EXPERTS}")
    chosen, shares = out or (logits.new_empty((rows, top), dtype=dtype) for dtype in (torch.int32, torch.float32))
    targets = *strided("out", chosen, rows, top, dtypes=INT32), *strided("out", shares, rows, top, dtypes=FP32)
    live = chosen.new_full((1,), rows) if live is None else live
    check("live", live, 1, dtypes=INT32)
    block = block_size(experts)
    _route[rows](*source, live, *targets, experts, top, normalize, block, num_warps=1 if block <= 512 else 4)
    return chosen, shares


def add_experts(
    out: torch.Tensor,
    products: torch.Tensor,
    shares: torch.Tensor,
    shared: torch.Tensor | None = None,
    gate: torch.Tensor | None = None,
) -> None:
    """Add to `out` the experts' `products` [rows, top, width], weighted by their routing weights, `shares`.

    If the model has a shared expert, its output `shared` is added too, weighted by sigmoid(`gate` [rows, 1]).
    """
    check_shared_expert(shared, gate)
    check("products", products, None, None, None)
    rows, top, width = products.shape
    source = aligned("products", products, rows, top, width)
    _add_experts[rows, cdiv(width, _COLUMNS)](
        *source,
        *strided("shares", shares, rows, top, dtypes=FP32),
        *(source if shared is None else aligned("shared", shared, rows, width)),
        *(source if gate is None else strided("gate", gate, rows, 1)),
        *aligned("out", out, rows, width),
        top,
        width,
        shared is not None,
        _COLUMNS,
    )


@Kernel
def _route(
    logits: AnyPointer,
    logits_stride: tl.int64,
    live: AnyPointer,
    chosen: AnyPointer,
    chosen_stride: tl.int64,
    weights: AnyPointer,
    weights_stride: tl.int64,
    EXPERTS: tl.constexpr,
    TOP: tl.constexpr,
    NORMALIZE: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    r, expert = tl.program_id(0), tl.arange(0, BLOCK)
    source = logits + tl.where(r < tl.load(live), r, 0) * logits_stride
    values = tl.load(source + expert, expert < EXPERTS, -float("inf")).to(tl.float32)
    # NaN and -inf logits are raised to LOWEST, so that they still rank above chosen experts and padding, at -inf.
    candidates = tl.where(expert < EXPERTS, tl.where(values > LOWEST, values, LOWEST), -float("inf"))
    exps, ranks = tl.exp(values - tl.max(candidates)), tl.full((BLOCK,), TOP, tl.int32)
    for rank in range(TOP):
        best = expert == tl.min(tl.where(candidates == tl.max(candidates), expert, BLOCK))
        candidates, ranks = tl.where(best, -float("inf"), candidates), tl.where(best, rank, ranks)
    taken = ranks < TOP
    total = tl.sum(exps * taken.to(tl.float32) if NORMALIZE else exps)  # A product, so that any NaN spreads.
    tl.store(chosen + r * chosen_stride + ranks, expert, taken)
    tl.store(weights + r * weights_stride + ranks, exps / total, taken)


@Kernel
def _add_experts(
    products: AlignedPointer,
    products_stride: tl.int64,
    weights: AnyPointer,
    weights_stride: tl.int64,
    shared: AlignedPointer,
    shared_stride: tl.int64,
    gate: AnyPointer,
    gate_stride: tl.int64,
    out: AlignedPointer,
    out_stride: tl.int64,
    TOP: tl.constexpr,
    WIDTH: tl.constexpr,
    SHARED: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    r, column = tl.program_id(0), tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)
    inside, total = column < WIDTH, tl.full((COLUMNS,), 0, tl.float32)
    for rank in tl.static_range(TOP):
        product = tl.load(row(products, products_stride, r) + rank * WIDTH + column, inside, 0.0).to(tl.float32)
        total = tl.fma(product, tl.load(weights + r * weights_stride + rank), total)
    if SHARED:
        shared_weight = sigmoid(tl.load(gate + r * gate_stride).to(tl.float32))
        total = tl.fma(
            tl.load(row(shared, shared_stride, r) + column, inside, 0.0).to(tl.float32), shared_weight, total
        )
    pointers = row(out, out_stride, r) + column
    store(pointers, tl.load(pointers, inside, 0.0).to(tl.float32) + total, inside)
