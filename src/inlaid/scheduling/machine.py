"""What this process may use of the machine, within its container's limits."""

import math
import os
from collections.abc import Iterator
from pathlib import Path

import psutil

CGROUPS = Path("/sys/fs/cgroup")
MEMBERSHIP = Path("/proc/self/cgroup")
MEMINFO = Path("/proc/meminfo")


def default_threads() -> int:
    """A thread for each physical core, since two on one core would share its vector units."""
    limits = [psutil.cpu_count(logical=False) or os.cpu_count() or 1]
    if hasattr(os, "sched_getaffinity"):
        limits.append(len(os.sched_getaffinity(0)))
    if (asked := os.environ.get("OMP_NUM_THREADS", "")).isdecimal() and int(asked):
        limits.append(int(asked))
    for group in _groups("cpu"):
        quota = _numbers(group, "cpu.max") or _numbers(
            group, "cpu.cfs_quota_us", "cpu.cfs_period_us"
        )
        if len(quota) == 2:
            limits.append(math.ceil(quota[0] / quota[1]))
    return min(limits)


def available_memory(mapped: int = 0) -> int:
    """Linux counts cached files as available. That is wrong for the `mapped` bytes which are other
    models' weights, as far as they are in fact mapped here."""
    in_use = min(mapped, 1024 * _statistics(MEMINFO).get("Mapped:", 0))
    limits = [psutil.virtual_memory().available - in_use]
    for group in _groups("memory"):
        for names in (
            ("memory.max", "memory.current"),
            ("memory.limit_in_bytes", "memory.usage_in_bytes"),
        ):
            if len(numbers := _numbers(group, *names)) == 2:
                limits.append(numbers[0] - numbers[1] + _reclaimable(group, mapped))
    return max(0, min(limits))


def _groups(controller: str) -> Iterator[Path]:
    """This process's control group and its ancestors, in version 2 or 1 of the hierarchy."""
    for line in _read(MEMBERSHIP).splitlines():
        _, controllers, path = line.split(":", 2)
        if not controllers or controller in controllers.split(","):
            own = Path(path.lstrip("/"))
            yield from (CGROUPS / controllers / group for group in (own, *own.parents))


def _reclaimable(group: Path, mapped: int) -> int:
    """Bytes of cached files, which count as used but are freed on demand."""
    stats = _statistics(group / "memory.stat")
    files = sum(stats.get(f"total_{n}", stats.get(n, 0)) for n in ("active_file", "inactive_file"))
    return files - min(mapped, files, stats.get("file_mapped", stats.get("total_mapped_file", 0)))


def _statistics(path: Path) -> dict[str, int]:
    """Of a file whose lines each begin with a name and a number."""
    return {name: int(number) for name, number, *_ in map(str.split, _read(path).splitlines())}


def _numbers(group: Path, *names: str) -> list[int]:
    """The numbers in these files, without "max" and -1, which mean no limit."""
    return [int(word) for name in names for word in _read(group / name).split() if word.isdecimal()]


def _read(path: Path) -> str:
    try:
        return path.read_text()
    except OSError:
        return ""
