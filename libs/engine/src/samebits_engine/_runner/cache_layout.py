"""The bytes of a KV page and of a snapshot, as the layers' cache specs imply them, and one rank's part of those.

A page holds each layer's per-token tensors for 16 tokens, and a snapshot each layer's per-sequence tensors. Both follow
the order of the layers, with the MTP module last. A page is first sorted by the tensors' names, so that one copy moves
all layers' tensors of a name. Stores hold these bytes, so the order is released.
"""

import functools
import math

import attrs
import numpy as np
from numpy.typing import NDArray

from samebits_row_kernels import PAGE_TOKENS

from .._layers.cache_spec import CacheSpec, Scope
from .._layers.shard import Shard
from .._models.config import ModelConfig

Bytes = NDArray[np.uint8]

_VALUE_BYTES = {Scope.TOKEN: 2, Scope.SEQUENCE: 4}


@attrs.frozen
class CacheLayout:
    config: ModelConfig
    shard: Shard

    @functools.cached_property
    def whole(self) -> "CacheLayout":
        """The layout of a single rank that holds the whole model."""
        return CacheLayout(self.config, Shard(mtp=self.shard.mtp))

    @functools.cached_property
    def layers(self) -> dict[int, list[CacheSpec]]:
        """This rank's layers by number. The MTP module counts as the layer after the last."""
        layers = self.config.layers
        specs = {number: layers[number].cache_specs() for number in self.shard.layers(len(layers))}
        return specs | ({len(layers): self.config.mtp.cache_specs()} if self.shard.has_mtp else {})

    def specs(self, scope: Scope) -> list[tuple[int, CacheSpec]]:
        """(layer number, spec) in the order of a block."""
        found = [(number, spec) for number, specs in self.layers.items() for spec in specs if spec.scope is scope]
        return sorted(found, key=lambda each: each[1].name) if scope is Scope.TOKEN else found

    def shape(self, spec: CacheSpec) -> tuple[int, ...]:
        """Of this rank's part, in one page or one state."""
        inner = (PAGE_TOKENS // spec.tokens * math.prod(spec.inner),) if spec.scope is Scope.TOKEN else spec.inner
        return *spec.outer, sum(map(self._shard_for(spec).size, spec.heads)), *inner

    @property
    def page_bytes(self) -> int:
        return sum(self._bytes(spec) for _, spec in self.specs(Scope.TOKEN))

    @property
    def state_bytes(self) -> int:
        return sum(self._bytes(spec) for _, spec in self.specs(Scope.SEQUENCE))

    @property
    def payloads(self) -> tuple[int, int]:
        """The sizes of the blocks that the lower tiers hold, without their headers."""
        return self.page_bytes, self.state_bytes

    def within(self, block: Bytes, scope: Scope) -> list[Bytes]:
        """The views of a whole page or snapshot that, one after another, make up this rank's."""
        views, end = list[Bytes](), 0
        for number, spec in self.whole.specs(scope):
            start, end = end, end + self.whole._bytes(spec)
            if number in self.layers:
                for heads in block[start:end].reshape(math.prod(spec.outer), sum(spec.heads), -1):
                    views += [heads[own] for own in self._shard_for(spec).of_sections(*spec.heads)]
        return views

    def _shard_for(self, spec: CacheSpec) -> Shard:
        return self.shard.attention if spec.scope is Scope.TOKEN else self.shard

    def _bytes(self, spec: CacheSpec) -> int:
        return math.prod(self.shape(spec)) * _VALUE_BYTES[spec.scope]
