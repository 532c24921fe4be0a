"""A checkpoint is two files, which are loaded strictly."""

import json
import shutil

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file

import cpc
from cpc.model.checkpoint import load_tensors, save_tensors
from support import SAMPLE_RATE, generate_noise


def test_load_needs_only_config_and_weights(run, tmp_path):
    for name in ("config.json", "model.safetensors"):
        shutil.copy(run / name, tmp_path)
    copied, original = (
        cpc.load(f).encode(generate_noise(1), SAMPLE_RATE).values for f in (tmp_path, run)
    )
    np.testing.assert_array_equal(copied, original)


def test_load_rejects_missing_tensor(run):
    weights = load_file(run / "model.safetensors")
    del weights["tower.context.inner.rnn.bias_hh_l0"]
    save_file(weights, run / "model.safetensors")
    with pytest.raises(cpc.CPCError, match=r"do not fit.*bias_hh_l0"):
        cpc.load(run)


@pytest.mark.parametrize("name", ["config.json", "model.safetensors"])
def test_load_names_truncated_file(run, name):
    (run / name).write_bytes((run / name).read_bytes()[:200])
    with pytest.raises(cpc.CPCError, match=f"{name} is damaged"):
        cpc.load(run)


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"plugins": [{}]}, "config.json is damaged"),
        ({"format_version": 99}, "upgrade cpc"),
        ({"encoder": {"name": "os:system"}}, "no encoder is named"),
        ({"color": "red"}, "no setting color"),
    ],
)
def test_load_rejects_invalid_config(run, overrides, message):
    path = run / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | overrides))
    with pytest.raises(cpc.CPCError, match=message):
        cpc.load(run)


def test_load_detects_one_flipped_bit(run):
    content = bytearray((run / "model.safetensors").read_bytes())
    content[len(content) // 2] ^= 1
    (run / "model.safetensors").write_bytes(content)
    with pytest.raises(cpc.CPCError, match=r"model\.safetensors is damaged.*checksum"):
        cpc.load(run)


def test_load_accepts_file_without_checksum(run):
    expected = cpc.load(run).digest()
    tensors = load_tensors(run / "model.safetensors")
    save_file(tensors, run / "model.safetensors")
    assert cpc.load(run).digest() == expected


@pytest.mark.parametrize("value", [torch.nan, torch.inf])
def test_load_rejects_non_finite_parameter(run, value):
    tensors = load_tensors(run / "model.safetensors")
    tensors["tower.context.inner.rnn.bias_hh_l0"][3] = value
    save_tensors(run / "model.safetensors", tensors)
    with pytest.raises(cpc.CPCError, match="bias_hh_l0 holds NaN or infinity"):
        cpc.load(run)


def test_checksum_supports_any_dtype_and_shape(tmp_path):
    tensors = {
        "scalar": torch.tensor(True),
        "empty": torch.zeros(0, 3),
        "column": torch.arange(6).view(1, 6)[:, :1],
        "transposed": torch.randn(2, 3).bfloat16().T,
    }
    save_tensors(tmp_path / "a", tensors)
    torch.testing.assert_close(load_tensors(tmp_path / "a"), tensors)
