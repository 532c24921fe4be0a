"""Loading a model by name, from the registry or from a mock of the Hugging Face Hub."""

import shutil
from pathlib import Path

import huggingface_hub
import pytest

import cpc
from support import snapshot_directory


@pytest.fixture
def downloads(run, tmp_path, monkeypatch):
    """The requests that the mock Hub received. Only `lab/speech` is a cpc model there."""
    requests = []

    def download_snapshot(repository, *, revision, allow_patterns, max_workers):
        requests.append((repository, revision, allow_patterns))
        if not repository.startswith("lab/"):
            raise OSError("404 Client Error.\n\nRepository Not Found")
        directory = tmp_path / "hub" / repository / "0a1b"
        directory.mkdir(parents=True, exist_ok=True)
        for name in allow_patterns if repository == "lab/speech" else []:
            shutil.copy(run / name, directory)
        return str(directory)

    monkeypatch.setattr(huggingface_hub, "snapshot_download", download_snapshot)
    monkeypatch.setenv("CPC_CACHE", str(tmp_path / "cache"))
    monkeypatch.chdir(tmp_path)
    return requests


def test_load_copies_hub_model_to_cache(downloads, run, tmp_path, messages):
    model = cpc.load("hf://lab/speech@v2")
    assert model.digest() == cpc.load(run).digest()
    assert downloads == [
        ("lab/speech", "v2", ["config.json"]),
        ("lab/speech", "0a1b", ["model.safetensors"]),
    ]
    assert "lab/speech on Hugging Face" in messages.text
    assert model.folder.is_relative_to(tmp_path / "cache")
    assert len(snapshot_directory(tmp_path / "hub")) == 2


def test_path_without_prefix_never_reaches_hub(downloads):
    for path in ["runs/a", "./x/y", "x/y/z", "x", Path("hf://lab/speech")]:
        with pytest.raises(cpc.CPCError, match="no such directory"):
            cpc.load(path)
    with pytest.raises(cpc.CPCError, match="is written hf://lab/speech"):
        cpc.load("lab/speech")
    assert not downloads


def test_load_rejects_invalid_repository_in_one_line(downloads):
    for name, reason in [
        ("hf://nobody/speech", r"cannot download.*404 Client Error\.$"),
        ("hf://lab/other", "not a cpc model"),
        ("hf://../x", "not of the form"),
    ]:
        with pytest.raises(cpc.CPCError, match=reason):
            cpc.load(name)


def test_load_copies_registered_model_and_follows_its_updates(downloads, run, tmp_path, plugins):
    cpc.register("pretrained model", "tiny", run)
    first = cpc.load("pretrained:tiny")
    assert first.digest() == cpc.load(run).digest()
    assert first.folder.is_relative_to(tmp_path / "cache")
    config_path = run / "config.json"
    config_path.write_text(config_path.read_text().replace('"seed": 0', '"seed": 7'))
    assert cpc.load("pretrained:tiny").config.training.seed == 7
    with pytest.raises(cpc.CPCError, match=r"no pretrained model is named 'huge'.*tiny"):
        cpc.load("pretrained:huge")
