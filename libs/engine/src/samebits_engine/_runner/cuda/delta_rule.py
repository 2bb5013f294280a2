"""What the form of the delta rule means for the cache and for memory."""

import attrs

import samebits_gdn_kernels.triton as gdn

from ..._backend import BackendInfo
from ..._layers.gated_delta_net import GdnConfig
from ..._layers.shard import Shard
from ..._models.config import ModelConfig

_CHUNK_TOKENS = 16
"""The state pool holds a sequence's state at the last multiple of this, and its open chunks hold the rows since."""


def declare_chunked(info: BackendInfo, model: ModelConfig, shard: Shard) -> BackendInfo:
    if not (config := model.find(GdnConfig)):
        return info
    layers = sum(model.layers[number].mixer == config for number in shard.layers(len(model.layers)))
    open_chunks = gdn.OpenChunks.empty(1, *config.sharded(shard).head_sizes, device="meta", deferred=True)
    extra = info.running_extra_bytes + open_chunks.nbytes * layers
    return attrs.evolve(info, snapshot_grid=_CHUNK_TOKENS, running_extra_bytes=extra)
