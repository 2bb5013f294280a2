"""What each kernel computes for one sequence, in plain float64 torch. These are oracles for tests, and slow."""

import torch


def causal_conv(x: torch.Tensor, weight: torch.Tensor, state: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """The outputs, and the state after each row."""
    windows = torch.cat([state, x]).double().unfold(0, len(weight), 1).mT  # [rows, taps, channels]
    return torch.nn.functional.silu((windows * weight).sum(1)), windows[:, 1:]


def dilated_conv(
    x: torch.Tensor, weight: torch.Tensor, state: torch.Tensor, dilation: int
) -> tuple[torch.Tensor, torch.Tensor]:
    """The outputs, and the state after each row."""
    reached = torch.cat([state, x]).double().unfold(0, len(state) + 1, 1).mT
    return torch.nn.functional.silu((reached[:, ::dilation] * weight).sum(1)), reached[:, 1:]


def gates(
    a: torch.Tensor, b: torch.Tensor, a_log: torch.Tensor, dt_bias: torch.Tensor, *, allow_neg_eigval: bool = False
) -> tuple[torch.Tensor, torch.Tensor]:
    g = -a_log.double().exp() * torch.nn.functional.softplus(a.double() + dt_bias)
    return g, b.double().sigmoid() * (2 if allow_neg_eigval else 1)


def gated_delta_rule(
    q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, g: torch.Tensor, beta: torch.Tensor, state: torch.Tensor
) -> tuple[torch.Tensor, torch.Tensor]:
    """The outputs, and the state after each row."""
    q, k = (x.double().repeat_interleave(v.shape[1] // x.shape[1], dim=1) for x in (q, k))
    q, k = (x * (x.square().sum(-1, keepdim=True) + 1e-6).rsqrt() for x in (q, k))
    outputs, states, state = [], [], state.double()
    for t in range(len(v)):
        state = state * g[t].double().exp()[:, None, None]
        update = beta[t, :, None] * (v[t] - torch.einsum("hkv,hk->hv", state, k[t]))
        state = state + torch.einsum("hk,hv->hkv", k[t], update)
        outputs.append(torch.einsum("hkv,hk->hv", state, q[t]) / q.shape[2] ** 0.5)
        states.append(state)
    return torch.stack(outputs), torch.stack(states)
