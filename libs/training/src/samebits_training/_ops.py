"""The differentiable operations other than matrix products.

Each is written twice. The `kernel` is the engine's, and gives the values. The `formula` is the same function in plain
torch, and gives the gradients: the backward pass evaluates it on the saved inputs, so nothing else is kept in memory.
"""

from collections.abc import Callable
from typing import Any, cast

import torch
import torch.nn.functional as F
from torch import Tensor

from samebits_engine.modeling import CONV_WIDTH, Activation, MoeConfig
from samebits_row_kernels import PAGE_TOKENS

from . import _delta_rule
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


def _apply(kernel: Function, formula: Function, *inputs: Tensor | None) -> Tensor:
    """The formula gets its inputs in FP32. The last ones may be None, and are then left out."""
    return cast(Tensor, _KernelWithFormula.apply(kernel, formula, *(each for each in inputs if each is not None)))


def _copy(x: Tensor) -> Tensor:
    """For a kernel that works in place."""
    return x.clone(memory_format=torch.contiguous_format)


def embed(tokens: Tensor, weight: Tensor, backend: Backend) -> Tensor:
    """Only the rows that are looked up are packed, which rounds them as the engine does."""

    def kernel(rows: Tensor) -> Tensor:
        packed = backend.kernels.empty_weight(*rows.shape, torch.bfloat16)
        backend.kernels.fill_weight(packed, 0, rows)
        numbers = torch.arange(len(rows), dtype=torch.int32, device=backend.device)
        return backend.kernels.embed(numbers, packed, out=backend.empty(*rows.shape))

    return _apply(kernel, lambda rows: rows, F.embedding(tokens, weight))


def add_bias(x: Tensor, bias: Tensor, backend: Backend) -> Tensor:
    def kernel(x: Tensor, bias: Tensor) -> Tensor:
        backend.kernels.add_bias(out := _copy(x), bias)
        return out

    return _apply(kernel, torch.add, x, bias.float())


def rms_norm(
    x: Tensor,
    scale: Tensor,
    eps: float,
    backend: Backend,
    dtype: torch.dtype,
    gate: Tensor | None = None,
    activation: Activation = "silu",
) -> Tensor:
    """Over each group of len(scale) columns. With a `gate`, the result is multiplied by its activation."""

    def kernel(x: Tensor, scale: Tensor, gate: Tensor | None = None) -> Tensor:
        out = backend.empty(*x.shape, dtype)
        return backend.kernels.rms_norm(x, scale, eps, gate=gate, activation=activation, out=out)

    def formula(x: Tensor, scale: Tensor, gate: Tensor | None = None) -> Tensor:
        normed = F.rms_norm(x.unflatten(1, (-1, len(scale))), scale.shape, scale, eps).flatten(1)
        return normed if gate is None else normed * (F.silu(gate) if activation == "silu" else gate.sigmoid())

    return _apply(kernel, formula, x, scale.float(), gate)


def silu_and_mul(gate: Tensor, up: Tensor, backend: Backend) -> Tensor:
    """From FP32, which gives the bits of the engine's fused SwiGLU."""

    def kernel(gate: Tensor, up: Tensor) -> Tensor:
        backend.kernels.silu_and_mul(out := _copy(gate), up)
        return out.to(backend.operand)

    return _apply(kernel, lambda gate, up: F.silu(gate) * up, gate, up)


def rotate(x: Tensor, batch: Batch) -> Tensor:
    """RoPE, for x of [rows, heads, size]."""

    def kernel(x: Tensor) -> Tensor:
        batch.backend.kernels.rotate(out := _copy(x), batch.angles)
        return out

    def formula(x: Tensor) -> Tensor:
        (cos, sin), pairs = batch.angles[:, :, None].unbind(1), batch.angles.shape[2]
        low, high, rest = x.split([pairs, pairs, x.shape[2] - 2 * pairs], dim=2)
        return torch.cat([low * cos - high * sin, high * cos + low * sin, rest], dim=2)

    return _apply(kernel, formula, x)


def attend(q: Tensor, k: Tensor, v: Tensor, gate: Tensor | None, batch: Batch) -> Tensor:
    """Causal attention. All are [rows, heads, size]. With a `gate`, the result is multiplied by its sigmoid."""
    backend = batch.backend

    def kernel(q: Tensor, k: Tensor, v: Tensor, gate: Tensor | None = None) -> Tensor:
        cache = k.new_empty((2, k.shape[1], batch.pages, PAGE_TOKENS * k.shape[2]), dtype=torch.bfloat16)
        backend.kernels.store_kv(k, v, cache, batch.paged)
        return backend.kernels.attend(q, cache, batch.paged, gate=gate, out=q.new_empty(q.shape))

    def padded(*qkv: Tensor) -> Tensor:
        q, k, v = (each.transpose(1, 2).to(backend.gradient) for each in qkv)
        return F.scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=True).transpose(1, 2)

    def formula(q: Tensor, k: Tensor, v: Tensor, gate: Tensor | None = None) -> Tensor:
        mixed = batch.by_sequence(padded, q, k, v)
        return mixed if gate is None else mixed * gate.sigmoid()

    return _apply(kernel, formula, q, k, v, gate)


