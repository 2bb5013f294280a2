"""How many threads this process can keep busy: its affinity mask, capped by its cgroups' CPU quotas.

A container with a quota still sees all of the host's cores. A thread for each would use up the quota early in every
scheduling period, and the whole process would then be throttled until the next one.
"""

import os
import re
from collections.abc import Iterator
from pathlib import Path, PurePosixPath

_PROCESS = Path("/proc/self")


def available_cores() -> int:
    """The cores in the affinity mask, or the smallest CPU quota of this process's cgroups if that is less.

    A quota is rounded to the nearest whole core, halves up, and to at least 1. Both cgroup v1 and v2 are read.
    """
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    quotas = [quota for folder in _cgroup_folders() if (quota := _quota(folder)) is not None]
    return max(1, int(min([cores, *quotas]) + 0.5))


def _cgroup_folders() -> Iterator[Path]:
    """The folders of this process's CPU cgroup and of its ancestors, as far up as they are mounted."""
    cgroups = {}  # By the type of the file system that holds them.
    for line in _read(_PROCESS / "cgroup").splitlines():
        _, controllers, path = line.split(":", 2)
        if not controllers or "cpu" in controllers.split(","):
            cgroups["cgroup" if controllers else "cgroup2"] = PurePosixPath(path)

    for line in _read(_PROCESS / "mountinfo").split("\n"):
        mount, _, file_system = line.partition(" - ")
        if (cgroup := cgroups.get(file_system.partition(" ")[0])) is None:
            continue
        # A container may mount only its own subtree, and a cgroup outside its namespace is shown with "..".
        root, mount_point = map(_unescape, mount.split(" ")[3:5])
        if cgroup.is_relative_to(root) and ".." not in (below := cgroup.relative_to(root)).parts:
            yield from (mount_point / level for level in (below, *below.parents))


def _quota(folder: Path) -> float | None:
    """In cores. None if the cgroup has no CPU controller, or no limit, which is "max" in v2 and -1 in v1."""
    files = "cpu.max", "cpu.cfs_quota_us", "cpu.cfs_period_us"  # A cgroup has the first (v2) or the other two (v1).
    match " ".join(_read(folder / name) for name in files).split():
        case [quota, period] if quota.isdigit():
            return int(quota) / int(period)
    return None


def _unescape(field: str) -> Path:
    """mountinfo writes the spaces and backslashes of a path in octal."""
    return Path(re.sub(r"\\([0-7]{3})", lambda escape: chr(int(escape[1], 8)), field))


def _read(path: Path) -> str:
    """Empty if the file is absent, as all of these are on macOS, or hidden by a sandbox."""
    try:
        return os.fsdecode(path.read_bytes())
    except OSError:
        return ""
