"""Thread counts, with cgroup files in a temporary directory."""

import os

import pytest
import torch
from threadpoolctl import threadpool_limits

from cpc.utils import threads


@pytest.fixture
def write_cgroups(tmp_path, monkeypatch):
    """A function that describes the cgroups of a process with affinity for 8 of 16 CPUs."""
    monkeypatch.setattr(threads, "_CGROUP_ROOT", tmp_path)
    monkeypatch.setattr(threads, "_PROCESS_CGROUPS", tmp_path / "membership")
    monkeypatch.setattr(os, "cpu_count", lambda: 16)
    monkeypatch.setattr(os, "process_cpu_count", lambda: 8)

    def write_files(files):
        for name, text in files.items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(text + "\n")

    return write_files


@pytest.mark.parametrize(
    ("files", "expected"),
    [
        ({}, 8),
        ({"membership": "0::/", "cpu.max": "max 100000"}, 8),
        ({"membership": "0::/", "cpu.max": "1200000 100000"}, 8),
        ({"membership": "0::/", "cpu.max": "50000 100000"}, 1),
        ({"membership": "0::/a/b", "a/cpu.max": "250 100", "a/b/cpu.max": "400 100"}, 3),
        ({"membership": "1:cpu:/", "cpu/cpu.cfs_quota_us": "-1", "cpu/cpu.cfs_period_us": "9"}, 8),
        (
            {
                "membership": "2:memory:/a\n1:cpu,cpuacct:/not/mounted",
                "cpu,cpuacct/cpu.cfs_quota_us": "200",
                "cpu,cpuacct/cpu.cfs_period_us": "100",
            },
            2,
        ),
    ],
)
def test_usable_cpu_count_is_minimum_of_affinity_and_quotas(write_cgroups, files, expected):
    write_cgroups(files)
    assert threads.get_usable_cpu_count() == expected


def test_thread_environment_keeps_user_settings(write_cgroups, monkeypatch):
    write_cgroups({"membership": "0::/", "cpu.max": "200 100"})
    monkeypatch.setattr(os, "environ", {})
    threads.set_thread_environment()
    assert os.environ["OMP_NUM_THREADS"] == "2"
    user_settings = {"MKL_NUM_THREADS": "5"}
    monkeypatch.setattr(os, "environ", user_settings.copy())
    threads.set_thread_environment()
    assert os.environ == user_settings


@pytest.mark.parametrize(
    ("thread_count", "environment", "expected"),
    [(8, {}, [3]), (7, {}, []), (8, {"OMP_NUM_THREADS": "8"}, [])],
)
def test_only_default_thread_count_is_lowered_to_quota(
    write_cgroups, monkeypatch, thread_count, environment, expected
):
    write_cgroups({"membership": "0::/", "cpu.max": "300 100"})
    calls = []
    monkeypatch.setattr(os, "environ", environment)
    monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: {"num_physical_cores": 8})
    monkeypatch.setattr(torch, "get_num_threads", lambda: thread_count)
    monkeypatch.setattr(torch, "set_num_threads", calls.append)
    with threadpool_limits():  # Restores the thread counts of BLAS.
        threads.configure_loaded_thread_pools.__wrapped__()
    assert calls == expected
