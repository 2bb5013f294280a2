"""The gated delta rule for the backward pass, where only its gradients matter.

q and k are [sequences, tokens, key heads, K], and are normalised here. v is [sequences, tokens, heads, V]. g, the log
of the decay, and beta are [sequences, tokens, heads]. Each sequence starts from a state of zeros.
"""

import importlib.util
from collections.abc import Callable
from typing import cast

import torch
import torch.nn.functional as F
from torch import Tensor

_CHUNK_TOKENS = 64
_EPS = 1e-6


def for_device(device: torch.device) -> Callable[[Tensor, Tensor, Tensor, Tensor, Tensor], Tensor]:
    return with_fla if device.type == "cuda" and importlib.util.find_spec("fla") else in_chunks


def with_fla(q: Tensor, k: Tensor, v: Tensor, g: Tensor, beta: Tensor) -> Tensor:
    """By the Triton kernels of flash-linear-attention. Its older releases assume a key head for each value head."""
    from fla.ops.gated_delta_rule import chunk_gated_delta_rule

    q, k = (each.bfloat16().repeat_interleave(v.shape[2] // each.shape[2], dim=2) for each in (q, k))
    return cast(Tensor, chunk_gated_delta_rule(q, k, v.bfloat16(), g, beta, use_qk_l2norm_in_kernel=True)[0])


def in_chunks(q: Tensor, k: Tensor, v: Tensor, g: Tensor, beta: Tensor) -> Tensor:
    """In plain torch. Each token writes `update` to the state under its key.

    An update depends on the earlier ones of its chunk, which makes a triangular system. Only the state that passes
    from chunk to chunk needs a loop.
    """
    tokens, key_heads = k.shape[1:3]
    chunks = -(-tokens // _CHUNK_TOKENS)
    size = -(-tokens // chunks)

    def split(x: Tensor) -> Tensor:
        """[chunks, sequences, key heads, value heads of each, tokens of a chunk, columns]"""
        x = F.pad(x, (0, 0, 0, 0, 0, chunks * size - tokens)) if tokens < chunks * size else x
        return x.reshape(len(x), chunks, size, key_heads, -1, x.shape[3]).permute(1, 0, 3, 4, 2, 5).contiguous()

    q, k, v, g, beta = map(split, (_unit(q, k.shape[3] ** -0.5), _unit(k), v, g[..., None], beta[..., None]))
    g = g.cumsum(-2)
    identity = torch.eye(size, device=v.device)
    future = torch.ones_like(identity, dtype=torch.bool).triu(1)
    between = (g - g.mT).masked_fill(future, -torch.inf).exp()  # The decay from one token of a chunk to a later one.
    system = (k @ k.mT) * between * beta  # Only the part below the diagonal is read.
    solver = torch.linalg.solve_triangular(system, identity, upper=False, unitriangular=True) * beta.mT
    scores, since_start, until_end = (q @ k.mT) * between, g.exp(), (g[..., -1:, :] - g).exp()

    outputs, state = [], None
    each_chunk = zip(*(each.unbind() for each in (q, k, v, solver, scores, since_start, until_end)), strict=True)
    for q, k, v, solver, scores, since_start, until_end in each_chunk:
        update = solver @ (v if state is None else v - since_start * (k @ state))
        outputs.append(scores @ update if state is None else scores @ update + since_start * (q @ state))
        if len(outputs) < chunks:
            written = k.mT @ (until_end * update)
            state = written if state is None else torch.addcmul(written, state, since_start[..., -1:, :])
    joined = torch.stack(outputs).permute(1, 0, 4, 2, 3, 5)
    return joined.flatten(3, 4).flatten(1, 2)[:, :tokens]


def _unit(x: Tensor, length: float = 1.0) -> Tensor:
    return x * (length * (x.square().sum(-1, keepdim=True) + _EPS).rsqrt())
