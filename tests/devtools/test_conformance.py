"""Each conformance check detects its defect, and accepts the same plugin without it."""

import numpy as np
import pytest
import torch
from pydantic import Field, PrivateAttr
from torch import nn
from torch.nn import functional as F

import cpc
from cpc.devtools.conformance.runner import run_checks
from cpc.kit import (
    Augmentation,
    EncoderSettings,
    Local,
    Objective,
    ObjectiveSettings,
    Recording,
    Signal,
    Span,
)


def make_encoder_settings(transform, span=Span(3, 1), stride=1):  # noqa: B008
    class Encoder(Local):
        def __init__(self, channels):
            super().__init__()
            self.span = span
            self.width = 8
            self.layer = nn.Conv1d(channels, 8, 3, stride)

        def forward(self, x):
            return transform(self.layer(x.mT)).mT

    class Settings(EncoderSettings):
        def build(self, channels):
            return Encoder(channels)

    return Settings


class UnseededAugmentation(Augmentation):
    def __call__(self, x):
        return x * float(np.random.default_rng().uniform(0.5, 2))


class ExcludedFieldSettings(make_encoder_settings(torch.tanh)):
    gain: float = Field(1.0, exclude=True)


class ArrayModality(Signal):
    suffixes = frozenset()

    def load(self, path):
        return Recording(np.load(path))


class PrivateStateModality(ArrayModality):
    _level: float = PrivateAttr(0.0)

    def fitted(self, items):
        modality = super().fitted(items)
        modality._level = 1.0
        return modality


def collect_failures(kind, target):
    cpc.register("modality", "mine", ArrayModality)
    cpc.register(kind, "mine", target)
    data = np.random.default_rng(0).normal(size=(60, 2))
    return {
        result.check: result.error_message
        for result in run_checks("mine", data, "default")
        if result.error_message
    }


class NoLossObjective(Objective):
    def forward(self, tower, batch, augmentations):
        return tower.contexts(tower.latents(batch.samples, augmentations)).square().mean()

    def measure(self, tower, batch):
        return {"error": self(tower, batch, ()).item()}


class NoLossSettings(ObjectiveSettings):
    def build(self, tower):
        return NoLossObjective()


def standardize_over_time(x):
    return (x - x.mean(2, keepdim=True)) / x.std(2, keepdim=True)


@pytest.mark.parametrize(
    ("kind", "target", "check", "hint"),
    [
        (
            "encoder",
            make_encoder_settings(lambda x: x + x.roll(-1, 2)),
            "future",
            "no centered padding",
        ),
        (
            "encoder",
            make_encoder_settings(lambda x: x - x.mean(0)),
            "batch statistics",
            "LayerNorm",
        ),
        (
            "encoder",
            make_encoder_settings(torch.tanh, stride=2),
            "hop and width",
            "Derive the span",
        ),
        (
            "encoder",
            make_encoder_settings(lambda x: x + F.pad(x, (1, -1))),
            "padding",
            "must not pad",
        ),
        ("encoder", make_encoder_settings(lambda x: x / x.shape[2]), "padding", "the length"),
        ("augmentation", UnseededAugmentation, "seed", "torch's global generator"),
        ("encoder", make_encoder_settings(standardize_over_time), "NaN", "Add an epsilon"),
        ("objective", NoLossSettings, "validation", "must also return loss"),
        ("encoder", ExcludedFieldSettings, "saving", "gain of mine is not saved"),
        ("modality", PrivateStateModality, "saving", "neither private nor excluded"),
        ("encoder", make_encoder_settings(lambda x: x.typo), "NaN", "test_conformance.py, line"),
    ],
)
def test_run_checks_detects_defect(kind, target, check, hint, plugins):
    assert hint in collect_failures(kind, target)[check]


def test_run_checks_accepts_valid_encoder(plugins):
    assert collect_failures("encoder", make_encoder_settings(torch.tanh)) == {}


@pytest.mark.parametrize("name", ["core", "text", "speech", "timeseries", "image"])
def test_check_plugin_accepts_builtin_plugin(name):
    assert "saving" in {result.check for result in cpc.check_plugin(name)}


def test_check_plugin_requires_data_without_demo(plugins):
    cpc.register("modality", "mine", ArrayModality)
    with pytest.raises(cpc.CPCError, match="no sample data"):
        cpc.check_plugin("mine")


def test_check_plugin_detects_nondeterministic_reading(plugins, tmp_path):
    class RandomModality(Signal):
        suffixes = frozenset({".head"})

        def load(self, path):
            return Recording(np.random.default_rng().normal(size=(60, 2)))

    (tmp_path / "a.head").write_text("a header")
    cpc.register("modality", "mine", RandomModality)
    with pytest.raises(cpc.CPCError, match="read differently each time"):
        cpc.check_plugin("mine", tmp_path)
