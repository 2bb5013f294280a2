"""The hashed n-gram embedding, which checkpoints call PLE (per-layer embedding).

A token reads a few rows of a table that is far too large to load. They give one value, which each stream gates by its
own key. The gated values, and a dilated convolution over them, are added to the streams.

The table stays in its files, so the host reads the rows before a step's graph runs: see `NgramFeeder`.
"""

from typing import Self

import attrs
import torch

from .._api.validators import integer
from .._checkpoint.hf_config import HfConfig
from .._checkpoint.weight_source import NGRAM_TABLE, Constants
from .cache_spec import CacheSpec, LayerCache, Scope
from .forward_batch import ForwardBatch
from .linear import ALIGNMENT
from .loader import Loader
from .ngram_hash import NgramHash
from .streams import StreamNorm, StreamsConfig

_MOST_TAPS = 16
_STATE_ALIGNMENT = 4  # A GPU's kernels need each state to start at a multiple of 16 bytes.


@attrs.frozen(kw_only=True)
class NgramConfig:
    hash: NgramHash
    table_rows: int
    """With the padding after the last head's."""
    size: int
    """Of all heads' rows together."""
    taps: int
    channels: int
    """Of the convolution, which has one for each value of the streams. Its dilation is the hash's `length`."""

    @classmethod
    def read(cls, hf: HfConfig, index: int, streams: StreamsConfig) -> Self:
        hashed, hidden = NgramHash.read(hf, index), hf.size("hidden_size")
        size, used = hf.size("ple_embed_dim", hidden, multiple=ALIGNMENT), sum(hashed.sizes)
        if size % len(hashed.sizes):
            raise hf.error(f"ple_embed_dim ({size}) is no multiple of the {len(hashed.sizes)} n-gram heads")
        return cls(
            hash=hashed,
            table_rows=used + -used % hf.get("make_ngram_vocab_size_divisible_by", integer(1), 128),
            size=size,
            taps=hf.get("ple_conv_kernel_size", integer(2, _MOST_TAPS), 4),
            channels=streams.count * hidden,
        )

    @property
    def table_shape(self) -> tuple[int, int]:
        return self.table_rows, self.size // len(self.hash.sizes)

    @property
    def reach(self) -> int:
        """How many tokens back the convolution's oldest tap is."""
        return (self.taps - 1) * self.hash.length

    @property
    def hash_tensors(self) -> Constants:
        """The hash's constants, under the names that they have beside the table in a checkpoint."""
        return {
            "layer_multipliers": self.hash.multipliers,
            "ngram_heads_vocab_sizes": self.hash.sizes,
            "ngram_heads_offsets": self.hash.offsets,
        }

    def cache_specs(self) -> list[CacheSpec]:
        recent = self.hash.length - 1
        shapes = {
            "ngram_conv_state": (self.reach, self.channels),
            "recent_tokens": (recent + -recent % _STATE_ALIGNMENT,),
        }
        return [CacheSpec(name=name, scope=Scope.SEQUENCE, heads=(1,), inner=shape) for name, shape in shapes.items()]


class NgramEmbedding:
    """Every tensor-parallel rank computes all of it."""

    looked_up: torch.Tensor
    """[most rows, size]: where the table's rows for a step are put before it runs."""
    recent_tokens: torch.Tensor
    """For each state in the pool, its last tokens, the newest first. Each is its id plus 1, so 0 stands for none."""

    def __init__(self, config: NgramConfig, streams: StreamsConfig, load: Loader) -> None:
        self.config, self._widths = config, [config.channels, load.hidden_size]
        self.table = load.within("ple_embedding").mapped(NGRAM_TABLE, config.table_shape, config.hash_tensors)
        outputs = zip(("key_proj", "value_proj"), self._widths, strict=True)
        self._kv_proj = load.fused_linear(*(load.tensor(f"{name}.weight", rows, config.size) for name, rows in outputs))
        self._query_norm, self._key_norm, self._conv_norm = (
            StreamNorm(streams, load, f"norm_{name}") for name in ("query", "key", "conv")
        )
        conv = load.tensor("conv1d.weight", config.channels, 1, config.taps)
        self._conv = load.floats(conv, derive=lambda taps: taps[:, 0].T.contiguous())

    def bind(self, cache: LayerCache) -> None:
        self._conv_state = cache.tensors["ngram_conv_state"][:, 0]
        self.recent_tokens = cache.tensors["recent_tokens"][:, 0, : self.config.hash.length - 1]

    def forward(self, streams: torch.Tensor, batch: ForwardBatch) -> None:
        kernels, width, dilation = batch.kernels, self.config.channels, self.config.hash.length
        projected = batch.operand("projected", self._kv_proj.outputs)
        k, value = self._kv_proj.forward(self.looked_up[: len(streams)], projected, batch).split(self._widths, dim=1)
        q = self._query_norm.forward(streams, batch.operand("normed streams", width), batch)
        gated = kernels.gate_value(q, self._key_norm.forward(k, k, batch), value, out=k)
        kernels.spread(gated, streams)
        normed = self._conv_norm.forward(gated, q, batch)
        kernels.dilated_conv(normed, self._conv, self._conv_state, batch.recurrent, dilation=dilation, out=gated)
        kernels.spread(gated, streams)
