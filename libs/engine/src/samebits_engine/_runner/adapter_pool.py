"""One rank's adapter slots, across all its layers. A slot takes only the memory of the adapter that it holds."""

import math
from collections.abc import Callable, Sequence

from .._backend import PoolSizes
from .._checkpoint.adapter import Adapter
from .._layers.forward_batch import Buffers
from .._layers.kernels import Kernels
from .._layers.linear import ALIGNMENT
from .._layers.lora import Lora, Pair


class AdapterPool:
    def __init__(self, layers: Sequence[Lora], pools: PoolSizes, kernels: Kernels, buffers: Buffers) -> None:
        self._layers, self._kernels, self._buffers = layers, kernels, buffers
        self._slots, self._rank = pools.adapters, pools.adapter_rank
        self._recorded: int | None = None
        """How many layers had slots when the graphs were last recorded."""
        for layer in layers:
            layer.weights = None

    def load(
        self, slot: int, adapter: Adapter | None, check_room: Callable[[int], None], record: Callable[[], None]
    ) -> None:
        """Replace a slot's adapter, or with None empty it. After a failure it holds what it did before.

        `record` is called if the adapter reaches a layer that none before it has, since the graphs leave that out.
        """
        if not 0 <= slot < self._slots:
            raise ValueError(f"adapter slot {slot} is not one of {self._slots}")
        if adapter and adapter.rank > self._rank:
            raise ValueError(f"the adapter's rank is {adapter.rank}, but max_lora_rank is {self._rank}")
        found = {layer: layer.pairs(adapter) for layer in self._layers} if adapter else {}
        check_room(sum(_bytes_of(pair) for pairs in found.values() for pair in pairs if pair))
        packed = {}
        for layer, pairs in found.items():
            if not any(pairs):
                continue
            joined = 2 if layer.experts else 1  # PEFT may join the experts' gate and up, at twice the rank.
            packed[layer] = layer.open(self._slots, joined * self._rank, self._kernels, self._buffers).pack(pairs)
        opened = {layer: layer.weights for layer in self._layers if layer.weights is not None}
        if adapter and len(opened) != self._recorded:
            record()
            self._recorded = len(opened)
        for layer, weights in opened.items():
            weights.put(slot, packed.get(layer))


def _bytes_of(pair: Pair) -> int:
    a, b = pair
    rank = b.shape[-1]
    return (a.nbytes + b.nbytes) // rank * ALIGNMENT * math.ceil(rank / ALIGNMENT)
