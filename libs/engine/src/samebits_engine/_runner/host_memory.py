"""How much of the host's memory this process may still take, and how much of that the cache's lower tiers will.

The system grants any amount of memory, and kills the process that then writes to too much of it. So what will be
needed is checked beforehand.
"""

from collections.abc import Mapping, Sequence
from typing import Self

import attrs
import psutil

from samebits_hicache import TierOptions
from samebits_row_kernels import cgroup_free_memory

from .._api.options import EngineOptions


@attrs.frozen
class HostTiers:
    """The tiers that live in this machine's memory. By default there are none."""

    options: TierOptions = attrs.field(factory=TierOptions)
    has_store: bool = False

    @classmethod
    def of(cls, options: EngineOptions) -> Self:
        return cls(options.tiers, options.store is not None)

    def needs(self, payloads: Sequence[int]) -> dict[str, int]:
        """The most bytes that each holds, given the sizes of a whole page and a whole snapshot."""
        staging = self.options.staging_bytes(max(payloads)) if self.has_store else 0
        return {"the host cache": self.options.host_cache, "the staging buffer": staging}


def free_memory() -> int:
    """Under a cgroup's limit, the machine's free memory says nothing of what this process may take."""
    free, allowed = psutil.virtual_memory().available, cgroup_free_memory()
    return free if allowed is None else min(free, allowed)


def require_free(needs: Mapping[str, int]) -> None:
    """Raises `ValueError` unless all these bytes fit together."""
    if sum(needs.values()) > (free := free_memory()):
        parts = ", ".join(f"{size / 2**20:,.0f} MiB for {name}" for name, size in needs.items() if size)
        raise ValueError(f"the engine needs {parts}, but only {free / 2**20:,.0f} MiB of the host's memory are free")
