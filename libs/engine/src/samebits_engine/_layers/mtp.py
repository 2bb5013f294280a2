"""The multi-token prediction (MTP) module: from a token and the hidden state before it, the next hidden state.

The KV entry that pairs hidden state t - 1 with token t is kept at position t. So like all KV it depends on tokens 0..t
alone, and its pages are shared like any others. Position 0 has no hidden state before it, and attention skips it. RoPE
sees only distances, so this shift by one position changes nothing from training.
"""

import abc

import attrs
import torch

from .._checkpoint.files import CheckpointError
from .attention import Attention, AttentionConfig
from .cache_spec import CacheSpec, LayerCache, Scope
from .decoder_layer import DecoderLayer, FeedForward, FeedForwardConfig, Layer, Mixer
from .forward_batch import Buffers, ForwardBatch
from .linear import Linear
from .loader import Loader
from .rotary import RotaryEmbedding
from .sparse_attention import SparseAttentionConfig
from .streams import HyperConnection, StreamNorm, StreamsConfig
from .streams_layer import StreamsLayer


@attrs.frozen
class MtpConfig:
    attention: AttentionConfig | SparseAttentionConfig
    mlp: FeedForwardConfig
    residual_size: int
    streams: StreamsConfig | None = None

    def cache_specs(self) -> list[CacheSpec]:
        last_hidden = CacheSpec(name="last_hidden", scope=Scope.SEQUENCE, heads=(1,), inner=(self.residual_size,))
        return [*self.attention.cache_specs(), last_hidden]

    def load(self, load: Loader, embedding: Linear, rotary: RotaryEmbedding) -> "MtpModule":
        if not load.has("fc_hidden.weight" if self.streams else "fc.weight"):
            raise CheckpointError("speculate is 'mtp', but the checkpoint has no MTP module; 'ngram' needs none")
        if self.streams:
            return _StreamsMtp(self, self.streams, load, embedding, rotary)
        return _PlainMtp(self, load, embedding, rotary)


class MtpModule(abc.ABC):
    """Both of its passes read each row's previous hidden state from `batch.previous`."""

    last_hidden: torch.Tensor
    """For each state in the pool, the model's hidden state at its last token."""
    _layer: Layer

    def __init__(self, config: MtpConfig, embedding: Linear, rotary: RotaryEmbedding) -> None:
        self._config, self._embedding, self._rotary = config, embedding, rotary

    def bind(self, cache: LayerCache) -> None:
        self._layer.bind(cache)
        self.last_hidden = cache.tensors["last_hidden"][:, 0]

    def residual(self, buffers: Buffers, rows: int) -> torch.Tensor:
        """After `forward`, the hidden states for the next draft step."""
        return buffers.get("predicted", rows, self._config.residual_size)

    def fill_cache(self, batch: ForwardBatch) -> torch.Tensor:
        """Write the KV of tokens that the model has computed, which takes neither attention nor the MLP."""
        residual = self._inputs(self.residual(batch.buffers, len(batch.tokens)), batch)
        self._layer.fill_cache(residual, self._rotary.angles(batch), batch)
        return residual

    def forward(self, batch: ForwardBatch) -> torch.Tensor:
        """Hidden states for the model's LM head."""
        residual = self._inputs(self.residual(batch.buffers, len(batch.tokens)), batch)
        self._layer.forward(residual, self._rotary.angles(batch), batch)
        return self._outputs(residual, batch)

    @abc.abstractmethod
    def _inputs(self, residual: torch.Tensor, batch: ForwardBatch) -> torch.Tensor:
        """Fill `residual`."""

    @abc.abstractmethod
    def _outputs(self, residual: torch.Tensor, batch: ForwardBatch) -> torch.Tensor: ...

    def _load_parts(self, layer: Loader) -> tuple[Mixer, FeedForward]:
        config, within = self._config.attention, layer.within(self._config.attention.module)
        mixer = (
            Attention(config, within, skip_first=True) if isinstance(config, AttentionConfig) else config.load(within)
        )
        return mixer, self._config.mlp.load(layer.within("mlp"))


class _PlainMtp(MtpModule):
    def __init__(self, config: MtpConfig, load: Loader, embedding: Linear, rotary: RotaryEmbedding) -> None:
        super().__init__(config, embedding, rotary)
        self._input_norms = [load.rms_norm(f"pre_fc_norm_{name}") for name in ("embedding", "hidden")]
        self._fc = load.linear("fc", load.hidden_size, 2 * load.hidden_size)
        layer = load.within("layers.0")
        self._layer = DecoderLayer(*self._load_parts(layer), layer)
        self._norm = load.rms_norm("norm")

    def _inputs(self, residual: torch.Tensor, batch: ForwardBatch) -> torch.Tensor:
        kernels, hidden = batch.kernels, self._embedding.inputs
        joined = batch.operand("joined", 2 * hidden)
        halves = self._embedding.embed(batch.tokens, residual, kernels), batch.previous
        for half, norm, out in zip(halves, self._input_norms, joined.split(hidden, dim=1), strict=True):
            norm.forward(half, out, kernels)
        return self._fc.forward(joined, residual, batch)

    def _outputs(self, residual: torch.Tensor, batch: ForwardBatch) -> torch.Tensor:
        return self._norm.forward(residual, residual, batch.kernels)


class _StreamsMtp(MtpModule):
    """Qwen4's. Its hidden states are all streams, of which each is projected alike and gets the token added."""

    def __init__(
        self, config: MtpConfig, streams: StreamsConfig, load: Loader, embedding: Linear, rotary: RotaryEmbedding
    ) -> None:
        super().__init__(config, embedding, rotary)
        hidden, layer = load.hidden_size, load.within("layers.0")
        self._embedding_norm = load.rms_norm("pre_fc_norm_embedding")
        self._hidden_norm = StreamNorm(streams, load, "pre_fc_norm_hidden")
        self._fc_embedding, self._fc_hidden = (
            load.linear(f"fc_{each}", hidden, hidden) for each in ("embedding", "hidden")
        )
        self._layer = StreamsLayer(*self._load_parts(layer), streams, layer)
        self._merge = HyperConnection(streams, load.within("hyper_connection_mixer"), writes=False)

    def _inputs(self, residual: torch.Tensor, batch: ForwardBatch) -> torch.Tensor:
        kernels, hidden = batch.kernels, self._embedding.inputs
        normed = self._hidden_norm.forward(batch.previous, batch.operand("normed streams", residual.shape[1]), batch)
        for stream, out in zip(normed.split(hidden, dim=1), residual.split(hidden, dim=1), strict=True):
            self._fc_hidden.forward(stream, out, batch)
        embedded = self._embedding.embed(batch.tokens, batch.buffer("block output", hidden), kernels)
        token = self._embedding_norm.forward(embedded, batch.operand("normed", hidden), kernels)
        kernels.spread(self._fc_embedding.forward(token, embedded, batch), residual)
        return residual

    def _outputs(self, residual: torch.Tensor, batch: ForwardBatch) -> torch.Tensor:
        return self._merge.read(residual, batch.buffer("merged", self._embedding.inputs), batch)
