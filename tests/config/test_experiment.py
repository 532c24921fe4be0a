"""`experiment.toml`: writing it, repeating a run from it, and overriding it."""

import inspect
import shutil
import tomllib
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest

import cpc
from cpc.cli.main import main
from cpc.config import experiment
from cpc.config.schema import TrainingSettings
from cpc.training.schedule import Budget, TrainState
from cpc.training.trainer import Trainer
from cpc_plugins.text.synthetic import write_corpus as write_documents
from support import (
    make_sensor_log,
    snapshot_directory,
    train_images,
    train_pairs,
    train_series,
    train_tiny,
    write_audio,
)


@pytest.fixture(autouse=True)
def _change_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def sensor_log():
    make_sensor_log().to_csv("log.csv", index=False)
    return "log.csv"


def read_weights(run):
    return Path(run, "model.safetensors").read_bytes()


def read_toml(run):
    return tomllib.loads(Path(run, "experiment.toml").read_text())


def repeat_run(run, out, *flags):
    return main(["train", "--config", f"{run}/experiment.toml", "--out", out, *flags])


@pytest.mark.parametrize("case", ["speech", "timeseries", "image", "text", "pairs", "init"])
def test_repeat_from_another_directory_has_identical_weights(
    case, corpus, image_directory, captions, sensor_log, monkeypatch, messages
):
    if case == "speech":
        write_audio(Path("noises/a.wav"))
        settings = {"augment.noise": {"folder": "noises"}, "objective.projection": None}
        train_tiny(corpus, "first", settings, steps=2, seed=3, accumulate=2)
    elif case == "timeseries":
        settings = {"training.default_steps": np.int64(2), "training.seed": 4}
        train_series(sensor_log, "first", settings, steps=None, preset="simclr")
    elif case == "image":
        train_images(image_directory, "first", steps=2)
    elif case == "text":
        data = write_documents(Path("books"), documents=3).data
        settings = {"encoder.width": 16, "context.width": 16}
        cpc.train("text", data, "first", steps=2, device="cpu", settings=settings)
    elif case == "pairs":
        train_images(image_directory, "source", steps=0)
        settings = {"path.from": "source", "path.frozen": True}
        train_pairs(captions, "first", settings, steps=2, columns=("path", "caption"))
    else:
        source = train_series(sensor_log, "source", steps=1, seed=7)
        cpc.train("timeseries", sensor_log, "first", init=source, steps=2, device="cpu")
    Path("elsewhere").mkdir()
    monkeypatch.chdir("elsewhere")
    assert repeat_run("../first", "second") == 0
    assert read_weights("second") == read_weights("../first")
    assert read_toml("second") == read_toml("../first")
    assert "is not that of the run" not in messages.text
    before = snapshot_directory(Path("../first"))
    assert repeat_run("../first", "../first") == 0
    assert snapshot_directory(Path("../first")) == before


@pytest.fixture
def step_seconds(monkeypatch):
    """Replace the loop's clock. Step `n` takes `step_seconds[n]`, or 1 s. None interrupts it."""
    durations = {}
    elapsed = []
    train_step = Trainer.train_step

    def run_timed_step(self, micro_batches, step, learning_rate):
        if (duration := durations.pop(step, 1)) is None:
            raise InterruptedError
        elapsed.append(duration)
        return train_step(self, micro_batches, step, learning_rate)

    monkeypatch.setattr(Trainer, "train_step", run_timed_step)
    monkeypatch.setattr("cpc.training.validation._VALID_WINDOWS", 8)  # It runs after every step.
    monkeypatch.setattr("cpc.training.loop.time", SimpleNamespace(monotonic=lambda: sum(elapsed)))
    return durations


@pytest.mark.parametrize("durations", [{0: 4, 7: 0.1, 8: 0.1}, {5: 60}, {10: None}])
def test_budget_in_minutes_is_repeated_as_steps(durations, corpus, step_seconds):
    step_seconds |= durations
    if None in durations.values():
        with pytest.raises(InterruptedError):
            train_tiny(corpus, "first", minutes=0.2)
    train_tiny(corpus, "first", minutes=0.2)
    assert "minutes" not in read_toml("first")
    assert repeat_run("first", "second") == 0
    assert read_weights("second") == read_weights("first")
    before = snapshot_directory(Path("first"))
    train_tiny(corpus, "first", minutes=0.2)
    assert snapshot_directory(Path("first")) == before


def test_extended_budget_in_minutes_is_repeated_as_steps(corpus, step_seconds):
    for minutes, step_count in [(0.2, 12), (0.3, 18)]:
        train_tiny(corpus, "first", minutes=minutes)
        assert read_toml("first")["steps"] == step_count
    assert repeat_run("first", "second") == 0
    assert read_weights("second") == read_weights("first")


