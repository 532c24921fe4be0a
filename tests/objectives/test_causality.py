"""Tests of the causality and chunking checks that run before training."""

import pytest
import torch
from torch import nn

import cpc
from cpc import TrainingError
from cpc.nn.base import Context, ContextSettings, FrameGeometry, Span
from cpc.objectives.causality import check_chunking
from support import SPEECH_PRESETS, build_untrained_model, make_sensor_log, train_series


class FunctionLayer(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        return self.function(x)


def verify_network(network):
    network.objective.verify(network.tower, (1,))


@pytest.mark.parametrize("preset", SPEECH_PRESETS)
def test_presets_pass_without_reseeding_global_generator(preset):
    network = build_untrained_model(preset).network
    torch.manual_seed(1)
    verify_network(network)
    assert torch.initial_seed() == 1


@pytest.mark.parametrize(
    ("layer", "message"),
    [
        (lambda x: x - x.mean(1, keepdim=True), "later input"),
        (lambda x: x + 0.1 * x.roll(-1, 1).detach(), "later input"),
        (lambda x: x.cumsum(1), "the context's input"),
        (lambda x: x - x.mean(0), "other sequences"),
    ],
)
def test_leaking_layer_is_rejected(layer, message):
    network = build_untrained_model().network
    network.tower.encoder.layers.append(FunctionLayer(layer))
    with pytest.raises(TrainingError, match=message):
        verify_network(network)


def test_understated_span_is_rejected():
    network = build_untrained_model("reference").network
    network.tower.geometry = FrameGeometry(Span(300, 160), 150)
    with pytest.raises(TrainingError, match="declared span"):
        verify_network(network)


def test_dropout_is_accepted():
    network = build_untrained_model().network
    outputs = []
    network.tower.encoder.layers.append(nn.Dropout(0.5))
    network.tower.encoder.register_forward_hook(lambda *args: outputs.append(args[2]))
    verify_network(network)
    assert (outputs[0] == 0).float().mean() > 0.6


class FaultyContext(Context):
    def __init__(self, channels, defect):
        super().__init__()
        self.width = channels
        self.defect = defect

    def initial_state(self, batch):
        return (torch.zeros(1 if self.defect == "state-axis" else batch, 1, self.width),)

    def forward(self, latents, state):
        sums = latents.cumsum(1)
        match self.defect:
            case "ignores-state":
                return sums, state
            case "drops-older-chunks":
                return sums + state[0], (sums[:, -1:],)
            case "bidirectional":
                return latents.flip(1).cumsum(1).flip(1), state
            case _:
                return latents, state


class FaultyContextSettings(ContextSettings):
    defect: str
    width: int = 0
    layers: int = 0

    def build(self, channels):
        return FaultyContext(channels, self.defect)


@pytest.mark.parametrize(
    ("preset", "defect", "message"),
    [
        ("default", "ignores-state", "does not continue from its `state`"),
        ("moco", "drops-older-chunks", "does not continue from its `state`"),
        ("simclr", "bidirectional", "reads future frames"),
        ("byol", "state-axis", "must be the batch"),
    ],
)
def test_train_rejects_context_that_depends_on_chunking(preset, defect, message, plugins, tmp_path):
    cpc.register("context", "faulty", FaultyContextSettings)
    settings = {"context": {"name": "faulty", "defect": defect}}
    with pytest.raises(TrainingError, match=message):
        train_series(make_sensor_log(), tmp_path, settings, preset=preset)


def test_check_chunking_rejects_encoder_with_statistic_over_time():
    tower = build_untrained_model().network.tower
    tower.encoder.layers.append(FunctionLayer(lambda x: x - x.mean(1, keepdim=True)))
    with pytest.raises(TrainingError, match="encoder's output changes"):
        check_chunking(tower, 1)


@pytest.mark.parametrize("context", ["gru", "lstm", "transformer", "dilated", "none"])
def test_check_chunking_accepts_builtin_contexts_without_side_effects(context):
    tower = build_untrained_model(settings={"context.name": context}).network.tower.train()
    tower.encoder.layers.append(nn.Dropout(0.5))
    rng_state = torch.get_rng_state()
    check_chunking(tower, 1)
    assert torch.equal(torch.get_rng_state(), rng_state)
    assert tower.training
