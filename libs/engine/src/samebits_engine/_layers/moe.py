"""A layer's MLP: one SwiGLU, or a mixture of experts beside a shared one."""

import torch

from .._checkpoint.config import ExpertShape
from .forward_batch import ForwardBatch
from .loader import Loader


class Mlp:
    def __init__(self, load: Loader, size: int) -> None:
        hidden, self._shard = load.config.hidden, load.shard
        gate, up = (load.read(f"{name}_proj.weight", size, hidden)[load.shard.of(size)] for name in ("gate", "up"))
        self._expand = load.device.kernels.swiglu_weight(gate, up)
        self._contract = load.strip(size, down_proj=hidden)

    def add_to(self, residual: torch.Tensor, x: torch.Tensor, step: ForwardBatch) -> None:
        self._shard.linear(self._expanded(x, step), self._contract, residual, step.kernels, add=True)

    def write_to(self, out: torch.Tensor, x: torch.Tensor, step: ForwardBatch) -> torch.Tensor:
        """This rank's outputs alone."""
        return step.kernels.linear(self._expanded(x, step), self._contract, out=out)

    def _expanded(self, x: torch.Tensor, step: ForwardBatch) -> torch.Tensor:
        return self._shard.linear(x, self._expand, step.operand("expanded", self._contract.inputs), step.kernels)


class Moe:
    def __init__(self, load: Loader, shape: ExpertShape) -> None:
        self._shape, kernels, hidden = shape, load.device.kernels, load.config.hidden
        shard = self._shard = load.shard
        # The router is never quantised: it is small, and an error in it picks another expert.
        routing = load.read("gate.weight", shape.count, hidden), load.read("shared_expert_gate.weight", 1, hidden)
        self._router = kernels.unquantized_weight(torch.cat(routing))
        self._shared = Mlp(load.within("shared_expert"), shape.shared_size)

        load.read("experts.0.up_proj.weight", shape.size, hidden)  # Refuses a wrong size before memory is taken for it.
        self._expand = kernels.empty_experts(shape.count, shard.size(shape.size), hidden, gated=True)
        self._contract = kernels.empty_experts(shape.count, shard.size(hidden), shape.size)
        for number in range(shape.count):
            expert = load.within(f"experts.{number}")
            gate, up = (
                expert.read(f"{name}_proj.weight", shape.size, hidden)[shard.of(shape.size)] for name in ("gate", "up")
            )
            kernels.fill_expert(self._expand, number, gate, up)
            kernels.fill_expert(
                self._contract, number, expert.read("down_proj.weight", hidden, shape.size)[shard.of(hidden)]
            )

    def add_to(self, residual: torch.Tensor, x: torch.Tensor, step: ForwardBatch) -> None:
        shape, kernels, top, width = self._shape, step.kernels, self._shape.top, self._contract.outputs
        routing = kernels.linear(x, self._router, out=step.buffer("routing", self._router.outputs))
        logits, shared_gate = routing.split([shape.count, 1], dim=1)
        chosen, shares = step.buffer("chosen", top).view(torch.int32), step.buffer("shares", top)
        kernels.route(logits, top, normalize=shape.normalize, live=step.live, out=(chosen, shares))

        strip, expanded = (  # On one rank, these are the same.
            step.operand("expanded by experts", top * size).unflatten(1, (top, -1))
            for size in (self._expand.outputs, shape.size)
        )
        products = step.buffer("products", top * width).unflatten(1, (top, -1))
        kernels.expert_linear(x, self._expand, chosen, out=strip)
        self._shard.gather(expanded, kernels, strip)  # [rows, top, size]
        kernels.expert_linear(expanded, self._contract, chosen, out=products)  # [rows, top, hidden]
        shared = self._shared.write_to(step.buffer("shared", width), x, step)
        kernels.add_experts(self._shard.own(residual), products, shares, shared, shared_gate)
        self._shard.gather(residual, kernels)


def load_mlp(load: Loader, layer: int | None) -> Mlp | Moe:
    """`layer` is None for one outside the stack, which has experts if the model has any."""
    experts = load.config.experts
    if experts and (layer is None or layer in experts.layers):
        return Moe(load, experts)
    return Mlp(load, load.config.intermediate)
