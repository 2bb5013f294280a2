"""The multi-token prediction (MTP) module: from a token and the hidden state before it, the next hidden state.

The KV entry that pairs hidden state t - 1 with token t is kept at position t. So like all KV it depends on tokens 0..t
alone, and its pages are shared like any others. Position 0 has no hidden state before it, and attention skips it. RoPE
sees only distances, so this shift by one position changes nothing from training.
"""

import attrs
import torch

from .._checkpoint.files import CheckpointError
from .attention import Attention, AttentionConfig
from .cache_spec import CacheSpec, LayerCache, Scope
from .decoder_layer import DecoderLayer, FeedForwardConfig
from .forward_batch import ForwardBatch
from .linear import Linear
from .loader import Loader
from .rotary import RotaryEmbedding


@attrs.frozen
class MtpConfig:
    attention: AttentionConfig
    mlp: FeedForwardConfig
    hidden_size: int

    def cache_specs(self) -> list[CacheSpec]:
        last_hidden = CacheSpec(name="last_hidden", scope=Scope.SEQUENCE, heads=(1,), inner=(self.hidden_size,))
        return [*self.attention.cache_specs(), last_hidden]


class MtpModule:
    """Both of its passes read each row's previous hidden state from `batch.previous`."""

    last_hidden: torch.Tensor
    """For each state in the pool, the model's hidden state at its last token."""

    def __init__(self, config: MtpConfig, load: Loader, embedding: Linear, rotary: RotaryEmbedding) -> None:
        if not load.has("fc.weight"):
            raise CheckpointError("speculate is 'mtp', but the checkpoint has no MTP module; 'ngram' needs none")
        self._embedding, self._rotary = embedding, rotary
        self._input_norms = [load.rms_norm(f"pre_fc_norm_{name}") for name in ("embedding", "hidden")]
        self._fc = load.linear("fc", config.hidden_size, 2 * config.hidden_size)
        layer = load.within("layers.0")
        attention = Attention(config.attention, layer.within(config.attention.module), skip_first=True)
        self._layer = DecoderLayer(attention, config.mlp.load(layer.within("mlp")), layer)
        self._norm = load.rms_norm("norm")

    def bind(self, cache: LayerCache) -> None:
        self._layer.bind(cache)
        self.last_hidden = cache.tensors["last_hidden"][:, 0]

    def fill_cache(self, batch: ForwardBatch) -> torch.Tensor:
        """Write the KV of tokens that the model has computed, which takes neither attention nor the MLP."""
        residual = self._inputs(batch)
        self._layer.fill_cache(residual, self._rotary.angles(batch), batch)
        return residual

    def forward(self, batch: ForwardBatch) -> torch.Tensor:
        """Hidden states for the model's LM head, and for the next draft step."""
        residual = self._inputs(batch)
        self._layer.forward(residual, self._rotary.angles(batch), batch)
        return self._norm.forward(residual, residual, batch.kernels)

    def _inputs(self, batch: ForwardBatch) -> torch.Tensor:
        kernels, hidden = batch.kernels, self._embedding.inputs
        residual, joined = batch.buffer("predicted", hidden), batch.operand("joined", 2 * hidden)
        halves = self._embedding.embed(batch.tokens, residual, kernels), batch.previous
        for half, norm, out in zip(halves, self._input_norms, joined.split(hidden, dim=1), strict=True):
            norm.forward(half, out, kernels)
        return self._fc.forward(joined, residual, batch)
