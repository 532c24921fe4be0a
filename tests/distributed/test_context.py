"""Behavior of one rank without communication. training/test_torchrun.py runs real jobs."""

import errno

import pytest
import torch

import cpc
from cpc.cli.main import main
from cpc.device import DeviceConfig
from cpc.distributed.context import DistributedContext


@pytest.fixture
def rank_1_environment(monkeypatch):
    environment = {"TORCHELASTIC_RUN_ID": "job", "RANK": "1", "WORLD_SIZE": "2", "LOCAL_RANK": "1"}
    for name, value in environment.items():
        monkeypatch.setenv(name, value)


@pytest.mark.usefixtures("rank_1_environment")
def test_nonzero_rank_prints_no_command_output(capsys):
    assert main(["cache"]) == 0
    assert not capsys.readouterr().out


@pytest.mark.usefixtures("rank_1_environment")
def test_auto_device_is_cpu_for_multiple_ranks_on_mps(monkeypatch):
    monkeypatch.setattr(torch.accelerator, "current_accelerator", lambda **_: torch.device("mps"))
    assert DeviceConfig.resolve().device.type == "cpu"


def test_backend_error_keeps_its_cause():
    with (
        pytest.raises(cpc.CPCError, match="Duplicate GPU detected"),
        DistributedContext(1, 2).translate_distributed_errors(),
    ):
        raise torch.distributed.DistBackendError("NCCL error\nDuplicate GPU detected")


def test_run_recipe_exits_with_one_line_on_full_disk():
    def fill_disk():
        raise OSError(errno.ENOSPC, "No space left")

    with pytest.raises(SystemExit, match="No space left"):
        cpc.run_recipe(fill_disk)
