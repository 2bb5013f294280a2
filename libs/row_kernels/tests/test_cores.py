"""Cores and memory on fake cgroup trees, for a process whose affinity mask has 8 cores."""

import os

import pytest

from samebits_row_kernels import Team, _cgroups, available_cores, cgroup_free_memory


@pytest.fixture
def container(tmp_path, monkeypatch):
    """Writes /proc/self/cgroup, a mount for each (type, root, folder), and the files of the cgroups."""
    monkeypatch.setattr(_cgroups, "_PROCESS", tmp_path)
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(range(8)), raising=False)

    def write(cgroups, mounts, files):
        lines = ["20 1 8:1 / /caf\udce9 rw - ext4 /dev/sda1 rw"]  # A mount point need not be UTF-8.
        for kind, root, folder in mounts:
            mount_point = str(tmp_path / folder).replace(" ", r"\040")
            lines.append(f"30 20 0:26 {root} {mount_point} rw shared:4 - {kind} cgroup rw")
        for name, text in {"cgroup": cgroups, "mountinfo": "\n".join(lines), **files}.items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_bytes(os.fsencode(f"{text}\n"))

    return write


@pytest.mark.parametrize("version", [1, 2])
@pytest.mark.parametrize(
    ("quota", "cores"), [(None, 8), (1000, 1), (70_000, 1), (75_000, 2), (105_000, 2), (125_000, 3), (800_000, 8)]
)
def test_a_quota_is_rounded_to_the_nearest_core_and_never_exceeds_the_mask(container, version, quota, cores):
    if version == 1:
        files = {"fs/cpu.cfs_quota_us": quota or -1, "fs/cpu.cfs_period_us": 50_000}
        container("4:cpu,cpuacct:/", [("cgroup", "/", "fs")], files)
    else:
        container("0::/", [("cgroup2", "/", "fs")], {"fs/cpu.max": f"{quota or 'max'} 50000"})
    assert available_cores() == cores


@pytest.mark.parametrize("tightest", ["fs", "fs/pods", "fs/pods/pod:1"])
def test_the_smallest_quota_among_the_ancestors_counts(container, tightest):
    files = {f"{folder}/cpu.max": "600000 100000" for folder in ("fs", "fs/pods", "fs/pods/pod:1")}
    files |= {f"{tightest}/cpu.max": "300000 100000", "fs/pods/other/cpu.max": "100000 100000"}
    container("0::/pods/pod:1/no-controller", [("cgroup2", "/", "fs")], files)
    assert available_cores() == 3


def test_a_v1_parent_counts_where_both_versions_are_mounted(container):
    quotas = {"jobs": 400_000, "jobs/a": -1, "other": 100_000}
    files = {f"cpu/{group}/cpu.cfs_quota_us": quota for group, quota in quotas.items()}
    files |= {f"cpu/{group}/cpu.cfs_period_us": 100_000 for group in quotas}
    mounts = [("cgroup", "/", "cpuset"), ("cgroup", "/", "cpu"), ("cgroup2", "/", "unified")]
    container("4:cpu:/jobs/a\n3:cpuset:/other\n0::/other", mounts, files)
    assert available_cores() == 4


@pytest.mark.parametrize(
    ("cgroup", "root", "cores"),
    [("/docker/a", "/docker/a", 2), ("/docker/a/b", "/docker/a", 2), ("/docker/ab", "/docker/a", 8), ("/../b", "/", 8)],
)
def test_a_mounted_subtree_counts_only_if_it_holds_the_process(container, cgroup, root, cores):
    container(f"0::{cgroup}", [("cgroup2", root, "sys fs")], {"sys fs/cpu.max": "200000 100000", "cpu.max": "1 1"})
    assert available_cores() == cores


def test_without_cgroups_the_mask_counts_and_without_a_mask_all_cores(container, monkeypatch):
    assert available_cores() == 8
    monkeypatch.delattr(os, "sched_getaffinity")
    monkeypatch.setattr(os, "cpu_count", lambda: 6)
    assert available_cores() == 6


def test_the_quota_sets_the_default_number_of_threads(container):
    container("0::/", [("cgroup2", "/", "fs")], {"fs/cpu.max": "300000 100000"})
    with Team() as default, Team(4) as chosen:
        assert (default.threads, chosen.threads) == (3, 4)


@pytest.mark.parametrize("tightest", ["fs", "fs/system.slice", "fs/system.slice/llm.service"])
@pytest.mark.parametrize("limit", ["memory.max", "memory.high", "memory.limit_in_bytes"])
def test_free_memory_is_the_least_that_any_ancestor_has_left_without_its_cached_files(container, limit, tightest):
    """The tightest has the highest limit, but other processes have taken most of it."""
    v1 = limit == "memory.limit_in_bytes"
    usage, stat = "memory.current", "anon 800\nfile 130\nshmem 30\nactive_file 60\ninactive_file 40"
    if v1:
        usage, stat = "memory.usage_in_bytes", "inactive_file 1\ntotal_active_file 60\ntotal_inactive_file 40"
    files = {f"fs/system.slice/other/{limit}": 1}
    for folder in ("fs", "fs/system.slice", "fs/system.slice/llm.service"):
        most, used = (1000, 930) if folder == tightest else (500, 200)
        files |= {f"{folder}/{limit}": most, f"{folder}/{usage}": used, f"{folder}/memory.stat": stat}
    cgroups = "5:cpu:/system.slice/other\n4:memory:" if v1 else "0::"
    container(f"{cgroups}/system.slice/llm.service", [("cgroup" if v1 else "cgroup2", "/", "fs")], files)
    assert cgroup_free_memory() == 170


@pytest.mark.parametrize(("limit", "free"), [("max", None), (300, 100), (100, 0)])
def test_memory_may_be_unlimited_or_overdrawn(container, limit, free):
    assert cgroup_free_memory() is None
    container(
        "0::/", [("cgroup2", "/", "fs")], {"fs/memory.max": "max", "fs/memory.high": limit, "fs/memory.current": 200}
    )
    assert cgroup_free_memory() == free
