"""How much of the host's memory this process may still take."""

from pathlib import Path

import psutil

_CGROUP = Path("/sys/fs/cgroup")


def free_memory() -> int:
    """In a container, the machine's free memory says nothing of what this process may take."""
    free, limit = psutil.virtual_memory().available, _CGROUP / "memory.max"
    if limit.exists() and (most := limit.read_text().strip()).isdigit():
        return max(0, min(free, int(most) - psutil.Process().memory_info().rss))
    return free
