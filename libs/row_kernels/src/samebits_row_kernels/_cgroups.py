"""The cgroups, v1 or v2, that limit this process: its own and every ancestor, as in a container or a systemd slice."""

import os
import re
from collections.abc import Iterator
from pathlib import Path, PurePosixPath

_PROCESS = Path("/proc/self")
_MEMORY_FILES = (  # For v2 and v1: the limits, the usage, and the prefix of the statistics that include descendants.
    (("memory.max", "memory.high"), "memory.current", ""),
    (("memory.limit_in_bytes",), "memory.usage_in_bytes", "total_"),
)


def cgroup_free_memory() -> int | None:
    """The bytes that this process may still take before one of its cgroups reaches a limit. None if none has any.

    Every process in a cgroup counts against its limit. Cached files do not, since the kernel drops them to make room.
    """
    room = []
    for folder in cgroup_folders("memory"):
        statistics = dict(line.split() for line in read(folder / "memory.stat").splitlines())
        for limits, usage, prefix in _MEMORY_FILES:
            cached = sum(int(statistics.get(f"{prefix}{kind}_file", 0)) for kind in ("active", "inactive"))
            used = max(0, int(read(folder / usage) or 0) - cached)
            room += [max(0, int(limit) - used) for name in limits if (limit := read(folder / name).strip()).isdigit()]
    return min(room, default=None)


def cgroup_folders(controller: str) -> Iterator[Path]:
    """The folders of this process's cgroup for a controller and of its ancestors, as far up as they are mounted."""
    cgroups = {}  # By the type of the file system that holds them.
    for line in read(_PROCESS / "cgroup").splitlines():
        _, controllers, path = line.split(":", 2)
        if not controllers or controller in controllers.split(","):
            cgroups["cgroup" if controllers else "cgroup2"] = PurePosixPath(path)

    for line in read(_PROCESS / "mountinfo").split("\n"):
        mount, _, file_system = line.partition(" - ")
        if (cgroup := cgroups.get(file_system.partition(" ")[0])) is None:
            continue
        # A container may mount only its own subtree, and a cgroup outside its namespace is shown with "..".
        root, mount_point = map(_unescape, mount.split(" ")[3:5])
        if cgroup.is_relative_to(root) and ".." not in (below := cgroup.relative_to(root)).parts:
            yield from (mount_point / level for level in (below, *below.parents))


def _unescape(field: str) -> Path:
    """mountinfo writes the spaces and backslashes of a path in octal."""
    return Path(re.sub(r"\\([0-7]{3})", lambda escape: chr(int(escape[1], 8)), field))


def read(path: Path) -> str:
    """Empty if the file is absent, as all of these are on macOS, or hidden by a sandbox."""
    try:
        return os.fsdecode(path.read_bytes())
    except OSError:
        return ""
