"""What each kernel computes, in plain float64 torch. These are oracles for tests: slow, and not batch-invariant."""

import torch

from . import _shared


def linear(x: torch.Tensor, matrix: torch.Tensor) -> torch.Tensor:
    return x.double() @ matrix.double().T


def add_bias(x: torch.Tensor, bias: torch.Tensor) -> torch.Tensor:
    """Returns the sum, which the kernels write in place."""
    return x.double() + bias


def swiglu(x: torch.Tensor, gate: torch.Tensor, up: torch.Tensor) -> torch.Tensor:
    return torch.nn.functional.silu(linear(x, gate)) * linear(x, up)


def route(logits: torch.Tensor, top: int, normalize: bool = True) -> tuple[torch.Tensor, torch.Tensor]:
    chosen = logits.sort(descending=True, stable=True).indices[:, :top]
    shares = logits.double().softmax(1).gather(1, chosen)
    return chosen, shares / shares.sum(1, keepdim=True) if normalize else shares


def expert_linear(x: torch.Tensor, matrices: torch.Tensor, chosen: torch.Tensor) -> torch.Tensor:
    """`matrices` is [experts, outputs, inputs]."""
    return (matrices[chosen].double() @ x.double().reshape(len(x), -1, x.shape[-1], 1))[..., 0]


def mix_experts(
    products: torch.Tensor, shares: torch.Tensor, shared: torch.Tensor | None = None, gate: torch.Tensor | None = None
) -> torch.Tensor:
    """What `add_experts` adds."""
    _shared.check_shared_expert(shared, gate)
    routed = (products.double() * shares[..., None]).sum(1)
    return routed if shared is None or gate is None else routed + gate.double().sigmoid() * shared


def rms_norm(
    x: torch.Tensor,
    scale: torch.Tensor,
    eps: float,
    gate: torch.Tensor | None = None,
    activation: _shared.Activation = "silu",
) -> torch.Tensor:
    _shared.check_activation(activation)
    runs = x.double().reshape(len(x), -1, len(scale))
    normed = (runs * (runs.square().mean(-1, keepdim=True) + eps).rsqrt() * scale).flatten(1)
    function = torch.nn.functional.silu if activation == "silu" else torch.sigmoid
    return normed if gate is None else normed * function(gate.double())


def norm_streams(x: torch.Tensor, scale: torch.Tensor, eps: float) -> torch.Tensor:
    return rms_norm(x, torch.ones_like(scale[0]), eps) * scale.flatten()


def scaled_silu(x: torch.Tensor, scale: float) -> torch.Tensor:
    return torch.nn.functional.silu(x.double() * scale)


def mix_streams(x: torch.Tensor, gates: torch.Tensor, streams: int) -> torch.Tensor:
    return (x * gates.double().sigmoid()).reshape(len(x), streams, -1).mean(1)


def spread(x: torch.Tensor, gates: torch.Tensor) -> torch.Tensor:
    """What the kernels add. Without gates, they add what gates of zero give."""
    return (x[:, None] * 2 * (gates.double() / gates.shape[1]).sigmoid()[..., None]).flatten(1)


def gate_value(q: torch.Tensor, k: torch.Tensor, value: torch.Tensor) -> torch.Tensor:
    size = value.shape[1]
    scores = (q.double() * k).reshape(len(q), -1, size).sum(-1, keepdim=True).div(size**0.5)
    return (value[:, None] * (scores.sign() * scores.abs().clamp_min(1e-6).sqrt()).sigmoid()).flatten(1)


def rotate(x: torch.Tensor, positions: torch.Tensor, frequencies: torch.Tensor, scale: float = 1.0) -> torch.Tensor:
    """RoPE for x of [rows, heads, size]. The angles are rounded to FP32, as in training."""
    angles, pairs = (positions[:, None, None] * frequencies).double(), len(frequencies)
    low, high, rest = x.double().tensor_split([pairs, 2 * pairs], dim=-1)
    cosine, sine = scale * angles.cos(), scale * angles.sin()
    return torch.cat([low * cosine - high * sine, high * cosine + low * sine, rest], -1)


def attend(q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, gate: torch.Tensor | None = None) -> torch.Tensor:
    """Causal attention for one sequence; the queries are its last tokens. All tensors are [tokens, heads, size]."""
    k, v = (x.double().repeat_interleave(q.shape[1] // k.shape[1], dim=1) for x in (k, v))
    scores = torch.einsum("qhd,khd->hqk", q.double(), k) / q.shape[2] ** 0.5
    future = torch.ones_like(scores, dtype=torch.bool).triu(len(k) - len(q) + 1)
    mixed = torch.einsum("hqk,khd->qhd", scores.masked_fill(future, -torch.inf).softmax(-1), v)
    return mixed if gate is None else mixed * gate.double().sigmoid()


def pool_keys(
    k: torch.Tensor, positions: torch.Tensor, frequencies: torch.Tensor, scale: torch.Tensor, eps: float, pool: int
) -> torch.Tensor:
    """The keys of the full pools of one sequence's k [tokens, size]. `positions` are RoPE's, for each token."""
    full = len(k) - len(k) % pool
    means = k[:full].double().unflatten(0, (-1, pool)).mean(1)
    return rotate(rms_norm(means, scale, eps)[:, None], positions[:full:pool], frequencies)[:, 0]


def choose_tokens(q: torch.Tensor, pooled: torch.Tensor, tokens: int, pool: int, budget: int) -> torch.Tensor:
    """For one sequence of `tokens`, whose last ones the queries are. `pooled` is the result of `pool_keys`."""
    scores = (q.double() @ pooled.double().T).relu().sum(1)
    chosen = torch.full((len(q), budget + pool - 1), -1, dtype=torch.int32, device=q.device)
    for r, seen in enumerate(range(tokens - len(q) + 1, tokens + 1)):
        best = scores[r, : seen // pool].sort(descending=True, stable=True).indices[: budget // pool].tolist()
        listed = [each * pool + i for each in sorted(best) for i in range(pool)] + [*range(seen - seen % pool, seen)]
        chosen[r, : len(listed)] = torch.tensor(listed)
    return chosen


def attend_chosen(
    q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, chosen: torch.Tensor, gate: torch.Tensor | None = None
) -> torch.Tensor:
    """`attend`, with each query over its `chosen` tokens of the one sequence."""
    lists = [listed[listed >= 0].long() for listed in chosen]
    mixed = torch.cat([attend(query[None], k[own], v[own]) for query, own in zip(q, lists, strict=True)])
    return mixed if gate is None else mixed * gate.double().sigmoid()


def probabilities(
    logits: torch.Tensor, temperature: float = 1.0, top_k: int = 0, top_p: float = 1.0, min_p: float = 0.0
) -> torch.Tensor:
    """The distribution that one row is sampled from."""
    weights = (logits.double() / temperature).softmax(0)
    if 0 < top_k < len(weights):
        weights = weights * (weights >= weights.topk(top_k).values[-1])
    likelier = (weights * (weights > weights[:, None])).sum(1)
    weights = weights * ((likelier < top_p * weights.sum()) | (likelier == 0)) * (weights >= min_p * weights.max())
    return weights / weights.sum()
