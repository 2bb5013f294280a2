"""Owns the threads, and says how much memory there is."""

from pathlib import Path

import attrs
import psutil
import torch

from samebits_row_kernels import Team

from ..._layers.shard import Shard
from ..model_runner import ModelRunner
from .device import CpuDevice
from .transfer import Transfers

_CGROUP = Path("/sys/fs/cgroup")
_PACED_TOKENS_PER_THREAD = 64


class CpuRunner(Transfers, ModelRunner):
    skips_unread_rows = True

    def __init__(
        self,
        folder: Path,
        threads: int | None = None,
        quantize: str | None = None,
        shard: Shard | None = None,
        host_cache: int = 0,
    ) -> None:
        """The `host_cache` will take its bytes from the same memory as the weights and the pools."""
        self._weights, self._host_cache = torch.int8 if quantize else torch.bfloat16, host_cache
        self._team = Team(threads)
        try:
            device = CpuDevice(self._team, self._weights)
            super().__init__(folder, device, ["cpu", quantize or "bfloat16"], shard)
        except BaseException:
            self._team.close()
            raise
        self.info = attrs.evolve(self.info, paced_tokens=_PACED_TOKENS_PER_THREAD * self._team.threads)

    def _check_room(self, weights: int) -> None:
        """The system grants any amount of memory, and kills the process that then writes to too much of it."""
        needed, free = weights * self._weights.itemsize, _free_memory()
        if needed + self._host_cache > free:
            beside = f" and the host cache {self._host_cache / 2**20:,.0f} MiB" if self._host_cache else ""
            raise ValueError(
                f"the weights need {needed / 2**20:,.0f} MiB{beside}, "
                f"but only {free / 2**20:,.0f} MiB of memory are free"
            )

    def free_bytes(self) -> int:
        return max(0, _free_memory() - self._host_cache)

    def close(self) -> None:
        self._team.close()
        super().close()


def _free_memory() -> int:
    """In a container, the machine's free memory says nothing of what this process may take."""
    free, limit = psutil.virtual_memory().available, _CGROUP / "memory.max"
    if limit.exists() and (most := limit.read_text().strip()).isdigit():
        return max(0, min(free, int(most) - psutil.Process().memory_info().rss))
    return free
