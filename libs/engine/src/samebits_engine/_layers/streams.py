"""Gated residual streams (hyper-connections), which take the place of the residual stream and of its norms.

A row of the residual holds several streams side by side. A block reads a gated mean of the normalised streams, and its
output is added to each stream with a weight of its own. The gates' matrices are small, so every tensor-parallel rank
holds them whole, which saves it an all-gather for each.
"""

from typing import Self

import attrs
import torch

from .._checkpoint.hf_config import HfConfig
from .forward_batch import ForwardBatch
from .linear import ALIGNMENT
from .loader import Loader

_MOST_STREAMS = 16


@attrs.frozen(kw_only=True)
class StreamsConfig:
    count: int
    rank: int
    """Of the projection that gives the gates for reading."""

    @classmethod
    def read(cls, hf: HfConfig) -> Self:
        if (count := hf.size("hc_count", 4, most=_MOST_STREAMS)) == 1:
            raise hf.error("hc_count must be at least 2")
        return cls(count=count, rank=hf.size("hc_lowrank", 320, multiple=ALIGNMENT))


class StreamNorm:
    """RMSNorm of each stream, with a zero-centred scale of its own."""

    def __init__(self, config: StreamsConfig, load: Loader, name: str) -> None:
        weight = load.tensor(f"{name}.weight", config.count * load.hidden_size)
        self._scale = load.floats(weight, derive=lambda values: values.view(config.count, -1) + 1)
        self._eps = load.norm.eps

    def forward(self, streams: torch.Tensor, out: torch.Tensor, batch: ForwardBatch) -> torch.Tensor:
        return batch.kernels.norm_streams(streams, self._scale, self._eps, out=out)


class HyperConnection:
    """The way from the streams into one block, and back if it `writes`."""

    def __init__(self, config: StreamsConfig, load: Loader, *, writes: bool = True) -> None:
        self._config, self._size, width = config, load.hidden_size, config.count * load.hidden_size
        self._norm = StreamNorm(config, load, "hc_norm")
        outputs = {"input_mix_weight_down": config.rank} | ({"block_inject_weight": config.count} if writes else {})
        self._down = load.fused_linear(*(load.tensor(f"{name}.weight", rows, width) for name, rows in outputs.items()))
        self._up = load.fused_linear(load.tensor("input_mix_weight_up.weight", width, config.rank))

    def read(
        self, streams: torch.Tensor, out: torch.Tensor, batch: ForwardBatch, clear: torch.Tensor | None = None
    ) -> torch.Tensor:
        """Write the block's input to `out`, and zeros to `clear`."""
        kernels, rank, width = batch.kernels, self._config.rank, streams.shape[1]
        normed = self._norm.forward(streams, batch.operand("normed streams", width), batch)
        down = self._down.forward(normed, self._projected(batch), batch)
        low = kernels.scaled_silu(down[:, :rank], 1 / self._config.count, out=batch.operand("low rank", rank))
        gates = self._up.forward(low, batch.operand("stream gates", width), batch)
        return kernels.mix_streams(normed, gates, out=out, clear=clear)

    def enter(self, streams: torch.Tensor, batch: ForwardBatch) -> tuple[torch.Tensor, torch.Tensor]:
        """Zeros for the block to add its output to, and its input."""
        output = batch.buffer("block output", self._size)
        return output, self.read(streams, batch.operand("normed", self._size), batch, output)

    def leave(self, output: torch.Tensor, streams: torch.Tensor, batch: ForwardBatch) -> None:
        """Add the block's output to the streams, with the weights that `enter` has computed."""
        batch.kernels.spread(output, streams, gates=self._projected(batch)[:, self._config.rank :])

    def _projected(self, batch: ForwardBatch) -> torch.Tensor:
        return batch.buffer("projected streams", self._down.outputs)
