"""The layers that hold matrices, each with or without a LoRA adapter."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from samebits_engine.modeling import MoeConfig

from . import _matmul, _ops
from ._backend import Backend

_RANK_ALIGNMENT = 16  # The kernels' inputs are a multiple of this. Zeros fill the gap, and change no sum.


def parameter(*shape: int) -> nn.Parameter:
    """Without memory until the checkpoint is loaded."""
    return nn.Parameter(torch.empty(shape, device="meta"))


class Weight(nn.Module):
    """A small one, which the kernels read in FP32."""

    def __init__(self, *shape: int) -> None:
        super().__init__()
        self.weight = parameter(*shape)


class Lora(nn.Module):
    """Adds scaling * B @ A to a matrix, or to each of a stack of them."""

    def __init__(self, a: Tensor, b: Tensor, scaling: float) -> None:
        super().__init__()
        self.A, self.B, self.scaling = nn.Parameter(a), nn.Parameter(b), scaling

    def forward(self) -> tuple[Tensor, Tensor]:
        """The two matrices as the engine multiplies by them."""
        padding = -self.B.shape[-1] % _RANK_ALIGNMENT
        return F.pad(self.A, (0, 0, 0, padding)), F.pad(self.B.float() * self.scaling, (0, padding))


class Matrix(nn.Module):
    """A weight of [outputs, inputs], which the kernels round to bfloat16."""

    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__()
        self.weight = parameter(outputs, inputs)

    def extra_repr(self) -> str:
        return " x ".join(map(str, self.weight.shape))


class Linear(Matrix):
    def __init__(self, inputs: int, outputs: int, *, bias: bool = False) -> None:
        super().__init__(inputs, outputs)
        self.bias = parameter(outputs) if bias else None
        self.lora: Lora | None = None

    def forward(
        self, x: Tensor, backend: Backend, dtype: torch.dtype = torch.float32, onto: Tensor | None = None
    ) -> Tensor:
        """The outputs in `dtype`, or their sum with `onto`. The terms are added in the engine's order."""
        y = _matmul.linear(x, self.weight, backend, dtype, onto)
        if self.bias is not None:
            y = _ops.add_bias(y, self.bias, backend)
        if self.lora is None:
            return y
        a, b = self.lora()
        return _matmul.linear(_matmul.linear(x, a, backend, backend.operand), b, backend, dtype, y)


class Experts(nn.Module):
    def __init__(self, config: MoeConfig, hidden: int) -> None:
        super().__init__()
        self.gate_up_proj = parameter(config.num_experts, 2 * config.intermediate_size, hidden)
        self.down_proj = parameter(config.num_experts, hidden, config.intermediate_size)
        self.gate_up_proj_lora: Lora | None = None
        self.down_proj_lora: Lora | None = None

    def forward(self, x: Tensor, chosen: Tensor, backend: Backend) -> Tensor:
        """[rows, top_k, hidden size]"""

        def project(x: Tensor, weights: Tensor, lora: Lora | None, dtype: torch.dtype) -> Tensor:
            y = _matmul.expert_linear(x, weights, chosen, backend, dtype)
            if lora is None:
                return y
            a, b = lora()
            shrunk = _matmul.expert_linear(x, a, chosen, backend, backend.operand)
            return (y + _matmul.expert_linear(shrunk, b, chosen, backend, torch.float32)).to(dtype)

        gate, up = project(x, self.gate_up_proj, self.gate_up_proj_lora, torch.float32).flatten(0, 1).chunk(2, dim=1)
        expanded = _ops.silu_and_mul(gate, up, backend).unflatten(0, chosen.shape)
        return project(expanded, self.down_proj, self.down_proj_lora, backend.operand)
