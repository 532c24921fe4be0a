"""`cpc.train` in one process: budgets, resuming, the data split and divergence."""

import shutil

import numpy as np
import pytest
import soundfile
import torch

import cpc
from cpc.training.metrics import read_metric_history
from cpc.training.schedule import Budget, TrainState
from cpc.training.trainer import Trainer
from cpc.utils.files import lock_directory
from support import (
    SAMPLE_RATE,
    build_untrained_model,
    generate_noise,
    read_rows,
    snapshot_directory,
    train_tiny,
    write_audio,
)


def read_weight_bytes(run):
    return (run / "model.safetensors").read_bytes()


def test_train_raises_bound_and_logs_metrics(run):
    curves = read_metric_history(run / "tensorboard").curves
    assert curves["valid/bound"][200] > curves["valid/bound"][0] + 0.2
    names = " ".join(curves)
    for tag in ("train/loss", "valid/accuracy/", "valid/effective_rank/", "train/throughput/"):
        assert tag in names


def test_zero_steps_save_untrained_model(corpus, tmp_path):
    model = train_tiny(corpus, tmp_path, steps=0)
    assert model.digest() == model.untrained().digest()


def test_finished_run_is_not_modified(corpus, run):
    before = snapshot_directory(run)
    train_tiny(corpus, run, steps=200)
    train_tiny(corpus, run)
    assert snapshot_directory(run) == before


def test_extended_run_matches_run_with_larger_budget(corpus, tmp_path):
    train_tiny(corpus, tmp_path / "extended", steps=20)
    for name in ("extended", "direct"):
        train_tiny(corpus, tmp_path / name, steps=50)
    assert read_weight_bytes(tmp_path / "extended") == read_weight_bytes(tmp_path / "direct")


def test_run_resumes_after_corpus_is_moved(corpus, run, tmp_path, messages):
    train_tiny(shutil.copytree(corpus, tmp_path / "moved"), run, steps=205)
    assert "Finished at step 205" in messages.text


def test_budget_in_minutes_terminates(corpus, tmp_path):
    model = train_tiny(corpus, tmp_path, minutes=0.01)
    assert model.digest() != model.untrained().digest()


def test_learning_rate_warms_up_holds_and_decays():
    settings = build_untrained_model(settings={"training.learning_rate": 1}).config.training
    rates = [
        TrainState(Budget(1000), step).compute_learning_rate(settings)
        for step in (9, 400, 850, 1000)
    ]
    assert rates == pytest.approx([0.1, 1, 0.5, 0])


def test_weights_depend_on_seed_but_not_on_labels(corpus, tmp_path):
    for name, label in [("one", str), ("other", lambda n: -n)]:
        rows = enumerate(read_rows(corpus / "manifest.csv"))
        lines = [f"{row['id']},{corpus / row['path']},{label(n % 3)}" for n, row in rows]
        (tmp_path / f"{name}.csv").write_text("\n".join(["id,path,label", *lines]))
        train_tiny(tmp_path / f"{name}.csv", tmp_path / name, steps=5)
    train_tiny(tmp_path / "one.csv", tmp_path / "seeded", steps=5, seed=1)
    assert (
        read_weight_bytes(tmp_path / "one")
        == read_weight_bytes(tmp_path / "other")
        != read_weight_bytes(tmp_path / "seeded")
    )


def test_weights_depend_only_on_training_split(tmp_path, messages):
    for seed, name in enumerate(["train/a", "dev-clean/b", "test-clean/c"]):
        write_audio(tmp_path / f"data/{name}.wav", seed=seed)
    train_tiny(tmp_path / "data", tmp_path / "first", steps=5)
    assert "training split only" in messages.text
    write_audio(tmp_path / "data/dev-clean/b.wav", seed=7)
    write_audio(tmp_path / "data/test-clean/c.wav", seed=8)
    train_tiny(tmp_path / "data", tmp_path / "second", steps=5)
    assert cpc.load(tmp_path / "first").digest() == cpc.load(tmp_path / "second").digest()


