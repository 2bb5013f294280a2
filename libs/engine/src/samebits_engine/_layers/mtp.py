"""The MTP head: from a token and the hidden state before it, a hidden state for the token after.

The entry that pairs hidden state t - 1 with token t is kept at position t. So like all KV it depends on tokens 0..t
alone, and its pages are shared like any others. Position 0 has nothing before it, and attention skips it; RoPE sees
only distances, which the shift leaves as they were in training.
"""

import torch

from .._checkpoint.files import CheckpointError
from .attention import Attention
from .cache_layout import CacheLayout
from .decoder_layer import DecoderLayer
from .device import Weight
from .forward_batch import ForwardBatch
from .loader import Loader


class MtpModule:
    """Both of its passes read each row's previous hidden state from `step.previous`."""

    def __init__(self, load: Loader, embedding: Weight, frequencies: torch.Tensor) -> None:
        if "mtp.fc.weight" not in load.tensors:
            raise CheckpointError("speculate is 'mtp', but the checkpoint has no MTP head; 'ngram' needs none")
        config, load = load.config, load.within("mtp")
        self._eps, self._shard, self._embedding, self._frequencies = config.eps, load.shard, embedding, frequencies
        self._input_norms = [load.norm_scale(f"pre_fc_norm_{name}", config.hidden) for name in ("embedding", "hidden")]
        self._join = load.strip(2 * config.hidden, fc=config.hidden)
        last = CacheLayout(config, load.shard).page_shape[0] - 1
        attention = Attention(load.within("layers.0.self_attn"), last, skip_first=True)
        self._layer = DecoderLayer(load.within("layers.0"), attention)
        self._norm = load.norm_scale("norm", config.hidden)

    def remember(self, step: ForwardBatch) -> torch.Tensor:
        """Write the KV of tokens that the model has read, which takes neither attention nor the MLP."""
        residual = self._inputs(step)
        self._layer.remember(residual, step.angles(self._frequencies), step)
        return residual

    def predict(self, step: ForwardBatch) -> torch.Tensor:
        """Hidden states for the model's own head, and for the next prediction."""
        residual = self._inputs(step)
        self._layer.add_to(residual, step.angles(self._frequencies), step)
        return step.kernels.rms_norm(residual, self._norm, self._eps, out=residual)

    def _inputs(self, step: ForwardBatch) -> torch.Tensor:
        kernels, hidden = step.kernels, self._embedding.inputs
        residual, joined = step.buffer("predicted", hidden), step.operand("joined", 2 * hidden)
        halves = kernels.embed(step.tokens, self._embedding, out=residual), step.previous
        for half, scale, out in zip(halves, self._input_norms, joined.split(hidden, dim=1), strict=True):
            kernels.rms_norm(half, scale, self._eps, out=out)
        return self._shard.linear(joined, self._join, residual, kernels)
