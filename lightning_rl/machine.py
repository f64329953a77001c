"""The cores and memory that this process may use, container limits included."""

import math
import os
from collections.abc import Iterator
from pathlib import Path

import psutil

CGROUP_ROOT = Path("/sys/fs/cgroup")
CGROUP_MEMBERSHIP = Path("/proc/self/cgroup")
CORES = "LIGHTNING_RL_CORES"
"""The environment variable through which a study gives each job its share of the cores."""


def usable_cores() -> int:
    """The number of cores, after CPU affinity, control-group quotas and a study's share."""
    affinity = getattr(os, "sched_getaffinity", None)
    cores = len(affinity(0)) if affinity else os.cpu_count() or 1
    for group in _groups("cpu"):
        quota = _words(group / "cpu.max") or (
            _words(group / "cpu.cfs_quota_us") + _words(group / "cpu.cfs_period_us")
        )
        if len(quota) == 2 and quota[0].isdigit():
            cores = min(cores, max(1, math.floor(int(quota[0]) / int(quota[1]))))
    share = os.environ.get(CORES, "")
    return min(cores, max(1, int(share))) if share.isdecimal() else cores


def available_memory() -> int:
    """The bytes that can still be allocated without swapping or meeting a container's limit."""
    available = int(psutil.virtual_memory().available)
    for group in _groups("memory"):
        limit = _words(group / "memory.max") or _words(group / "memory.limit_in_bytes")
        used = _words(group / "memory.current") or _words(group / "memory.usage_in_bytes")
        if limit and used and limit[0].isdigit():
            words = _words(group / "memory.stat")
            stat = dict(zip(words[::2], words[1::2], strict=False))
            # The kernel gives cached files up before it enforces the limit.
            cached = sum(
                int(stat.get(f"total_{key}", stat.get(key, 0)))
                for key in ("active_file", "inactive_file")
            )
            available = min(available, int(limit[0]) - int(used[0]) + cached)
    return max(available, 0)


def _groups(controller: str) -> Iterator[Path]:
    """This process's control groups and their ancestors, in versions 1 and 2."""
    for line in _words(CGROUP_MEMBERSHIP):
        controllers, _, path = line.partition(":")[2].partition(":")
        if not controllers or controller in controllers.split(","):
            root = CGROUP_ROOT / controller if controllers else CGROUP_ROOT
            own = Path(path.lstrip("/"))
            yield from (root / part for part in (own, *own.parents))


def _words(path: Path) -> list[str]:
    try:
        return path.read_text().split()
    except OSError:
        return []
