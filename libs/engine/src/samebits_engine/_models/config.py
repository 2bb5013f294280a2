"""A model, as a family describes it. This is known before any weight is read."""

from collections.abc import Sequence
from typing import Self, TypeVar

import attrs

from .._api.validators import one_of
from .._checkpoint.hf_config import HfConfig
from .._layers.attention import AttentionConfig
from .._layers.decoder_layer import DecoderLayerConfig
from .._layers.linear import ALIGNMENT
from .._layers.moe import MoeConfig
from .._layers.mtp import MtpConfig
from .._layers.ngram_embedding import NgramConfig
from .._layers.norm import NormConfig
from .._layers.rotary import RopeConfig
from .._layers.sparse_attention import SparseAttentionConfig
from .._layers.streams import StreamsConfig
from .._layers.streams_layer import StreamsLayerConfig

Part = TypeVar("Part")


@attrs.frozen(kw_only=True)
class ModelConfig:
    vocab_size: int
    hidden_size: int
    tie_word_embeddings: bool
    norm: NormConfig
    rope: RopeConfig
    attention: AttentionConfig
    """Of the attention layers and of the MTP module."""
    layers: tuple[DecoderLayerConfig, ...]
    """Of that class, or of a family's subclass."""
    streams: StreamsConfig | None = None
    """If the residual is several gated streams."""

    @classmethod
    def read(
        cls,
        hf: HfConfig,
        layers: Sequence[DecoderLayerConfig],
        attention: AttentionConfig,
        *,
        partial_rotary_factor: float | None = None,
        zero_centered_norms: bool = False,
    ) -> Self:
        """A model of these layers, with the settings that all families share."""
        hf.require(is_causal=True)
        hf.get("hidden_act", one_of("silu", "swish"), "silu")
        return cls(
            vocab_size=hf.size("vocab_size"),
            hidden_size=hf.size("hidden_size", multiple=ALIGNMENT),
            tie_word_embeddings=hf.flag("tie_word_embeddings"),
            norm=NormConfig(eps=hf.number("rms_norm_eps", 1e-6), zero_centered=zero_centered_norms),
            rope=RopeConfig.read(hf, attention.head_dim, partial=partial_rotary_factor),
            attention=attention,
            layers=tuple(layers),
        )

    @property
    def residual_size(self) -> int:
        """The width of a row of the residual stream, which is all that passes between layers and pipeline stages."""
        return self.hidden_size * (self.streams.count if self.streams else 1)

    @property
    def ngrams(self) -> dict[int, NgramConfig]:
        """The n-gram embeddings, by the number of their layer."""
        layers = enumerate(self.layers)
        return {number: each.ngrams for number, each in layers if isinstance(each, StreamsLayerConfig) and each.ngrams}

    @property
    def mtp(self) -> MtpConfig:
        """The MTP module, if the checkpoint has one. Its layer has experts if any layer has."""
        sparse, mlp = self.find(SparseAttentionConfig), self.find(MoeConfig) or self.layers[-1].mlp
        mixer = attrs.evolve(sparse, mtp=True) if sparse else self.attention
        return MtpConfig(mixer, mlp, self.residual_size, self.streams)

    def find(self, kind: type[Part]) -> Part | None:
        """The mixer or MLP of that kind, if there is one. All layers that have one must have the same."""
        found = {part for layer in self.layers for part in (layer.mixer, layer.mlp) if isinstance(part, kind)}
        if len(found) > 1:
            raise NotImplementedError(f"the layers differ in their {kind.__name__}")
        return next(iter(found), None)
