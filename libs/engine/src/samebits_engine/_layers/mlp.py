"""The dense SwiGLU MLP."""

from typing import Self

import attrs
import torch

from .._checkpoint.hf_config import HfConfig
from .forward_batch import ForwardBatch
from .linear import ALIGNMENT
from .loader import Loader


@attrs.frozen
class MlpConfig:
    intermediate_size: int

    @classmethod
    def read(cls, hf: HfConfig) -> Self:
        hf.require(mlp_bias=False)
        return cls(hf.size("intermediate_size", multiple=ALIGNMENT))

    def sharded_sizes(self, tp_size: int) -> dict[str, int]:
        return {"intermediate_size": self.intermediate_size}

    def load(self, load: Loader) -> "Mlp":
        return Mlp(self.intermediate_size, load)


class Mlp:
    def __init__(self, size: int, load: Loader) -> None:
        self._shard, hidden, own = load.shard, load.hidden_size, load.shard.of(size)
        gate, up = (load.tensor(f"{name}.weight", size, hidden)[own] for name in ("gate_proj", "up_proj"))
        fused = load.can_fuse(gate, up)
        self._gate_proj = load.swiglu(gate, up) if fused else load.fused_linear(gate)
        self._up_proj = None if fused else load.fused_linear(up)  # Otherwise it is part of the gate's weight.
        self._down_proj = load.linear("down_proj", hidden, size)

    def forward(self, out: torch.Tensor, x: torch.Tensor, batch: ForwardBatch, *, add: bool = True) -> torch.Tensor:
        """`out` is the residual stream, or a buffer for this rank's outputs alone."""
        kernels, expanded = batch.kernels, batch.operand("expanded", self._down_proj.inputs)
        own = self._gate_proj.forward(x, self._shard.own(expanded), batch)
        if self._up_proj is not None:
            kernels.silu_and_mul(own, self._up_proj.forward(x, batch.operand("up", own.shape[1]), batch))
        return self._down_proj.forward(self._shard.gather(expanded, kernels), out, batch, add=add)
