"""The model runner for a CPU. It owns the threads, and knows how much memory is free."""

from pathlib import Path

import attrs

from samebits_row_kernels import Team

from ..._backend import PoolSizes
from ..._checkpoint.weight_source import WeightSource
from ..._layers.shard import Shard
from ..host_memory import free_memory
from ..model_runner import ModelRunner
from .device import CpuDevice
from .graph_runner import CpuGraphRunner
from .sampler import CpuSampler
from .transfer import Transfers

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
        host_cache: int = 0,
        weights: WeightSource | None = None,
    ) -> None:
        """The `host_cache` will take its bytes from the same memory as the weights and the pools."""
        self._team, self._host_cache = Team(threads), host_cache
        try:
            arithmetic = ["cpu", quantize or "bfloat16"]
            super().__init__(folder, CpuDevice(self._team), arithmetic, quantize, shard, weights)
        except BaseException:
            self._team.close()
            raise
        self.info = attrs.evolve(self.info, paced_tokens=_PACED_TOKENS_PER_THREAD * self._team.threads)

    def _check_room(self, weight_bytes: int) -> None:
        """The system grants any amount of memory, and kills the process that then writes to too much of it."""
        if weight_bytes + self._host_cache > (free := free_memory()):
            beside = f" and the host cache {self._host_cache / 2**20:,.0f} MiB" if self._host_cache else ""
            raise ValueError(
                f"the weights need {weight_bytes / 2**20:,.0f} MiB{beside}, "
                f"but only {free / 2**20:,.0f} MiB of memory are free"
            )

    def free_bytes(self) -> int:
        return max(0, free_memory() - self._host_cache)

    def allocate(self, pools: PoolSizes) -> None:
        super().allocate(pools)
        self.attach(self.memory.blocks)

    def close(self) -> None:
        self.attach({})
        self._team.close()
        super().close()
