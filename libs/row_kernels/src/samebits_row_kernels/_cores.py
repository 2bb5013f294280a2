"""How many threads this process can keep busy: its affinity mask, capped by its cgroups' CPU quotas.

A container with a quota still sees all of the host's cores. A thread for each would use up the quota early in every
scheduling period, and the whole process would then be throttled until the next one.
"""

import os
from pathlib import Path

from ._cgroups import cgroup_folders, read


def available_cores() -> int:
    """The cores in the affinity mask, or the smallest CPU quota of this process's cgroups if that is less.

    A quota is rounded to the nearest whole core, halves up, and to at least 1. Both cgroup v1 and v2 are read.
    """
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    quotas = [quota for folder in cgroup_folders("cpu") if (quota := _quota(folder)) is not None]
    return max(1, int(min([cores, *quotas]) + 0.5))


def _quota(folder: Path) -> float | None:
    """In cores. None if the cgroup has no CPU controller, or no limit, which is "max" in v2 and -1 in v1."""
    files = "cpu.max", "cpu.cfs_quota_us", "cpu.cfs_period_us"  # A cgroup has the first (v2) or the other two (v1).
    match " ".join(read(folder / name) for name in files).split():
        case [quota, period] if quota.isdigit():
            return int(quota) / int(period)
    return None
