"""An entry point with the signature of flash-linear-attention's `chunk_gated_delta_rule`, for inference."""

from collections.abc import Sequence

import torch

from .batch import StateBatch
from .chunked import OpenChunks, chunked_delta_rule
from .delta import gated_delta_rule
from .gates import gates


def chunk_gated_delta_rule(
    q: torch.Tensor,
    k: torch.Tensor,
    v: torch.Tensor,
    g: torch.Tensor,
    beta: torch.Tensor,
    scale: float | None = None,
    initial_state: torch.Tensor | None = None,
    output_final_state: bool = False,
    use_qk_l2norm_in_kernel: bool = False,
    use_beta_sigmoid_in_kernel: bool = False,
    allow_neg_eigval: bool = False,
    state_v_first: bool = False,
    cu_seqlens: torch.Tensor | None = None,
    cu_seqlens_cpu: torch.Tensor | None = None,
    *,
    use_gate_in_kernel: bool = False,
    A_log: torch.Tensor | None = None,
    dt_bias: torch.Tensor | None = None,
    snapshot_positions: Sequence[int] | None = None,
    chunked: bool = False,
) -> tuple[torch.Tensor | None, ...]:
    """(outputs, final states or None), and with `snapshot_positions` a third result: their FP32 states.

    q and k are [B, T, key heads, K], v is [B, T, heads, V], and g and beta are [B, T, heads]. A snapshot position p
    counts along the B * T packed tokens, and names the state of the sequence that holds token p - 1, just after it.

    A sequence may be cut anywhere and continued from its state with the same bits. With `chunked`, which runs on
    tensor cores, that holds for cuts at multiples of 16 only. `cu_seqlens_cpu` is accepted and not needed.
    """
    if v.ndim != 4 or q.ndim != 4:
        raise ValueError(f"q and v must be [B, T, heads, size], not {list(q.shape)} and {list(v.shape)}")
    if torch.is_grad_enabled() and any(each.requires_grad for each in (q, k, v, g, beta)):
        raise ValueError("there is no backward pass: call this under torch.no_grad()")
    if allow_neg_eigval and not use_beta_sigmoid_in_kernel:
        raise ValueError("allow_neg_eigval needs use_beta_sigmoid_in_kernel")
    if use_gate_in_kernel and A_log is None:
        raise ValueError("use_gate_in_kernel needs A_log")
    shape, batch = v.shape, _batch(v, cu_seqlens, snapshot_positions or ())
    q, k, v, g, beta = (each.flatten(0, 1).contiguous() for each in (q, k, v, g, beta))
    if use_gate_in_kernel or use_beta_sigmoid_in_kernel:
        zeros = g.new_zeros(shape[2])
        log_decay, sigmoid_beta = gates(
            g, beta, zeros if A_log is None else A_log, zeros if dt_bias is None else dt_bias
        )
        g = log_decay if use_gate_in_kernel else g
        beta = sigmoid_beta * (2 if allow_neg_eigval else 1) if use_beta_sigmoid_in_kernel else beta

    sizes = shape[2], k.shape[2], shape[3]
    pool = v.new_zeros((len(batch) + len(snapshot_positions or ()), *sizes), dtype=torch.float32)
    running, snapshots = (pool.mT if state_v_first else pool).tensor_split([len(batch)])
    if initial_state is not None:
        if initial_state.shape != running.shape:
            raise ValueError(f"initial_state must be {list(running.shape)}, not {list(initial_state.shape)}")
        running.copy_(initial_state)

    out, normalize = torch.empty_like(v), use_qk_l2norm_in_kernel
    if chunked:
        opened = OpenChunks.empty(len(batch), k.shape[1], *sizes, device=v.device), batch.slots * 0, batch.slots
        chunked_delta_rule(q, k, v, g, beta, pool, batch, *opened, scale=scale, normalize=normalize, out=out)
    else:
        gated_delta_rule(q, k, v, g, beta, pool, batch, scale=scale, normalize=normalize, out=out)
    results = out.view(shape), running.contiguous() if output_final_state else None
    return results if snapshot_positions is None else (*results, snapshots.contiguous())


def _batch(v: torch.Tensor, cu_seqlens: torch.Tensor | None, positions: Sequence[int]) -> StateBatch:
    count, length = v.shape[:2]
    if cu_seqlens is not None and count != 1:
        raise ValueError(f"with cu_seqlens the sequences are packed, so B must be 1, not {count}")
    if len(set(positions)) != len(positions) or not all(0 < position <= count * length for position in positions):
        raise ValueError(f"snapshot_positions must be distinct and from 1 to {count * length}, not {list(positions)}")
    starts = torch.arange(count + 1, device=v.device) * length if cu_seqlens is None else cu_seqlens.to(v.device)
    slots = torch.arange(len(starts) - 1 + len(positions), dtype=torch.int32, device=v.device)
    snapshots = slots.new_full((count * length,), -1)
    if positions:
        snapshots[[position - 1 for position in positions]] = slots[len(starts) - 1 :]
    return StateBatch(starts.to(torch.int32).contiguous(), slots[: len(starts) - 1], snapshots)
