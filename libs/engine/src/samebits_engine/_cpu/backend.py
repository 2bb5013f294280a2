"""Owns the threads, and says how much memory there is."""

from pathlib import Path

import psutil
import torch

from samebits_row_kernels import Team

from .._model import Share
from .._runner import ModelBackend
from .device import CpuDevice
from .transfer import Transfers

_CGROUP = Path("/sys/fs/cgroup")


class CpuBackend(Transfers, ModelBackend):
    def __init__(
        self, folder: Path, threads: int | None = None, quantize: str | None = None, share: Share | None = None
    ) -> None:
        self._team = Team(threads)
        try:
            device = CpuDevice(self._team, torch.int8 if quantize else torch.bfloat16)
            super().__init__(folder, device, ["cpu", quantize or "bfloat16"], share)
        except BaseException:
            self._team.close()
            raise

    def free_bytes(self) -> int:
        """In a container, the machine's free memory says nothing of what this process may take."""
        free, limit = psutil.virtual_memory().available, _CGROUP / "memory.max"
        if limit.exists() and (most := limit.read_text().strip()).isdigit():
            return max(0, min(free, int(most) - psutil.Process().memory_info().rss))
        return free

    def close(self) -> None:
        self._team.close()
        super().close()
