"""Warnings about failed training, on the console and in the report."""

import shutil

import pytest
import soundfile

import cpc
from cpc.cli.main import main
from cpc.kit import Objective, ObjectiveSettings
from cpc.training.metrics import diagnose_training, read_metric_history
from support import SAMPLE_RATE, generate_noise, make_sensor_log, train_series, train_tiny


@pytest.mark.parametrize("gain", [0, 1])
def test_silence_and_noise_are_reported_as_nothing_learned(tmp_path, messages, gain):
    soundfile.write(tmp_path / "audio.wav", gain * generate_noise(8), SAMPLE_RATE)
    model = train_tiny(tmp_path / "audio.wav", tmp_path / "run", steps=20)
    assert "learned nothing" in messages.text
    assert "learned nothing" in cpc.report(model).read_text()


def test_successful_and_untrained_runs_get_no_warning(corpus, run, tmp_path, messages):
    assert diagnose_training(read_metric_history(run / "tensorboard").curves) == []
    train_tiny(corpus, tmp_path / "untrained", steps=0)
    assert "learned nothing" not in messages.text


@pytest.mark.parametrize(
    ("losses", "bounds", "expected"),
    [
        ([4.0, 2.0, 2.8], [0.0, 2.0, 1.2], "rose from 2.00 at step 1 to 2.80 at step 2"),
        ([4.0, 2.0, 2.05], [0.0, 2.0, 1.95], None),
        ([1.0, 3.0, 2.8], [0.0, 1.0, 1.2], None),  # A queue adds negatives.
        ([0.04, 0.02, 0.03], [], "rose from 0.02 at step 1 to 0.03 at step 2"),
        ([400.0, 200.0, 205.0], [], None),
        ([1.0, 1.1, 1.2], [], "no better than at step 0 (a loss of 1.2, against 1)"),
    ],
)
def test_diagnose_training_detects_rising_validation_loss(losses, bounds, expected):
    curves = {"valid/loss": dict(enumerate(losses)), "valid/bound": dict(enumerate(bounds))}
    findings = diagnose_training(curves)
    assert [expected in finding for finding in findings] == ([True] if expected else [])


def train_without_bound(compute_loss, directory):
    class LossOnlyObjective(Objective):
        step = 0

        def before_step(self, tower, step):
            self.step = step

        def forward(self, tower, batch, augmentations):
            return compute_loss(tower.contexts(tower.latents(batch.samples)), self.step)

    class LossOnlySettings(ObjectiveSettings):
        def build(self, tower):
            return LossOnlyObjective()

    cpc.register("objective", "loss-only", LossOnlySettings)
    settings = {"objective.name": "loss-only", "context": {"name": "gru"}}
    make_sensor_log().to_csv(directory / "log.csv", index=False)
    return train_series(directory / "log.csv", directory / "run", settings, steps=3)


def test_objective_without_bound_trains_and_reports(plugins, tmp_path, messages):
    model = train_without_bound(lambda contexts, _: contexts.square().mean(), tmp_path)
    assert "validation loss" in messages.text
    assert "nats" not in messages.text
    assert "learned nothing" not in cpc.report(model).read_text()


def test_objective_without_bound_stops_when_loss_explodes(plugins, tmp_path):
    with pytest.raises(cpc.TrainingError, match="the loss exploded"):
        train_without_bound(lambda contexts, step: contexts.mean() + 1e5 * step, tmp_path)


@pytest.mark.parametrize("options", [[], ["--labels", "speaker"]])
def test_report_command_exits_with_3_after_skipping_item(corpus, run, tmp_path, options):
    data = shutil.copytree(corpus, tmp_path / "data")
    (data / "voice01/take2.wav").write_text("not audio")
    assert main(["report", str(run), str(data), *options]) == 3
    assert (run / "report.html").exists()
