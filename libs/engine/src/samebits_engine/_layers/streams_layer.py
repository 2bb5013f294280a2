"""Qwen4's decoder layer: an n-gram embedding in some layers, then a mixer and an MLP, each with a hyper-connection."""

import attrs
import torch

from .cache_spec import CacheSpec, LayerCache
from .decoder_layer import DecoderLayerConfig, FeedForward, Mixer
from .forward_batch import ForwardBatch
from .loader import Loader
from .ngram_embedding import NgramConfig, NgramEmbedding
from .streams import HyperConnection, StreamsConfig


@attrs.frozen
class StreamsLayerConfig(DecoderLayerConfig):
    streams: StreamsConfig
    ngrams: NgramConfig | None = None

    def cache_specs(self) -> list[CacheSpec]:
        return [*self.mixer.cache_specs(), *(self.ngrams.cache_specs() if self.ngrams else [])]

    def load(self, load: Loader) -> "StreamsLayer":
        ngrams = NgramEmbedding(self.ngrams, self.streams, load.within("ple")) if self.ngrams else None
        return StreamsLayer(*self.load_parts(load), self.streams, load, ngrams)


class StreamsLayer:
    def __init__(
        self, mixer: Mixer, mlp: FeedForward, streams: StreamsConfig, load: Loader, ngrams: NgramEmbedding | None = None
    ) -> None:
        self._mixer, self._mlp, self.ngrams = mixer, mlp, ngrams
        self._around_mixer, self._around_mlp = (
            HyperConnection(streams, load.within(f"{name}_hyper_connection")) for name in ("attn", "mlp")
        )

    def bind(self, cache: LayerCache) -> None:
        self._mixer.bind(cache)
        if self.ngrams:
            self.ngrams.bind(cache)

    def forward(self, residual: torch.Tensor, angles: torch.Tensor, batch: ForwardBatch) -> None:
        output, x = self._enter(residual, batch)
        self._mixer.forward(output, x, angles, batch)
        self._around_mixer.leave(output, residual, batch)
        output, x = self._around_mlp.enter(residual, batch)
        self._mlp.forward(output, x, batch)
        self._around_mlp.leave(output, residual, batch)

    def fill_cache(self, residual: torch.Tensor, angles: torch.Tensor, batch: ForwardBatch) -> None:
        self._mixer.fill_cache(*self._enter(residual, batch), angles, batch)

    def _enter(self, residual: torch.Tensor, batch: ForwardBatch) -> tuple[torch.Tensor, torch.Tensor]:
        if self.ngrams:
            self.ngrams.forward(residual, batch)
        return self._around_mixer.enter(residual, batch)