def causal_conv(x: Tensor, weight: Tensor, batch: Batch, dtype: torch.dtype) -> Tensor:
    """x is [rows, channels] and weight is [channels, 1, taps]. SiLU follows."""

    def kernel(x: Tensor, weight: Tensor) -> Tensor:
        taps = batch.backend.empty(CONV_WIDTH, x.shape[1]).copy_(weight[:, 0].T)
        states = taps.new_zeros(batch.sequences, CONV_WIDTH - 1, x.shape[1])
        out = batch.backend.empty(*x.shape, dtype)
        return batch.backend.kernels.causal_conv(x, taps, states, batch.recurrent, out=out)

    def padded(x: Tensor, weight: Tensor) -> Tensor:
        """As an image of one row, whose channels come last in memory."""
        image = F.pad(x, (0, 0, CONV_WIDTH - 1, 0))[:, None].permute(0, 3, 1, 2)
        return F.silu(F.conv2d(image, weight[:, None], groups=len(weight))).permute(0, 2, 3, 1).flatten(1, 2)

    return _apply(kernel, lambda x, weight: batch.by_sequence(lambda x: padded(x, weight), x), x, weight.float())


def gated_delta_rule(
    q: Tensor, k: Tensor, v: Tensor, a: Tensor, b: Tensor, a_log: Tensor, dt_bias: Tensor, batch: Batch
) -> Tensor:
    """q and k are [rows, key heads, K], v is [rows, heads, V], and a and b are [rows, heads]."""
    kernels, sizes = batch.backend.kernels, (q.shape[1], v.shape[1], q.shape[2], v.shape[2])

    def kernel(q: Tensor, k: Tensor, v: Tensor, a: Tensor, b: Tensor, a_log: Tensor, dt_bias: Tensor) -> Tensor:
        states = (
            a_log.new_zeros(batch.sequences, *sizes[1:]),
            batch.recurrent,
            kernels.open_chunks(batch.sequences, *sizes),
        )
        out = v.new_empty(v.shape, dtype=batch.backend.operand)
        return kernels.gated_delta_rule((q, k, v, _copy(a), _copy(b)), (a_log, dt_bias), *states, out=out)

    def formula(q: Tensor, k: Tensor, v: Tensor, a: Tensor, b: Tensor, a_log: Tensor, dt_bias: Tensor) -> Tensor:
        log_decay = -a_log.exp() * F.softplus(a + dt_bias)
        return batch.by_sequence(_delta_rule.for_device(v.device), q, k, v, log_decay, b.sigmoid())

    return _apply(kernel, formula, q, k, v, a, b, a_log.float(), dt_bias.float())


def route(logits: Tensor, config: MoeConfig, backend: Backend) -> tuple[Tensor, Tensor]:
    """Each row's experts and their routing weights, both [rows, top_k]. The experts are the engine's own choice."""
    chosen, shares = (logits.new_empty(len(logits), config.top_k, dtype=each) for each in (torch.int32, torch.float32))
    live = chosen.new_full((1,), len(logits))
    backend.kernels.route(logits.detach(), config.top_k, normalize=config.renormalize, live=live, out=(chosen, shares))

    def formula(logits: Tensor) -> Tensor:
        columns = chosen.long()
        return logits.gather(1, columns).softmax(1) if config.renormalize else logits.softmax(1).gather(1, columns)

    return chosen, _apply(lambda logits: shares, formula, logits)


def add_experts(
    residual: Tensor, products: Tensor, shares: Tensor, shared: Tensor | None, gate: Tensor | None, backend: Backend
) -> Tensor:
    """The sum of the residual, the weighted `products` of [rows, top_k, hidden], and the gated shared expert."""

    def kernel(residual: Tensor, *terms: Tensor) -> Tensor:
        backend.kernels.add_experts(out := _copy(residual), *terms)
        return out

    def formula(residual: Tensor, products: Tensor, shares: Tensor, *shared_and_gate: Tensor) -> Tensor:
        total = residual + (products * shares[..., None]).sum(1)
        return total + shared_and_gate[0] * shared_and_gate[1].sigmoid() if shared_and_gate else total

    return _apply(kernel, formula, residual, products, shares, shared, gate)
