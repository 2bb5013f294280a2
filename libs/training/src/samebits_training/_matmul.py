"""The differentiable matrix products: linear layers, experts, and the LM head with its log-softmax.

The forward pass is the engine's kernel on the bfloat16 rounding of a weight. A weight is packed anew each time, as
autocast casts it anew, so no optimiser can leave a stale copy behind. The backward pass treats every rounding as the
identity, and multiplies in plain torch.
"""

from collections.abc import Iterator
from typing import Any, cast

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.autograd.function import once_differentiable

from ._backend import Backend

_LOGITS_AT_A_TIME = 1 << 26  # 256 MiB.


def linear(x: Tensor, weight: Tensor, backend: Backend, dtype: torch.dtype, onto: Tensor | None = None) -> Tensor:
    """x @ weight.T in `dtype`, or its sum with `onto`, which the kernel adds before it rounds."""
    return cast(Tensor, _Linear.apply(x, weight, onto, backend, dtype))  # type: ignore[no-untyped-call]


def expert_linear(x: Tensor, weights: Tensor, chosen: Tensor, backend: Backend, dtype: torch.dtype) -> Tensor:
    """[rows, top_k, outputs], from x of [rows, inputs] or [rows, top_k, inputs] and [experts, outputs, inputs]."""
    return cast(Tensor, _ExpertLinear.apply(x, weights, chosen, backend, dtype))  # type: ignore[no-untyped-call]


def token_logprobs(hidden: Tensor, head: Tensor, targets: Tensor, scale: float, backend: Backend) -> Tensor:
    """log_softmax(scale * hidden @ head.T) at each row's target. The logits of all rows are never in memory at once."""
    return cast(Tensor, _TokenLogprobs.apply(hidden, head, targets, scale, backend))  # type: ignore[no-untyped-call]


def _pack(weight: Tensor, backend: Backend) -> Any:
    packed = backend.kernels.empty_weight(len(weight), weight.shape[1], torch.bfloat16)
    backend.kernels.fill_weight(packed, 0, weight.detach())
    return packed


class _Linear(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, x: Tensor, weight: Tensor, onto: Tensor | None, backend: Backend, dtype: torch.dtype
    ) -> Tensor:
        ctx.dtype = backend.gradient
        ctx.save_for_backward(x if weight.requires_grad else None, weight)
        out = backend.empty((len(x), len(weight)), dtype) if onto is None else backend.copy(onto)
        return backend.kernels.linear(x.detach(), _pack(weight, backend), out=out, add=onto is not None)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        (x, weight), cast_gradient = ctx.saved_tensors, gradient.to(ctx.dtype)
        of_x = cast_gradient @ weight.to(ctx.dtype) if ctx.needs_input_grad[0] else None
        of_weight = cast_gradient.T @ x.to(ctx.dtype) if ctx.needs_input_grad[1] else None
        return of_x, of_weight, gradient if ctx.needs_input_grad[2] else None, None, None


class _ExpertLinear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weights: Tensor, chosen: Tensor, backend: Backend, dtype: torch.dtype) -> Tensor:
        ctx.dtype = backend.gradient
        ctx.save_for_backward(x, weights, chosen)
        (experts, outputs, inputs), kernels = weights.shape, backend.kernels
        packed = kernels.empty_experts(experts, outputs, inputs, torch.bfloat16, gated=False)
        for expert, matrix in enumerate(weights.detach()):
            kernels.fill_expert(packed, expert, matrix)
        out = x.new_empty((*chosen.shape, outputs), dtype=dtype)
        return kernels.expert_linear(x.detach(), packed, chosen, out=out)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        """The pairs of a row and one of its experts are sorted by expert, for one grouped product."""
        x, weights, chosen = ctx.saved_tensors
        experts, order = chosen.flatten().sort(stable=True)
        numbers = torch.arange(len(weights), dtype=experts.dtype, device=experts.device)
        ends = torch.searchsorted(experts, numbers, right=True, out_int32=True)
        by_expert = gradient.flatten(0, 1).index_select(0, order).to(ctx.dtype)
        of_x = of_weights = None
        if ctx.needs_input_grad[0]:
            pairs = F.grouped_mm(by_expert, weights.to(ctx.dtype), offs=ends).index_select(0, order.argsort())
            pairs = pairs.unflatten(0, chosen.shape)
            of_x = pairs if x.ndim == 3 else pairs.sum(1, dtype=torch.float32)
        if ctx.needs_input_grad[1]:
            inputs = x.flatten(0, -2).index_select(0, order if x.ndim == 3 else order // chosen.shape[1])
            of_weights = F.grouped_mm(by_expert.T, inputs.to(ctx.dtype), offs=ends)
        return of_x, of_weights, None, None, None


class _TokenLogprobs(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, hidden: Tensor, head: Tensor, targets: Tensor, scale: float, backend: Backend) -> Tensor:
        ctx.scale, ctx.backend = scale, backend
        ctx.save_for_backward(hidden, head, targets)
        tiles = _tiles(hidden, head, scale, backend)
        return torch.cat([logprobs.gather(1, targets[rows, None]) for rows, logprobs in tiles]).flatten()

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        """The logits are computed again, but not for rows that the loss leaves out, such as those of a prompt."""
        (hidden, head, targets), dtype = ctx.saved_tensors, ctx.backend.gradient
        of_hidden = torch.zeros_like(hidden)
        of_head = torch.zeros_like(head, dtype=torch.float32) if ctx.needs_input_grad[1] else None
        used = gradient.nonzero().flatten()
        hidden, targets, gradient = hidden[used], targets[used, None], gradient[used, None] * ctx.scale
        cast_head = head.to(dtype)
        for rows, logprobs in _tiles(hidden, head, ctx.scale, ctx.backend):
            of_logits = logprobs.exp_().mul_(-gradient[rows]).scatter_add_(1, targets[rows], gradient[rows]).to(dtype)
            of_hidden[used[rows]] = (of_logits @ cast_head).to(of_hidden.dtype)
            if of_head is not None and dtype == torch.float32:
                of_head.addmm_(of_logits.T, hidden[rows])
            elif of_head is not None:
                of_head += of_logits.T @ hidden[rows].to(dtype)
        return of_hidden, of_head, None, None, None


def _tiles(hidden: Tensor, head: Tensor, scale: float, backend: Backend) -> Iterator[tuple[slice, Tensor]]:
    """Some rows at a time, with their log-probabilities for the whole vocabulary. Each tile overwrites the last."""
    packed, size = _pack(head, backend), max(1, _LOGITS_AT_A_TIME // len(head))
    buffer = backend.empty((min(size, len(hidden)), len(head)))
    for first in range(0, len(hidden), size):
        rows = hidden.detach()[first : first + size]
        logits = backend.kernels.linear(rows, packed, out=buffer[: len(rows)])
        yield slice(first, first + size), backend.log_softmax(logits if scale == 1 else logits.mul_(scale))