def test_resume_rejects_changed_settings_or_corpus(corpus, run, tmp_path):
    before = snapshot_directory(run)
    data = shutil.copytree(corpus, tmp_path / "data")
    with pytest.raises(cpc.CPCError, match=r"encoder\.width was 32, is 48"):
        train_tiny(corpus, run, {"encoder.width": 48}, steps=300)
    write_audio(data / "voice01/take2.wav")
    with pytest.raises(cpc.CPCError, match="1 item changed: voice01/take2"):
        train_tiny(data, run, steps=300)
    assert snapshot_directory(run) == before


def test_train_rejects_foreign_or_locked_directory(corpus, run, tmp_path):
    with pytest.raises(cpc.CPCError, match="not empty"):
        train_tiny(corpus, tmp_path, steps=1)
    with lock_directory(run), pytest.raises(cpc.CPCError, match="another job"):
        train_tiny(corpus, run, steps=300)


def test_short_clips_are_used_and_unusable_files_are_logged(tmp_path, messages):
    for seed in range(6):
        write_audio(tmp_path / f"data/{seed}.wav", 0.15 + 0.02 * seed, seed)
    write_audio(tmp_path / "data/click.wav", 0.005)
    (tmp_path / "data/notes.wav").write_text("not audio")
    model = train_tiny(tmp_path / "data", tmp_path / "run", steps=10)
    assert model.digest() != model.untrained().digest()
    assert "click.wav: too short for one frame" in messages.text
    assert "notes.wav: not audio" in messages.text


@pytest.mark.parametrize("preset", ["default", "reference"])
def test_training_on_silence_gives_finite_features(tmp_path, preset):
    soundfile.write(tmp_path / "silence.wav", np.zeros(5 * SAMPLE_RATE), SAMPLE_RATE)
    settings = {"encoder.width": 96}
    model = train_tiny(
        tmp_path / "silence.wav", tmp_path / "run", settings, preset=preset, steps=20
    )
    assert np.isfinite(model.encode(tmp_path / "silence.wav").values).all()


@pytest.mark.parametrize("rate", [8_000, 96_000])
def test_frame_rate_is_independent_of_sample_rate(corpus, tmp_path, rate):
    model = train_tiny(corpus, tmp_path, {"input.sample_rate": rate}, steps=2)
    assert len(model.encode(generate_noise(1), SAMPLE_RATE).values) == 100


@pytest.mark.parametrize(("value", "reason"), [(np.nan, "NaN"), (0.0, "collapsed")])
def test_divergence_stops_training_and_keeps_last_good_weights(
    corpus, tmp_path, monkeypatch, value, reason
):
    original_step = Trainer.train_step

    def step_and_corrupt(trainer, batch, step, rate):
        loss = original_step(trainer, batch, step, rate)
        if step >= 10:
            trainer.network.tower.encoder.layers[-1].norm.weight.data.fill_(value)
        return loss

    monkeypatch.setattr(Trainer, "train_step", step_and_corrupt)
    with pytest.raises(cpc.TrainingError, match=f"{reason}.*last good weights"):
        train_tiny(corpus, tmp_path, steps=20)
    latents = cpc.load(tmp_path).encode(generate_noise(1), SAMPLE_RATE, layer="latent").values
    assert latents.std(0).max() > 0.01


@pytest.mark.usefixtures("plugins")
def test_training_callback_runs_once_before_last_checkpoint(corpus, tmp_path):
    clip_counts = []

    def set_marker(network, config, train_clips, valid_clips):
        clip_counts.append((len(train_clips), len(valid_clips)))
        next(network.objective.parameters()).data.fill_(0.25)

    cpc.register("training callback", "marker", set_marker)
    for _ in range(2):
        train_tiny(corpus, tmp_path, steps=2)
    ((train_count, valid_count),) = clip_counts
    assert train_count > valid_count > 0
    assert torch.all(next(cpc.load(tmp_path).network.objective.parameters()) == 0.25)


@pytest.mark.parametrize(
    ("budget", "message"),
    [
        ({"steps": -1}, "`steps=-1` must be"),
        ({"minutes": np.nan}, "`minutes=nan` must be"),
        ({"steps": 1, "minutes": 2}, "not both"),
    ],
)
def test_train_rejects_invalid_budget(corpus, tmp_path, budget, message):
    with pytest.raises(cpc.CPCError, match=message):
        train_tiny(corpus, tmp_path, **budget)
