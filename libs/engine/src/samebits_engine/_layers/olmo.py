"""The layers of Olmo Hybrid. Those with Gated DeltaNet are pre-norm. Those with attention normalise each output.

Published checkpoints name some tensors as OLMo-core does, and `transformers` renames them as it loads. Both forms load.
"""

from collections.abc import Sequence
from typing import ClassVar

import attrs
import torch

from .._checkpoint.weight_source import TensorSlice
from .attention import AttentionConfig
from .cache_spec import LayerCache
from .decoder_layer import DecoderLayerConfig, Layer
from .forward_batch import ForwardBatch
from .gated_delta_net import CONV_WIDTH, GdnConfig
from .loader import Loader
from .lora import Projection
from .mlp import MlpConfig
from .norm import RmsNorm

OLMO_CORE_NORMS = {"input_layernorm": "attention_layer_norm", "post_attention_layernorm": "feedforward_layer_norm"}
"""By their names in `transformers`."""
OLMO_CORE_CONVS = "q_conv1d", "k_conv1d", "v_conv1d"
"""One after another they are `conv1d`. `transformers` saves three equal parts, whatever the sizes of q, k and v."""


@attrs.frozen(kw_only=True)
class OlmoGdnConfig(GdnConfig):
    """With a projection for each of q, k, v, the output gate (g), a and b."""

    norm_name: ClassVar[str] = "o_norm"
    norm_eps: ClassVar[float | None] = 1e-5
    output_name: ClassVar[str] = "o_proj"

    @property
    def input_sizes(self) -> dict[str, int]:
        """The outputs of each projection of the layer's input."""
        sizes = *self.qkv_sizes, self.qkv_sizes[2], self.num_value_heads, self.num_value_heads
        return {f"{letter}_proj": size for letter, size in zip("qkvgab", sizes, strict=True)}

    def input_rows(self, load: Loader) -> tuple[Sequence[TensorSlice], Sequence[Projection]]:
        sizes = self.input_sizes.items()
        parts = [load.tensor(f"{name}.weight", size, load.hidden_size)[load.shard.of(size)] for name, size in sizes]
        return parts, Projection.all_of(parts)

    def conv_tensors(self, load: Loader) -> Sequence[TensorSlice]:
        names = [f"{name}.weight" for name in OLMO_CORE_CONVS]
        if not load.has(names[0]):
            return super().conv_tensors(load)
        stored = [load.source.sizes.get(load.prefix + name, 0) // CONV_WIDTH for name in names]
        sizes = stored if sum(stored) == sum(self.qkv_sizes) else self.qkv_sizes  # Or else `tensor` names the fault.
        return [load.tensor(name, size, 1, CONV_WIDTH) for name, size in zip(names, sizes, strict=True)]


@attrs.frozen(kw_only=True)
class OlmoAttentionConfig(AttentionConfig):
    """A token's queries are normalised together, over all heads, and so are its keys."""

    rotary: bool = True
    """Without RoPE, only the Gated DeltaNet layers tell positions apart."""

    def sharded_sizes(self, tp_size: int) -> dict[str, int]:
        """No KV head is copied to several ranks: the ranks' keys must join into one row for their norm."""
        return {"num_attention_heads": self.num_heads, "num_key_value_heads": self.num_kv_heads}


@attrs.frozen
class PreNormLayerConfig(DecoderLayerConfig):
    def load(self, load: Loader) -> Layer:
        return super().load(_either_naming(load))


@attrs.frozen
class PostNormLayerConfig(DecoderLayerConfig):
    mixer: OlmoAttentionConfig
    mlp: MlpConfig

    def load(self, load: Loader) -> Layer:
        return PostNormLayer(self, _either_naming(load))


class PostNormLayer:
    """Attention and the MLP each read the residual stream as it is. Their outputs are normalised, and then added."""

    def __init__(self, config: PostNormLayerConfig, load: Loader) -> None:
        self._attention = _Attention(config.mixer, load.within(config.mixer.module))
        self._mlp = config.mlp.load(load.within("mlp"))
        self._attention_norm = load.rms_norm("post_attention_layernorm")
        self._mlp_norm = load.rms_norm("post_feedforward_layernorm")

    def bind(self, cache: LayerCache) -> None:
        self._attention.kv = cache.tensors["kv"]

    def forward(self, residual: torch.Tensor, angles: torch.Tensor, batch: ForwardBatch) -> None:
        kernels, out = batch.kernels, batch.buffer("sublayer output", residual.shape[1])
        self._attention.forward(out, residual, angles, batch)
        kernels.add_bias(residual, self._attention_norm.forward(out, out, kernels))
        self._mlp.forward(out, residual, batch, add=False)
        kernels.add_bias(residual, self._mlp_norm.forward(out, out, kernels))

    def fill_cache(self, residual: torch.Tensor, angles: torch.Tensor, batch: ForwardBatch) -> None:
        self._attention.project(residual, angles, batch)


class _Attention:
    kv: torch.Tensor

    def __init__(self, config: OlmoAttentionConfig, load: Loader) -> None:
        self._config, self._shard, hidden = config, load.shard, load.hidden_size
        queries, keys = config.num_heads * config.head_dim, config.num_kv_heads * config.head_dim
        sizes = {"q_proj": queries, "k_proj": keys, "v_proj": keys}
        of = load.shard.attention.of
        parts = [load.tensor(f"{name}.weight", size, hidden)[of(size)] for name, size in sizes.items()]
        self._widths = [len(part.rows) for part in parts]
        self._qkv_proj = load.fused_linear(*parts, bias=config.qkv_bias)
        self._q_norm, self._k_norm = load.rms_norm("q_norm", queries), load.rms_norm("k_norm", keys)
        self._o_proj = load.linear("o_proj", hidden, queries, bias=config.o_bias)

    def forward(self, out: torch.Tensor, x: torch.Tensor, angles: torch.Tensor, batch: ForwardBatch) -> None:
        q, mixed = self.project(x, angles, batch), batch.operand("mixed", self._o_proj.inputs)
        batch.attend(q, self.kv, out=self._shard.own(mixed).unflatten(1, (-1, self._config.head_dim)))
        self._o_proj.forward(self._shard.gather(mixed, batch.kernels), out, batch)

    def project(self, x: torch.Tensor, angles: torch.Tensor, batch: ForwardBatch) -> torch.Tensor:
        """Write the keys and values to the cache, and return the queries."""
        projected = self._qkv_proj.forward(x, batch.operand("projected", self._qkv_proj.outputs), batch)
        q, k, v = torch.split(projected, self._widths, dim=1)
        q = self._normalised(q, self._q_norm, "all queries", batch)
        k = self._normalised(k, self._k_norm, "all keys", batch)
        q, k, v = (torch.unflatten(each, 1, (-1, self._config.head_dim)) for each in (q, k, v))
        if self._config.rotary:
            batch.kernels.rotate(q, angles)
            batch.kernels.rotate(k, angles)
        batch.kernels.store_kv(k, v, self.kv, batch.paged)
        return q

    def _normalised(self, own: torch.Tensor, norm: RmsNorm, buffer: str, batch: ForwardBatch) -> torch.Tensor:
        """Every rank gathers all heads and sums their squares itself, in the order of a single rank."""
        shard, whole = self._shard, own
        if shard.attention.tp_size > 1:
            whole = shard.gather(batch.operand(buffer, len(norm.scale)), batch.kernels, shard.within_attention.own(own))
        return shard.attention.own(norm.forward(whole, whole, batch.kernels))


class _EitherNaming(Loader):
    def rms_norm(self, name: str, size: int | None = None) -> RmsNorm:
        other = OLMO_CORE_NORMS.get(name, name)
        return super().rms_norm(other if self.has(f"{other}.weight") else name, size)


def _either_naming(load: Loader) -> Loader:
    return _EitherNaming(**attrs.asdict(load, recurse=False))
