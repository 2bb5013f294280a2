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
        hidden, own = load.hidden_size, load.shard.of(size)
        gate, up = (load.tensor(f"{name}.weight", size, hidden)[own] for name in ("gate_proj", "up_proj"))
        self._gate_up_proj = load.swiglu(gate, up)
        self._down_proj = load.linear("down_proj", hidden, size)

    def forward(self, out: torch.Tensor, x: torch.Tensor, batch: ForwardBatch, *, add: bool = True) -> torch.Tensor:
        """`out` is the residual stream, or a buffer for this rank's outputs alone."""
        expanded = self._gate_up_proj.forward(x, batch.operand("expanded", self._down_proj.inputs), batch.kernels)
        return self._down_proj.forward(expanded, out, batch.kernels, add=add)
