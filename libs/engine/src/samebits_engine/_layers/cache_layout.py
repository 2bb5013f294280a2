"""What a rank keeps of each page and each state, and where that lies in the whole.

A page is bfloat16 of [attention layers, 2, KV heads, page], and the MTP layer comes last. A state is FP32: for each
recurrent layer its matrices and then its convolution's last inputs, and with MTP the last hidden state at the end.
"""

import math

import attrs
import numpy as np
from numpy.typing import NDArray

from samebits_row_kernels import PAGE_TOKENS

from .._checkpoint.config import ModelConfig
from .gated_delta_net import state_sizes
from .shard import Shard

Bytes = NDArray[np.uint8]


@attrs.frozen
class CacheLayout:
    config: ModelConfig
    shard: Shard

    @property
    def whole(self) -> "CacheLayout":
        return CacheLayout(self.config, Shard(mtp=self.shard.mtp))

    @property
    def page_shape(self) -> tuple[int, int, int, int]:
        layers = len(self._layers(recurrent=False)) + self.shard.has_mtp
        return layers, 2, self.shard.size(self.config.kv_heads), PAGE_TOKENS * self.config.head_size

    @property
    def recurrent_shape(self) -> tuple[int, int]:
        """(layers, values of each)"""
        delta = self.config.delta
        return len(self._layers(recurrent=True)), sum(state_sizes(self.shard.delta(delta))) if delta else 0

    @property
    def state_size(self) -> int:
        return math.prod(self.recurrent_shape) + self.shard.has_mtp * self.config.hidden

    @property
    def page_bytes(self) -> int:
        return 2 * math.prod(self.page_shape)

    @property
    def state_bytes(self) -> int:
        return 4 * self.state_size

    def within_page(self, whole: Bytes) -> list[Bytes]:
        """The views of a whole page that make up this rank's, one after another."""
        first, page = self._layers(recurrent=False).start, whole.reshape(*self.whole.page_shape, 2)
        return [page[first : first + self.page_shape[0], :, self.shard.of(self.config.kv_heads)]]

    def within_state(self, whole: Bytes) -> list[Bytes]:
        """As `within_page`, for a state."""
        shape, values, views = self.config.delta, whole.reshape(-1, 4), []
        if shape is not None:
            for layer in self._layers(recurrent=True):
                matrices, recent = state_sizes(shape)
                start = layer * (matrices + recent)
                views.append(values[self.shard.of(matrices, offset=start)])
                for inputs in values[start + matrices :][:recent].reshape(-1, shape.channels, 4):
                    views += [inputs[channels] for channels in self.shard.channels(shape)]
        return [*views, values[-self.config.hidden :]] if self.shard.has_mtp else views

    def _layers(self, *, recurrent: bool) -> range:
        """This rank's layers of one kind, numbered among the model's of that kind."""
        kinds, own = self.config.recurrent, self.shard.layers(self.config)
        return range(kinds[: own.start].count(recurrent), kinds[: own.stop].count(recurrent))
