"""The device memory of the paged KV cache and of the recurrent states, and each layer's views of it."""

import itertools
import math

import torch

from .._backend import KV, SNAPSHOT, PoolSizes
from .._layers.cache_spec import LayerCache, Scope
from .._layers.device import Device
from .cache_layout import CacheLayout
from .context_attention import pages_in_pool
from .state_pool import StatePool


class MemoryPool:
    def __init__(self, layout: CacheLayout, sizes: PoolSizes, device: Device) -> None:
        views: dict[int, dict[str, torch.Tensor]] = {number: {} for number in layout.layers}
        pages = pages_in_pool(sizes, layout.shard.cp_size)

        # Consecutive layers with the same spec share a tensor, so that one copy moves a page of all of them.
        self.kv: list[torch.Tensor] = []
        for spec, group in itertools.groupby(layout.specs(Scope.TOKEN), lambda each: each[1]):
            numbers, (*heads, page) = [number for number, _ in group], layout.shape(spec)
            self.kv.append(device.zeros((len(numbers), *heads, pages, page), torch.bfloat16))
            for number, view in zip(numbers, self.kv[-1], strict=True):
                views[number][spec.name] = view

        self.states = StatePool(sizes, layout.state_bytes // torch.float32.itemsize, device)
        rest = self.states.pool
        for number, spec in layout.specs(Scope.SEQUENCE):
            own, rest = rest.tensor_split([math.prod(shape := layout.shape(spec))], dim=1)
            views[number][spec.name] = own.unflatten(1, shape)

        self.layers = {number: LayerCache(tensors, sizes.running) for number, tensors in views.items()}
        self.blocks = {KV: [each.movedim(-2, 0) for each in self.kv], SNAPSHOT: [self.states.pool[sizes.running :]]}
        """For each component of a `Move`, tensors with the slots along their first dimension. A block is their rows."""
