"""The differentiable operations other than matrix products.

Each is written twice. The `kernel` is the engine's, and gives the values. The `formula` is the same function in plain
torch, and gives the gradients: the backward pass evaluates it on the saved inputs, so nothing else is kept in memory.
"""

from collections.abc import Callable
from typing import Any, cast

import torch
import torch.nn.functional as F
from torch import Tensor

from samebits_engine.modeling import MoeConfig

from ._backend import Backend
from ._batch import Batch

Function = Callable[..., Tensor]


class _KernelWithFormula(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, kernel: Function, formula: Function, *inputs: Tensor) -> Tensor:
        ctx.formula = formula
        ctx.save_for_backward(*inputs)
        return kernel(*(each.detach() for each in inputs))

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        needed = ctx.needs_input_grad[2:]
        inputs = [
            each.detach().float().requires_grad_(need) for each, need in zip(ctx.saved_tensors, needed, strict=True)
        ]
        with torch.enable_grad(), torch.autocast(gradient.device.type, enabled=False):
            result = ctx.formula(*inputs)
            found = iter(torch.autograd.grad(result, [each for each in inputs if each.requires_grad], gradient))
        return None, None, *(next(found) if need else None for need in needed)


def kernel_with_formula(kernel: Function, formula: Function, *inputs: Tensor | None) -> Tensor:
    """The formula gets its inputs in FP32. The last ones may be None, and are then left out."""
    return cast(Tensor, _KernelWithFormula.apply(kernel, formula, *(each for each in inputs if each is not None)))  # type: ignore[no-untyped-call]


def embed(tokens: Tensor, weight: Tensor, backend: Backend) -> Tensor:
    """Only the rows that are looked up are packed, which rounds them as the engine does."""

    def kernel(rows: Tensor) -> Tensor:
        packed = backend.kernels.empty_weight(len(rows), rows.shape[1], torch.bfloat16)
        backend.kernels.fill_weight(packed, 0, rows)
        numbers = torch.arange(len(rows), dtype=torch.int32, device=backend.device)
        return backend.kernels.embed(numbers, packed, out=backend.empty(rows.shape))

    return kernel_with_formula(kernel, lambda rows: rows, F.embedding(tokens, weight))


def add_bias(x: Tensor, bias: Tensor, backend: Backend) -> Tensor:
    def kernel(x: Tensor, bias: Tensor) -> Tensor:
        backend.kernels.add_bias(out := backend.copy(x), bias)
        return out

    return kernel_with_formula(kernel, torch.add, x, bias.float())


def rms_norm(x: Tensor, scale: Tensor, eps: float, backend: Backend, dtype: torch.dtype) -> Tensor:
    """Over each group of len(scale) columns: a whole row, or a head."""

    def kernel(x: Tensor, scale: Tensor) -> Tensor:
        return backend.kernels.rms_norm(x, scale, eps, out=backend.empty(x.shape, dtype))

    def formula(x: Tensor, scale: Tensor) -> Tensor:
        return F.rms_norm(x.unflatten(1, (-1, len(scale))), scale.shape, scale, eps).flatten(1)

    return kernel_with_formula(kernel, formula, x, scale.float())


def silu_and_mul(gate: Tensor, up: Tensor, backend: Backend) -> Tensor:
    """From FP32, which gives the bits of the engine's fused SwiGLU."""

    def kernel(gate: Tensor, up: Tensor) -> Tensor:
        backend.kernels.silu_and_mul(out := backend.copy(gate), up)
        return out.to(backend.operand)

    return kernel_with_formula(kernel, lambda gate, up: F.silu(gate) * up, gate, up)


def rotate(x: Tensor, batch: Batch) -> Tensor:
    """RoPE, for x of [rows, heads, size]."""

    def kernel(x: Tensor) -> Tensor:
        batch.backend.kernels.rotate(out := x.clone(memory_format=torch.contiguous_format), batch.angles)
        return out

    def formula(x: Tensor) -> Tensor:
        (cos, sin), pairs = batch.angles[:, :, None].unbind(1), batch.angles.shape[2]
        low, high, rest = x.split([pairs, pairs, x.shape[2] - 2 * pairs], dim=2)
        return torch.cat([low * cos - high * sin, high * cos + low * sin, rest], dim=2)

    return kernel_with_formula(kernel, formula, x)


def attend(q: Tensor, k: Tensor, v: Tensor, gate: Tensor | None, batch: Batch) -> Tensor:
    """Causal attention. All are [rows, heads, size]. With a `gate`, the result is multiplied by its sigmoid."""
    backend = batch.backend

    def kernel(q: Tensor, k: Tensor, v: Tensor, gate: Tensor | None = None) -> Tensor:
        backend.kernels.store_kv(k, v, cache := batch.empty_cache(k), batch.paged)
        return backend.kernels.attend(q, cache, batch.paged, gate=gate, out=q.new_empty(q.shape))

    def padded(*qkv: Tensor) -> Tensor:
        q, k, v = (each.transpose(1, 2).to(backend.gradient) for each in qkv)
        return F.scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=True).transpose(1, 2)

    def formula(q: Tensor, k: Tensor, v: Tensor, gate: Tensor | None = None) -> Tensor:
        mixed = batch.by_sequence(padded, q, k, v)
        return mixed if gate is None else mixed * gate.sigmoid()

    return kernel_with_formula(kernel, formula, q, k, v, gate)


def route(logits: Tensor, config: MoeConfig, backend: Backend) -> tuple[Tensor, Tensor]:
    """Each row's experts and their routing weights, both [rows, top_k]. The experts are the engine's own choice."""
    chosen, shares = (logits.new_empty(len(logits), config.top_k, dtype=each) for each in (torch.int32, torch.float32))
    live = chosen.new_full((1,), len(logits))
    backend.kernels.route(logits.detach(), config.top_k, normalize=config.renormalize, live=live, out=(chosen, shares))

    def formula(logits: Tensor) -> Tensor:
        columns = chosen.long()
        return logits.gather(1, columns).softmax(1) if config.renormalize else logits.softmax(1).gather(1, columns)

    return chosen, kernel_with_formula(lambda logits: shares, formula, logits)


def add_experts(
    residual: Tensor, products: Tensor, shares: Tensor, shared: Tensor | None, gate: Tensor | None, backend: Backend
) -> Tensor:
    """The sum of the residual, the weighted `products` of [rows, top_k, hidden], and the gated shared expert."""

    def kernel(residual: Tensor, *terms: Tensor) -> Tensor:
        backend.kernels.add_experts(out := backend.copy(residual), *terms)
        return out

    def formula(residual: Tensor, products: Tensor, shares: Tensor, *shared_and_gate: Tensor) -> Tensor:
        total = residual + (products * shares[..., None]).sum(1)
        return total + shared_and_gate[0] * shared_and_gate[1].sigmoid() if shared_and_gate else total

    return kernel_with_formula(kernel, formula, residual, products, shares, shared, gate)
