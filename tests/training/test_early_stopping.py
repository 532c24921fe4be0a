"""Early stopping on a log that is short enough to memorize."""

import numpy as np
import pytest

from cpc.training.early_stopping import EarlyStopping
from cpc.training.metrics import read_metric_history
from cpc.training.run_directory import read_train_state
from cpc.training.trainer import Trainer
from support import make_sensor_log, train_series

NOISE = np.random.default_rng(0).normal(size=(160, 4))
SETTINGS = {
    "context.layers": 2,
    "objective.steps": 2,
    "training": {"window": 32, "batch_size": 8, "learning_rate": 0.01, "warmup_steps": 0},
    "augment": dict.fromkeys(["jitter", "scaling", "time_warp", "channel_dropout"]),
}
DISABLED = {"training.early_stopping": False}


def train_on_noise(directory, steps, settings=None, **options):
    return train_series(NOISE, directory, SETTINGS | (settings or {}), steps, **options)


def read_weight_bytes(directory):
    return (directory / "model.safetensors").read_bytes()


def read_last_bound(directory):
    bounds = read_metric_history(directory / "tensorboard").curves["valid/bound"]
    return bounds[max(bounds)]


@pytest.fixture(scope="module")
def stopped_run(tmp_path_factory):
    directory = tmp_path_factory.mktemp("stopped")
    train_on_noise(directory, 1000)
    return directory


def test_evaluation_steps_are_geometric():
    actual = [step for step in range(33) if EarlyStopping.is_evaluation_step(step)]
    assert actual == [0, 4, 6, 8, 12, 16, 24, 32]


def test_overfitting_run_stops_and_saves_earlier_weights(stopped_run, tmp_path):
    state = read_train_state(stopped_run)
    assert (state.finished, state.step) == (True, 64)
    train_on_noise(tmp_path, 64, DISABLED)
    assert read_last_bound(stopped_run) > read_last_bound(tmp_path) + 0.2


def test_run_that_only_gets_worse_saves_initial_weights_and_warns(tmp_path, messages):
    model = train_on_noise(tmp_path, 4, {"training.learning_rate": 0.3})
    assert model.digest() == model.untrained().digest()
    assert "the initial weights are saved" in messages.text


def test_run_that_does_not_overfit_is_unchanged(tmp_path):
    for name, settings in {"enabled": {}, "disabled": DISABLED}.items():
        train_series(make_sensor_log(), tmp_path / name, SETTINGS | settings, 18)
    assert read_weight_bytes(tmp_path / "enabled") == read_weight_bytes(tmp_path / "disabled")


@pytest.mark.parametrize("decay", [0, 0.3])
def test_extended_run_matches_direct_run(stopped_run, tmp_path, decay):
    for steps in (30, 1000, 2000):
        train_on_noise(tmp_path, steps, {"training.decay": decay})
    assert read_weight_bytes(tmp_path) == read_weight_bytes(stopped_run)
    assert read_train_state(tmp_path).step == 64


def test_interrupted_run_matches_direct_run(stopped_run, tmp_path, monkeypatch):
    original_step = Trainer.train_step

    def fail_at_step_30(trainer, micro_batches, step, learning_rate):
        if step == 30:
            raise KeyboardInterrupt
        return original_step(trainer, micro_batches, step, learning_rate)

    monkeypatch.setattr(Trainer, "train_step", fail_at_step_30)
    with pytest.raises(KeyboardInterrupt):
        train_on_noise(tmp_path, 40)  # Its decay, and so a checkpoint, is at step 29.
    monkeypatch.undo()
    train_on_noise(tmp_path, 1000)
    assert read_weight_bytes(tmp_path) == read_weight_bytes(stopped_run)


def test_run_from_before_the_default_changed_resumes(tmp_path):
    train_on_noise(tmp_path, 2, DISABLED)
    assert not train_on_noise(tmp_path, 4).config.training.early_stopping
