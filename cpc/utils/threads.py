"""Thread counts within the CPU affinity and quota. A user's settings take precedence."""

import math
import os
from contextlib import suppress
from functools import cache
from pathlib import Path, PurePosixPath

lazy import torch
lazy from threadpoolctl import ThreadpoolController

THREAD_COUNT_VARIABLES = "OMP_NUM_THREADS", "MKL_NUM_THREADS", "OPENBLAS_NUM_THREADS"
_CGROUP_ROOT = Path("/sys/fs/cgroup")
_PROCESS_CGROUPS = Path("/proc/self/cgroup")


def get_usable_cpu_count() -> int:
    """Return the number of CPUs that the process's affinity and its cgroups' quotas allow."""
    quotas = map(_read_cpu_quota, _list_cgroup_directories())
    return min([os.process_cpu_count() or 1, *filter(None, quotas)])


def set_thread_environment() -> None:
    """Set the thread count that OpenMP and OpenBLAS read when they are loaded.

    This is for a program's entry point. A library call must not change its caller's environment.
    """
    cpu_count = get_usable_cpu_count()
    if cpu_count < (os.cpu_count() or 1) and not _is_any_set(THREAD_COUNT_VARIABLES):
        os.environ["OMP_NUM_THREADS"] = str(cpu_count)


@cache
def configure_loaded_thread_pools() -> None:
    """Apply the limit of `set_thread_environment` to libraries that are loaded already, once."""
    if not _is_any_set(THREAD_COUNT_VARIABLES):
        _limit_default_thread_counts(get_usable_cpu_count())


def _is_any_set(variable_names: tuple[str, ...]) -> bool:
    return any(map(os.environ.get, variable_names))


def _list_cgroup_directories() -> list[Path]:
    """Return the directories of the process's CPU cgroup and its ancestors, for v1 and v2."""
    directories = []
    with suppress(OSError, ValueError):
        for line in _PROCESS_CGROUPS.read_text().splitlines():
            _, controllers, name = line.split(":", 2)
            if not controllers or "cpu" in controllers.split(","):
                path = PurePosixPath(name.lstrip("/"))
                directories += [_CGROUP_ROOT / controllers / p for p in (path, *path.parents)]
    return directories


def _read_cpu_quota(directory: Path) -> int | None:
    """Return a cgroup's quota in CPUs, rounded up, or None if it has none."""
    for filenames in (["cpu.max"], ["cpu.cfs_quota_us", "cpu.cfs_period_us"]):
        with suppress(OSError, ValueError):  # Without a quota, v2 has "max" and v1 has -1.
            text = " ".join((directory / filename).read_text() for filename in filenames)
            quota, period = map(int, text.split())
            return math.ceil(quota / period) if quota > 0 else None
    return None


def _limit_default_thread_counts(max_count: int) -> None:
    """Lower the thread counts of torch and BLAS to `max_count`, unless the user has chosen them.

    Neither library records a choice, so any count but that of the CPUs or their cores is one.
    """
    cpu_count = os.cpu_count() or 1
    if max_count >= cpu_count:
        return
    core_count = torch.cpu.get_capabilities().get("num_physical_cores", cpu_count)
    affinity_count = os.process_cpu_count() or 1
    defaults = {cpu_count, core_count, affinity_count, affinity_count * core_count // cpu_count}
    excessive_defaults = {count for count in defaults if count > max_count}
    if torch.get_num_threads() in excessive_defaults:
        torch.set_num_threads(max_count)
    for library in ThreadpoolController().select(user_api="blas").lib_controllers:
        if library.num_threads in excessive_defaults:
            library.set_num_threads(max_count)