@pytest.mark.parametrize("decay", [0, 0.2, 0.3, 0.6, 0.95])
def test_fixed_step_count_preserves_earlier_learning_rates(decay):
    settings = TrainingSettings.model_construct(learning_rate=1, warmup_steps=0, decay=decay)
    for step in range(1, 200):
        state = TrainState(Budget(minutes=1), step, seconds=60)
        assert state.fix_total_steps(settings)
        assert step <= state.total_steps <= step / (1 - decay) + 1
        assert TrainState(state.effective_budget, step - 1).compute_learning_rate(settings) == 1


def test_data_options_and_teacher_are_repeated(sensor_log, monkeypatch):
    train_series(sensor_log, "teacher")
    Path("logs").mkdir()
    shutil.move(sensor_log, "logs")
    Path("a.csv").write_text(f"name\n{sensor_log}\n")
    options = {"path_column": "name", "root": Path("logs"), "teacher": "teacher"}
    train_series("a.csv", "first", steps=2, **options)
    monkeypatch.chdir("teacher")
    assert repeat_run("../first", "../second") == 0
    assert read_weights("../second") == read_weights("../first")


def test_extended_run_records_its_last_budget(sensor_log):
    train_series(sensor_log, "first", steps=4)
    train_series(sensor_log, "first", steps=7)
    cpc.train(config="first/experiment.toml", out="second")
    assert read_toml("second")["steps"] == 7
    assert read_weights("second") == read_weights("first")


def test_flags_override_the_file(sensor_log):
    Path("plans").mkdir()
    Path("plans/experiment.toml").write_text(
        'modality = "timeseries"\ndata = "../log.csv"\nout = "run"\nminutes = 5\nseed = 1\n'
        'recompute = true\n[settings]\nencoder.width = 8\n"training.batch-size" = 3\n'
        'context = {name = "transformer", heads = 2, width = 8}\n'
    )
    flags = ["--steps", "0", "--training.seed", "2", "--context.name", "gru", "--no-recompute"]
    assert main(["train", "--config", "plans/experiment.toml", *flags]) == 0
    config = cpc.load("plans/run").config
    assert (config.context.name, config.context.width, config.encoder.width) == ("gru", 8, 8)
    assert (config.training.seed, config.training.batch_size) == (2, 3)
    assert read_toml("plans/run").keys() & {"steps", "minutes", "recompute", "out"} == {"steps"}


def test_data_in_memory_must_be_passed_again(sensor_log, capsys):
    train_series(make_sensor_log(), "first", steps=1)
    assert repeat_run("first", "second") == 1
    assert "pass DATA, which first/experiment.toml does not set" in capsys.readouterr().err
    assert repeat_run("first", "second", sensor_log) == 0
    assert read_toml("second")["data"] == str(Path(sensor_log).absolute())


def test_repeat_warns_of_changed_data_and_initial_model(sensor_log, messages):
    train_series(sensor_log, "source")
    cpc.train("timeseries", sensor_log, "first", init="source", steps=0)
    shutil.rmtree("source")
    train_series(sensor_log, "source", seed=1)
    make_sensor_log(seed=1).to_csv(sensor_log, index=False)
    cpc.train(config="first/experiment.toml", out="second")
    assert "The training data is not that of the run" in messages.text
    assert "The initial model or teacher is not that of the run" in messages.text


def test_settings_round_trip():
    Path("text").mkdir()
    values = [None, "null", '"null"', "text", 'a"\n\\é', [1, None], {}, 1e-7, False, 0]
    settings = {f"my column.input.key{index}": value for index, value in enumerate(values)}
    fields = experiment.describe_experiment({"modality": "pairs", "settings": settings})
    experiment.write_experiment(Path("a.toml"), fields, ["two\nlines"])
    assert experiment.read_experiment("a.toml") == {"modality": "pairs", "settings": settings}


def test_every_argument_of_train_is_recorded():
    assert inspect.signature(cpc.train).parameters.keys() - {"config"} <= {
        *experiment.Experiment.model_fields
    }


@pytest.mark.parametrize(
    ("content", "expected"),
    [
        (None, "cannot read a.toml"),
        ("steps = ", "a.toml is not valid TOML"),
        ("step = 3", "unknown key step"),
        ("[encoder]\nwidth = 3", "use [settings.encoder]"),
        ('steps = "3"', "steps: Input should be a valid integer, not '3'"),
        ('data = "x"', "pass MODALITY"),
    ],
)
def test_invalid_file_is_one_line(content, expected, capsys):
    if content:
        Path("a.toml").write_text(content)
    assert main(["train", "--config", "a.toml", "--out", "run"]) == 1
    (line,) = capsys.readouterr().err.splitlines()
    assert expected in line
    assert not Path("run").exists()
