"""A mixture of experts (MoE), optionally beside a shared expert. Every rank holds a shard of every expert."""

from typing import Self

import attrs
import torch

from .._api.validators import naturals
from .._checkpoint.hf_config import HfConfig
from .._checkpoint.weight_source import TensorSlice
from .forward_batch import ForwardBatch
from .linear import ALIGNMENT
from .loader import Loader
from .lora import EACH_EXPERT, Lora, Projection
from .mlp import Mlp, MlpConfig

_MOST_EXPERTS = 4096
_GATE, _UP, _DOWN = range(3)


@attrs.frozen(kw_only=True)
class MoeConfig:
    num_experts: int
    top_k: int
    intermediate_size: int
    shared_intermediate_size: int
    """0 if there is no shared expert."""
    renormalize: bool
    """The routing weights of a token's chosen experts add up to 1."""

    @classmethod
    def read(cls, hf: HfConfig, *, shared_expert: bool, renormalize: bool) -> Self:
        count, top_k = hf.size("num_experts", most=_MOST_EXPERTS), hf.size("num_experts_per_tok")
        if top_k > count:
            raise hf.error(f"num_experts_per_tok ({top_k}) is more than num_experts ({count})")
        size = hf.size("moe_intermediate_size", multiple=ALIGNMENT)
        shared = hf.size("shared_expert_intermediate_size", multiple=ALIGNMENT) if shared_expert else 0
        return cls(
            num_experts=count,
            top_k=top_k,
            intermediate_size=size,
            shared_intermediate_size=shared,
            renormalize=renormalize,
        )

    def sharded_sizes(self, tp_size: int) -> dict[str, int]:
        return {
            "moe_intermediate_size": self.intermediate_size,
            "shared_expert_intermediate_size": self.shared_intermediate_size,
        }

    def load(self, load: Loader) -> "Moe":
        return Moe(self, load)


def read_sparse_and_dense(hf: HfConfig, *, shared_expert: bool, renormalize: bool) -> list[MoeConfig | MlpConfig]:
    """Each layer's MLP, in a family with `decoder_sparse_step` and `mlp_only_layers`."""
    step, dense = hf.size("decoder_sparse_step", 1), hf.get("mlp_only_layers", naturals, [])
    has_experts = hf.values.get("num_experts") != 0
    return [
        MoeConfig.read(hf, shared_expert=shared_expert, renormalize=renormalize)
        if has_experts and (layer + 1) % step == 0 and layer not in dense
        else MlpConfig.read(hf)
        for layer in range(hf.num_layers)
    ]


class Moe:
    def __init__(self, config: MoeConfig, load: Loader) -> None:
        self._config, self._shard, self._shared_expert = config, load.shard, None
        routing = [load.tensor("gate.weight", config.num_experts, load.hidden_size)]
        if config.shared_intermediate_size:
            routing.append(load.tensor("shared_expert_gate.weight", 1, load.hidden_size))
            self._shared_expert = Mlp(config.shared_intermediate_size, load.within("shared_expert"))
        self._router = load.fused_linear(*routing)
        load = load.within("experts")
        experts = [_expert_matrices(expert, config, load) for expert in range(config.num_experts)]
        fused = all(load.can_fuse(gate, up) for gate, up, _ in experts)
        self._gate_proj = _ExpertLinear(config, load, experts, [_GATE, _UP] if fused else [_GATE])
        self._up_proj = None if fused else _ExpertLinear(config, load, experts, [_UP])
        self._down_proj = _ExpertLinear(config, load, experts, [_DOWN])

    def forward(self, residual: torch.Tensor, x: torch.Tensor, batch: ForwardBatch) -> None:
        config, kernels, top_k, width = self._config, batch.kernels, self._config.top_k, self._down_proj.outputs
        routing = self._router.forward(x, batch.buffer("routing", self._router.outputs), batch)
        logits, shared_gate = routing.tensor_split([config.num_experts], dim=1)
        ids, weights = batch.buffer("topk ids", top_k).view(torch.int32), batch.buffer("topk weights", top_k)
        kernels.route(logits, top_k, normalize=config.renormalize, live=batch.live, out=(ids, weights))

        own, expanded = (  # On a single rank, these are the same buffer.
            batch.operand("expanded by experts", top_k * size).unflatten(1, (top_k, -1))
            for size in (self._gate_proj.outputs, config.intermediate_size)
        )
        products = batch.operand("products", top_k * width).unflatten(1, (top_k, -1))
        self._gate_proj.forward(x, ids, own, batch)
        if self._up_proj is not None:  # Otherwise it is part of the gate's weights.
            up = batch.operand("up by experts", top_k * own.shape[2])
            self._up_proj.forward(x, ids, up.unflatten(1, (top_k, -1)), batch)
            kernels.silu_and_mul(own.flatten(1), up)
        self._shard.gather(expanded, kernels, own)  # [rows, top_k, intermediate_size]
        self._down_proj.forward(expanded, ids, products, batch)  # [rows, top_k, this rank's hidden size]
        if self._shared_expert is None:
            kernels.add_experts(self._shard.own(residual), products, weights)
        else:
            shared = self._shared_expert.forward(batch.buffer("shared", width), x, batch, add=False)
            kernels.add_experts(self._shard.own(residual), products, weights, shared, shared_gate)
        self._shard.gather(residual, kernels)


