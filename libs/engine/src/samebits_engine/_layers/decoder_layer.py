"""What a layer is to the model: a token mixer (attention or Gated DeltaNet), then an MLP.

`DecoderLayer` is the usual, pre-norm way to join the two. A family that joins them otherwise has its own `Layer`, and a
subclass of `DecoderLayerConfig` that loads it.
"""

from typing import ClassVar, Protocol

import attrs
import torch

from .cache_spec import CacheSpec, LayerCache
from .forward_batch import ForwardBatch
from .loader import Loader


class Layer(Protocol):
    """`angles` are RoPE's."""

    def bind(self, cache: LayerCache) -> None:
        """Take the views of the pools that the config's `cache_specs` asked for."""

    def forward(self, residual: torch.Tensor, angles: torch.Tensor, batch: ForwardBatch) -> None:
        """Update the cache, and `residual` in place."""

    def fill_cache(self, residual: torch.Tensor, angles: torch.Tensor, batch: ForwardBatch) -> None:
        """Compute only what later tokens need: the KV, or the recurrent state."""


class Mixer(Protocol):
    """`x` is the normalised residual stream, and `angles` are RoPE's."""

    def bind(self, cache: LayerCache) -> None:
        """Take the views of the pools that the config's `cache_specs` asked for."""

    def forward(self, residual: torch.Tensor, x: torch.Tensor, angles: torch.Tensor, batch: ForwardBatch) -> None:
        """Update the cache, and add the output to `residual`."""

    def fill_cache(self, residual: torch.Tensor, x: torch.Tensor, angles: torch.Tensor, batch: ForwardBatch) -> None:
        """Update the cache exactly as `forward` does, when nothing will read `residual`."""


class FeedForward(Protocol):
    def forward(self, residual: torch.Tensor, x: torch.Tensor, batch: ForwardBatch, /) -> object:
        """Add the output to `residual`."""


class MixerConfig(Protocol):
    module: ClassVar[str]
    """Its name within a layer of the checkpoint."""

    def cache_specs(self) -> list[CacheSpec]: ...

    def sharded_sizes(self, tp_size: int) -> dict[str, int]:
        """The sizes that `tp_size` must divide, by their names in `config.json`."""

    def load(self, load: Loader) -> Mixer: ...


class FeedForwardConfig(Protocol):
    def sharded_sizes(self, tp_size: int) -> dict[str, int]: ...

    def load(self, load: Loader) -> FeedForward: ...


@attrs.frozen
class DecoderLayerConfig:
    mixer: MixerConfig
    mlp: FeedForwardConfig

    def cache_specs(self) -> list[CacheSpec]:
        return self.mixer.cache_specs()

    def sharded_sizes(self, tp_size: int) -> dict[str, int]:
        return self.mixer.sharded_sizes(tp_size) | self.mlp.sharded_sizes(tp_size)

    def load(self, load: Loader) -> Layer:
        return DecoderLayer(*self.load_parts(load), load)

    def load_parts(self, load: Loader) -> tuple[Mixer, FeedForward]:
        return self.mixer.load(load.within(self.mixer.module)), self.mlp.load(load.within("mlp"))


class DecoderLayer:
    def __init__(self, mixer: Mixer, mlp: FeedForward, load: Loader) -> None:
        self._mixer, self._mlp = mixer, mlp
        self._input_norm = load.rms_norm("input_layernorm")
        self._post_attention_norm = load.rms_norm("post_attention_layernorm")

    def bind(self, cache: LayerCache) -> None:
        self._mixer.bind(cache)

    def forward(self, residual: torch.Tensor, angles: torch.Tensor, batch: ForwardBatch) -> None:
        x = self._mixer_input(residual, batch)
        self._mixer.forward(residual, x, angles, batch)
        self._mlp.forward(residual, self._post_attention_norm.forward(residual, x, batch.kernels), batch)

    def fill_cache(self, residual: torch.Tensor, angles: torch.Tensor, batch: ForwardBatch) -> None:
        self._mixer.fill_cache(residual, self._mixer_input(residual, batch), angles, batch)

    def _mixer_input(self, residual: torch.Tensor, batch: ForwardBatch) -> torch.Tensor:
        return self._input_norm.forward(residual, batch.operand("normed", residual.shape[1]), batch.kernels)
