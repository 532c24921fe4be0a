"""The optimizer and the learning rate schedule of the presets that follow the papers."""

import pytest

import cpc
from cpc.config.presets import build_config
from cpc.device import DeviceConfig
from cpc.training.schedule import Budget, TrainState
from cpc.training.trainer import Trainer

SMALL = {"encoder.width": 8, "context.width": 8, "objective.steps": 2, "training.window": 16}


@pytest.mark.parametrize("preset", ["paper", "modified"])
def test_preset_uses_default_adam_at_constant_rate(preset):
    config = build_config("speech", preset, SMALL)
    (group,) = Trainer(config, DeviceConfig.resolve("cpu")).optimizer.param_groups
    assert (group["betas"], group["weight_decay"]) == ((0.9, 0.999), 0)
    for step in (0, 500, 1000):
        assert TrainState(Budget(1000), step).compute_learning_rate(config.training) == 2e-4


def test_run_without_decay_is_extended_from_its_last_step(corpus, tmp_path, messages):
    options = {"preset": "modified", "settings": SMALL, "device": "cpu"}
    cpc.train("speech", corpus, tmp_path / "extended", steps=2, **options)
    extended = cpc.train("speech", corpus, tmp_path / "extended", steps=3, **options)
    assert "resuming from step 2" in messages.text
    expected = cpc.train("speech", corpus, tmp_path / "direct", steps=3, **options)
    assert extended.digest() == expected.digest()


def test_run_from_previous_preset_resumes_with_its_saved_settings(corpus, tmp_path):
    objective = {"negatives_from": "group", "predictor": {"name": "transformer"}}
    previous = SMALL | {"context.name": "lstm", "objective": objective}
    started = cpc.train("speech", corpus, tmp_path, preset="reference", settings=previous, steps=1)
    for steps in (2, 3):
        resumed = cpc.train(
            "speech", corpus, tmp_path, preset="modified", settings=SMALL, steps=steps
        )
        assert resumed.config == started.config
    with pytest.raises(cpc.CPCError, match="with other settings"):
        cpc.train(
            "speech", corpus, tmp_path, preset="modified", settings=SMALL | {"training.beta2": 0.9}
        )
