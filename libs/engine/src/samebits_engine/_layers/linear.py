"""A linear layer, sharded by its outputs. It may fuse several projections of one input, such as q, k and v."""

from collections.abc import Sequence

import attrs
import torch

from .forward_batch import ForwardBatch
from .kernels import Kernels, Weight
from .lora import Lora
from .shard import Shard

ALIGNMENT = 16
"""The kernels need the inputs of a matrix, and the size of a head, to be a multiple of this."""


@attrs.frozen(eq=False)
class Linear:
    weights: Sequence[Weight]
    """Their outputs follow one another. There is only one, unless fused projections are in different formats."""
    shard: Shard
    lora: Lora
    bias: torch.Tensor | None = None

    @property
    def inputs(self) -> int:
        return int(self.weights[0].inputs)

    @property
    def outputs(self) -> int:
        """On this rank."""
        return sum(weight.outputs for weight in self.weights)

    def forward(self, x: torch.Tensor, out: torch.Tensor, batch: ForwardBatch, *, add: bool = False) -> torch.Tensor:
        """Write `out`, or with `add` add to it. If it is wider than this rank's outputs, all ranks' are gathered."""
        own = self._own(out)
        if not self.lora.write_swiglu(x, own, batch):
            self._multiply(x, own, batch.kernels, add)
            self.lora.add(x, own, batch.adapters, batch.kernels)
        return out if own is out else self.shard.gather(out, batch.kernels)

    def project(self, x: torch.Tensor, out: torch.Tensor, kernels: Kernels, adapters: torch.Tensor | None) -> None:
        """`forward`, for rows that are not a step's batch."""
        self._multiply(x, own := self._own(out), kernels, False)
        self.lora.add(x, own, adapters, kernels)
        if own is not out:
            self.shard.gather(out, kernels)

    def _own(self, out: torch.Tensor) -> torch.Tensor:
        return out if out.shape[1] == self.outputs else self.shard.own(out)

    def _multiply(self, x: torch.Tensor, own: torch.Tensor, kernels: Kernels, add: bool) -> None:
        parts = own.split([each.outputs for each in self.weights], 1) if len(self.weights) > 1 else (own,)
        for weight, columns in zip(self.weights, parts, strict=True):
            kernels.linear(x, weight, out=columns, add=add)
        if self.bias is not None:
            kernels.add_bias(own, self.bias)

    def embed(self, tokens: torch.Tensor, out: torch.Tensor, kernels: Kernels) -> torch.Tensor:
        """The matrix's rows for these tokens, so that an embedding and a tied LM head are held only once."""
        (weight,) = self.weights
        return kernels.embed(tokens, weight, out=out)
