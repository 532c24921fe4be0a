"""Tests of CPC for grids against an unoptimized reference implementation."""

import pytest
import torch
from torch import nn

import cpc
from cpc.config.presets import build_config
from cpc.device import DeviceConfig
from cpc.training.trainer import Trainer
from plain_image import compute_loss
from support import make_image_batch

INPUT_SETTINGS = {"input.size": 32, "input.mean": [0.4, 0.5, 0.6], "input.scale": [0.2, 0.3, 0.25]}


def build_trainer(settings):
    return Trainer(
        build_config("image", "default", INPUT_SETTINGS | settings), DeviceConfig.resolve("cpu")
    )


@pytest.mark.parametrize("settings", [{}, {"encoder.size": "small", "context.mask": "A"}])
def test_loss_and_gradients_match_reference(settings):
    trainer = build_trainer(settings | {"objective.negatives": None})
    batch = make_image_batch(3, 32)
    network = trainer.network
    config = trainer.config.model_copy(update={"augment": {}})
    losses = (
        network.objective(network.tower, batch, ()),
        compute_loss(network, config, batch.samples),
    )
    torch.testing.assert_close(*losses)
    actual, expected = (torch.autograd.grad(loss, [*network.parameters()]) for loss in losses)
    torch.testing.assert_close(actual, expected, atol=1e-4, rtol=1e-3)


@pytest.mark.parametrize(("patch", "stride", "first_step"), [(12, 5, 3), (8, 4, 2), (8, 8, 1)])
def test_first_target_is_first_row_without_shared_pixels(patch, stride, first_step):
    network = build_trainer({"encoder.patch": patch, "encoder.stride": stride}).network
    metrics = network.objective.measure(network.tower, make_image_batch(2, 32))
    assert min(name for name in metrics if "/" in name) == f"accuracy/{first_step:02d}"


class NextRowLeak(nn.Module):
    def forward(self, x):
        return x + x.roll(-1, 1)


def test_causality_check_rejects_noncausal_context_and_batch_norm():
    trainer = build_trainer({})
    trainer.network.tower.context.networks[2].append(NextRowLeak())
    with pytest.raises(cpc.TrainingError, match="lower rows"):
        trainer.check_causality()
    trainer.network.tower.encoder.layers.insert(0, nn.BatchNorm2d(3))
    with pytest.raises(cpc.TrainingError, match="other patches"):
        trainer.check_causality()


def test_incompatible_settings_are_rejected():
    with pytest.raises(cpc.CPCError, match="nothing to predict"):
        build_trainer({"encoder.patch": 20}).check_causality()
    with pytest.raises(cpc.CPCError, match="gru is for sequences"):
        build_trainer({"context.name": "gru"})
