"""Pretrained towers, from small model directories that the tests create."""

import shutil

import numpy as np
import pytest
import timm
import torch
import transformers

import cpc
from support import train_pairs


@pytest.fixture
def resnet(tmp_path):
    network = timm.create_model("test_resnet").eval()
    timm.models._hub.save_for_hf(network, tmp_path / "resnet", safe_serialization=True)
    return network


@pytest.mark.parametrize("pooling", ["cls", "mean", "first-last"])
def test_frozen_bert_matches_transformers(bert, tmp_path, pooling):
    (tmp_path / "posts.csv").write_text("text,label\nSome rows,rings\nchecks,columns\n")
    settings = {"text.from": bert, "text.frozen": True, "text.encoder.pooling": pooling}
    settings |= {"objective.projection": 4}
    options = {"preset": "cdtom", "steps": 1, "settings": settings}
    model = cpc.train("pairs", tmp_path / "posts.csv", tmp_path / "run", **options)
    tokens = transformers.AutoTokenizer.from_pretrained(bert)("Some rows", return_tensors="pt")
    network = transformers.AutoModel.from_pretrained(bert)
    _, first, last = torch.cat(network(**tokens, output_hidden_states=True).hidden_states).detach()
    expected = {"cls": last[0], "mean": last.mean(0), "first-last": (first + last).mean(0) / 2}
    for tower in model.towers():
        actual = tower.encode(cpc.Text("Some rows"), layer="latent").values[0]
        np.testing.assert_allclose(actual, expected[pooling], atol=1e-5)


def test_run_loads_without_pretrained_sources(bert, resnet, captions, tmp_path):
    copy = shutil.copytree(bert, tmp_path / "bert")
    settings = {"path.from": tmp_path / "resnet", "path.input.size": 32}
    settings |= {"caption.from": copy, "caption.frozen": False}
    cpc.train("pairs", captions, tmp_path / "run", preset="wclip", steps=2, settings=settings)
    shutil.rmtree(copy)
    shutil.rmtree(tmp_path / "resnet")
    model = cpc.load(tmp_path / "run")
    image = torch.rand(32, 32, 3)
    scaled = (image - torch.tensor(resnet.default_cfg["mean"])) / torch.tensor(
        resnet.default_cfg["std"]
    )
    stages = resnet.forward_intermediates(scaled.movedim(2, 0)[None], intermediates_only=True)
    expected = torch.cat([x.mean((2, 3)) for x in stages], 1).detach()
    actual = model.tower("path").encode(image.numpy(), layer="latent").values
    np.testing.assert_allclose(actual, expected, atol=1e-4)
    assert cpc.recall(model, captions).pairs == 8


def test_errors_name_invalid_source_and_missing_extra(bert, captions, tmp_path, monkeypatch):
    with pytest.raises(cpc.CPCError, match="is not a model of images"):
        train_pairs(captions, tmp_path, {"path.from": bert})
    with pytest.raises(cpc.CPCError, match="cannot open the pretrained model"):
        train_pairs(captions, tmp_path, {"caption.from": captions.parent})
    monkeypatch.setattr("cpc.modality.pretrained.find_spec", lambda name: None)
    with pytest.raises(cpc.CPCError, match=r"pip install 'cpc-engine\[pretrained\]'"):
        cpc.train("pairs", captions, tmp_path, preset="wclip")


def test_train_rejects_script_missing_from_vocabulary(bert, tmp_path):
    (tmp_path / "posts.csv").write_text("text,label\n猫很可爱,rows\n我喜欢蛋糕,rings\n", "utf-8")
    with pytest.raises(cpc.CPCError, match="vocabulary lacks 100%"):
        cpc.train("pairs", tmp_path / "posts.csv", tmp_path / "run", settings={"text.from": bert})
