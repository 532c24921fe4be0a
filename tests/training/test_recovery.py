"""Resuming a run whose files are missing or damaged."""

import pytest
import safetensors.torch
import torch

import cpc
from support import train_tiny


def truncate_file(path):
    path.write_bytes(path.read_bytes()[:1000])


def replace_with_foreign_tensors(path):
    safetensors.torch.save_file({"weight": torch.zeros(1)}, path)


def delete_file(path):
    path.unlink()


@pytest.mark.parametrize("damage", [delete_file, truncate_file])
def test_finished_run_restores_model_file(corpus, run, messages, damage):
    expected = cpc.load(run).digest()
    damage(run / "model.safetensors")
    train_tiny(corpus, run, steps=200)
    assert cpc.load(run).digest() == expected
    assert "restored from step 200" in messages.text


@pytest.mark.parametrize("damage", [truncate_file, replace_with_foreign_tensors])
def test_damaged_latest_state_falls_back_to_state_before_decay(corpus, tmp_path, messages, damage):
    expected = train_tiny(corpus, tmp_path, steps=10).digest()
    damage(tmp_path / "resume/latest.safetensors")
    assert train_tiny(corpus, tmp_path, steps=10).digest() == expected
    assert cpc.load(tmp_path).digest() == expected
    assert "latest.safetensors is damaged" in messages.text


@pytest.mark.parametrize("damage", [delete_file, truncate_file, replace_with_foreign_tensors])
def test_unrecoverable_state_raises_and_keeps_model(corpus, run, damage):
    expected = (run / "model.safetensors").read_bytes()
    damage(run / "resume/before-decay.safetensors")
    with pytest.raises(cpc.CPCError, match=r"before-decay\.safetensors.*`init="):
        train_tiny(corpus, run, steps=300)
    truncate_file(run / "resume/latest.safetensors")
    with pytest.raises(cpc.CPCError, match=r"cannot resume.*`init="):
        train_tiny(corpus, run, steps=200)
    assert (run / "model.safetensors").read_bytes() == expected
