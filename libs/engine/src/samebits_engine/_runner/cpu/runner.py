"""The model runner for a CPU. It owns the threads, and knows how much memory is free."""

from pathlib import Path

import attrs

from samebits_row_kernels import Team

from ..._backend import PoolSizes
from ..._checkpoint.weight_source import WeightSource
from ..._layers.shard import Shard
from ..host_memory import HostTiers, free_memory, require_free
from ..image_encodings import VisionOptions
from ..model_runner import ModelRunner
from .device import CpuDevice
from .graph_runner import CpuGraphRunner
from .sampler import CpuSampler
from .transfer import Transfers, spare_bytes

_PACED_TOKENS_PER_THREAD = 64


class CpuRunner(Transfers, ModelRunner):
    graph_runner_class = CpuGraphRunner
    sampler_class = CpuSampler
    skips_unread_rows = True
    has_own_int8 = True

    def __init__(
        self,
        folder: Path,
        threads: int | None = None,
        quantize: str | None = None,
        shard: Shard | None = None,
        tiers: HostTiers | None = None,
        weights: WeightSource | None = None,
        vision: VisionOptions | None = None,
    ) -> None:
        """The `tiers` will take their bytes from the same memory as the weights and the pools."""
        self._team, self._tiers = Team(threads), tiers or HostTiers()
        try:
            arithmetic = ["cpu", quantize or "bfloat16"]
            super().__init__(folder, CpuDevice(self._team), arithmetic, quantize, shard, weights, vision)
        except BaseException:
            self._team.close()
            raise
        self.info = attrs.evolve(self.info, paced_tokens=_PACED_TOKENS_PER_THREAD * self._team.threads)

    def _check_room(self, weight_bytes: int) -> None:
        require_free({"the weights": weight_bytes} | self._tiers.needs(self.cache_layout.whole.payloads))

    def _check_adapter_room(self, size: int) -> None:
        require_free({"the adapter": size})

    def free_bytes(self) -> int:
        tiers = sum(self._tiers.needs(self.cache_layout.whole.payloads).values())
        spares = min(tiers, spare_bytes(self.cache_layout.payloads))  # Each was in use by the tiers before.
        return max(0, free_memory() - tiers - spares)

    def allocate(self, pools: PoolSizes) -> None:
        super().allocate(pools)
        self.attach(self.memory.blocks)

    def close(self) -> None:
        self.attach({})
        self._team.close()
        super().close()
