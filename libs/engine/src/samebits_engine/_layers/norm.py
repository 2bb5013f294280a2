"""RMSNorm."""

import attrs
import torch

from .kernels import Kernels


@attrs.frozen(kw_only=True)
class NormConfig:
    eps: float
    zero_centered: bool = False
    """The scale is 1 + weight."""


@attrs.frozen(eq=False)
class RmsNorm:
    scale: torch.Tensor
    eps: float

    def forward(self, x: torch.Tensor, out: torch.Tensor, kernels: Kernels) -> torch.Tensor:
        """If a row is wider than the scale, it is normalised in groups of that size, such as heads."""
        return kernels.rms_norm(x, self.scale, self.eps, out=out)