class _ExpertLinear:
    """One matrix of every expert, or with SwiGLU their gate and up matrices."""

    def __init__(self, config: MoeConfig, load: Loader, experts: list[list[TensorSlice]], which: list[int]) -> None:
        self._weights = load.experts([[matrices[each] for each in which] for matrices in experts])
        self.outputs: int = self._weights.outputs
        adapted, swiglu = (
            [_adapted_projection(each, config, load) for each in which],
            self._weights if len(which) > 1 else None,
        )
        self._lora = load.place(Lora(adapted, self._weights.inputs, config.num_experts, config.top_k, swiglu))

    def forward(self, x: torch.Tensor, chosen: torch.Tensor, out: torch.Tensor, batch: ForwardBatch) -> None:
        if not self._lora.write_swiglu(x, out, batch, chosen):
            batch.kernels.expert_linear(x, self._weights, chosen, out=out)
            self._lora.add(x, out, batch.adapters, batch.kernels, chosen)


def _adapted_projection(which: int, config: MoeConfig, load: Loader) -> Projection:
    """An adapter too has its matrices expert by expert, or stacked."""
    size = config.intermediate_size
    name, stacked, outputs, first = [
        ("gate_proj", "gate_up_proj", size, 0),
        ("up_proj", "gate_up_proj", size, size),
        ("down_proj", "down_proj", load.hidden_size, 0),
    ][which]
    layouts = {f"{EACH_EXPERT}.{name}": range(outputs), stacked: range(first, first + outputs)}
    return Projection({load.prefix + each: [rows[load.shard.of(outputs)]] for each, rows in layouts.items()})


def _expert_matrices(expert: int, config: MoeConfig, load: Loader) -> list[TensorSlice]:
    """This rank's rows of gate, up and down. A checkpoint has them expert by expert, or stacked over all experts."""
    count, size, hidden = config.num_experts, config.intermediate_size, load.hidden_size
    if load.has("gate_up_proj") and not load.has(f"{expert}.gate_proj.weight"):
        both = load.tensor("gate_up_proj", count, 2 * size, hidden, expert=expert)
        gate, up = both[:size], both[size:]
    else:
        gate, up = (load.tensor(f"{expert}.{name}.weight", size, hidden) for name in ("gate_proj", "up_proj"))
    if load.has("down_proj") and not load.has(f"{expert}.down_proj.weight"):
        down = load.tensor("down_proj", count, hidden, size, expert=expert)
    else:
        down = load.tensor(f"{expert}.down_proj.weight", hidden, size)
    return [matrix[load.shard.of(len(matrix.rows))] for matrix in (gate, up, down)]
