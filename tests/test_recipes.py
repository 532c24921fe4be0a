"""`cpc recipe`, and each recipe on a few steps of synthetic data."""

import ast
import itertools
import json
import runpy
import shutil
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import soundfile
import torch
from PIL import Image

import cpc
from cpc.cli.main import main
from cpc.cli.recipe import find_recipes
from cpc_plugins.text.synthetic import write_corpus as write_documents
from support import (
    SAMPLE_RATE,
    TINY_FLAGS,
    generate_noise,
    make_sensor_log,
    read_rows,
    snapshot_directory,
    train_images,
)

TINY_SPEECH = " ".join(TINY_FLAGS)
TINY_IMAGES = "--context.width 16 --training.batch-size 8"


@pytest.fixture(autouse=True)
def _change_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def run_recipe(line, out="out"):
    """Run a recipe through the command, and return the table that it saved."""
    assert main(["recipe", "run", *line.split(), "--out", out]) == 0
    return pd.read_csv(f"{out}/results.csv", index_col=0)


def test_list_groups_every_recipe(capsys):
    assert main(["recipe", "list"]) == 0
    lines = capsys.readouterr().out.splitlines()
    groups = [line for line in lines if not line.startswith(" ")]
    assert groups == ["Any modality", "Images", "Pairs", "Speech", "Text", "Theory", "Time series"]
    assert len(lines) - len(groups) == len([*Path(__file__).parents[1].glob("recipes/*.py")])
    assert lines[lines.index("Speech") + 1].split()[0] == "adapt"


@pytest.mark.parametrize("name", find_recipes())
def test_recipe_is_short_uses_the_public_api_and_has_the_common_flags(name, capsys):
    source = find_recipes()[name].read_text()
    assert 30 <= len(source.splitlines()) <= 80
    for node in ast.walk(ast.parse(source)):
        match node:
            case ast.ImportFrom(module=module) | ast.alias(name=module):
                assert not module.startswith(("cpc.", "cpc_plugins"))
            case ast.Attribute(value=ast.Name(id="cpc"), attr=attribute):
                assert attribute in cpc.__all__
    assert main(["recipe", "run", name, "--help"]) == 0
    assert {"--out", "--seed", "--steps", "--minutes", "--device"} <= {
        *capsys.readouterr().out.split()
    }


def test_copy_runs_as_a_script_and_is_never_replaced(monkeypatch):
    assert main(["recipe", "copy", "deep_linear"]) == 0
    script = Path("deep_linear.py")
    script.write_text(edited := script.read_text().replace("steps=1000", "steps=10"))
    monkeypatch.setattr(sys, "argv", [script.name])
    runpy.run_path(script.name, run_name="__main__")
    assert read_rows(Path("runs/deep_linear/results.csv"))[-1]["step"] == "10"
    assert "\n| 10 | " in Path("runs/deep_linear/results.md").read_text()
    assert main(["recipe", "copy", "deep_linear"]) == 1
    assert script.read_text() == edited


@pytest.mark.parametrize(
    ("line", "filename", "expected"),
    [
        ("missing", "a.txt", "no recipe is named 'missing'"),
        ("deep_linear", "a.txt", "out is not empty"),
        ("deep_linear", "results.csv", "this command did not make it: use another --out"),
        ("deep_linear", "results.md", "this command did not make it"),
        ("deep_linear --encoder.width 3", "a.txt", "--encoder.width does not apply"),
        ("deep_linear --steps -1", ".hidden", "--steps -1 must be"),
        ("topics out/.hidden", ".hidden", "has no column 'text'"),
    ],
)
def test_invalid_arguments_are_one_line(line, filename, expected, capsys):
    Path("out").mkdir()
    Path("out", filename).write_text("a,b\n")
    assert main(["recipe", "run", *line.split(), "--out", "out"]) != 0
    (message,) = capsys.readouterr().err.splitlines()
    assert expected in message
    assert [path.read_text() for path in Path("out").iterdir()] == ["a,b\n"]


def test_librispeech_and_comparison_of_its_ablations():
    """Each phone is a tone of its own, so a probe must separate them."""
    phones = ["id,start,end,label"]
    phase = 2 * np.pi * np.arange(SAMPLE_RATE // 5) / SAMPLE_RATE
    tones = 0.3 * np.concatenate([np.sin(400 * phase), np.sin(3000 * phase)])
    for speaker in (1, 2):
        for take in range(3):
            name = f"{speaker}/7/{speaker}-7-{take:04d}"
            (path := Path(f"libri/{name}.flac")).parent.mkdir(parents=True, exist_ok=True)
            noise = generate_noise(0.4, seed=10 * speaker + take)
            soundfile.write(path, tones + noise / 10, SAMPLE_RATE)
            phones += [f"{name},0,0.2,a", f"{name},0.2,0.4,b"]
    Path("phones.csv").write_text("\n".join(phones))
    options = (
        "--preset default --steps 1 --seed 5 --objective.steps 3 --only 2-steps same-without-own"
    )
    table = run_recipe(f"librispeech libri --phones phones.csv {options} {TINY_SPEECH}")
    assert table["objective.steps"].tolist() == [3, 2, 3]
    phone, speaker = (
        table.filter(regex=rf"^probe accuracy.*={n}\)$") for n in ("phones.csv", "speaker")
    )
    assert (phone > 0.9).to_numpy().tolist() == [[True]] * 3
    assert speaker.dropna().index.tolist() == ["out/run"]
    config = cpc.load("out/same-without-own").config
    assert (config.objective.without_own, config.encoder.width, config.training.seed) == (
        True,
        32,
        5,
    )
    assert sorted(cpc.compare(Path("out").iterdir()).index) == sorted(table.index)


def test_librispeech_is_downloaded_by_rank_zero_first(monkeypatch):
    monkeypatch.setattr("cpc_plugins.speech.corpora.librispeech.LIBRISPEECH", pytest.fail)
    method = "cpc.distributed.context.DistributedContext.run_rank_zero_first"
    monkeypatch.setattr(method, lambda *_: sys.exit(42))
    assert main(["recipe", "run", "librispeech", "libri", "--download", "dev-clean"]) == 42


def test_adapt(run, corpus):
    table = run_recipe(f"adapt {run} {corpus} --labels speaker --minutes 0")
    assert table.loc["original"].tolist() == table.loc["adapted"].tolist()
    original = cpc.load(run)
    training = cpc.load("out/adapted").config.training
    assert training.init == original.digest()
    assert training.learning_rate == original.config.training.learning_rate / 2


def test_zerospeech_saves_its_scores_in_the_run(corpus):
    phones = corpus / "phones.csv"
    table = run_recipe(f"zerospeech {corpus} --items {phones} --phones {phones} --steps 0 --k 20")
    assert table.loc["trained", "ABX across"] < 0.4
    assert table.loc["trained", "label purity"] > 0.25
    assert len(Path("out/units/units.txt").read_text().splitlines()) == 20
    saved = cpc.compare("out").iloc[0]
    assert saved["abx across"] == pytest.approx(table.loc["trained", "ABX across"])
    assert saved["units bit rate (labels=phones.csv)"] == pytest.approx(table["bit rate"].max())


def test_classification_is_extended_by_a_larger_budget():
    Path("sets/Waves").mkdir(parents=True)
    for phase, split in enumerate(["TRAIN", "TEST"]):
        rows = [[n % 2, *np.sin(np.arange(30) * (1 + n % 2) / 3 + n + phase)] for n in range(12)]
        np.savetxt(f"sets/Waves/Waves_{split}.tsv", rows, delimiter="\t")
    for steps in (1, 2):
        table = run_recipe(f"classification sets --steps {steps}")
        assert table.loc["mean"].tolist()[:3] == [50, 100, 100]
    assert cpc.compare("out")["steps"].item() == 2


def test_activity_reads_other_separators_and_columns():
    Path("logs").mkdir()
    for seed, split in enumerate(["train", "test"]):
        table = make_sensor_log(600, seed)
        table["pose"] = np.repeat(["sit", None, "sit_to_run", "run"], 150)
        table.loc[450:, "temp"] *= 5
        table.to_csv(f"logs/{split}.csv", index=False, sep=";", decimal=",")
    Path("manifest.csv").write_text("file\tsplit\ntrain.csv\ttrain\ntest.csv\ttest\n")
    options = "--labels pose --window 64 --path-column file --root logs"
    table = run_recipe(f"activity manifest.csv --steps 2 {options}")
    assert table.loc["CPC", "all labels (%)"] == 100


def test_forecasting_splits_any_size():
    make_sensor_log(1000).to_csv("log.csv", index=False, sep="\t")
    errors = run_recipe("forecasting log.csv --steps 2")["test MSE"]
    assert errors["CPC"] < 0.1 * errors["last value"]
    assert main(["recipe", "run", "forecasting", "log.csv", "--parts", "900", "90", "90"]) == 1


def test_anomalies():
    table = make_sensor_log(2000)[["time", "temp"]]
    table.loc[1500:1700, "temp"] = 0
    table.to_csv("log.csv", index=False)
    window = table["time"][[1500, 1700]].astype(str).tolist()
    Path("windows.json").write_text(json.dumps({"log.csv": [window]}))
    scores = run_recipe("anomalies windows.json . --steps 2").loc["log"]
    assert scores["chance"] < 0.2 < 0.8 < scores["CPC"]


def test_skab():
    table = make_sensor_log(700).assign(anomaly=np.repeat([0, 1], [550, 150]), changepoint=0)
    Path("data").mkdir()
    table.to_csv("data/undetectable.csv", sep=";", index=False)
    table["temp"] += 5 * table["anomaly"]
    table.to_csv("data/shift.csv", sep=";", index=False)
    scores = run_recipe("skab data --steps 1 --tuning shift --context.width 16")
    assert scores["F1"]["CPC, other files"] < 0.1 < 0.9 < scores["F1"]["CPC, tuning files"]
    assert scores["missed"]["CPC, all files"] == pytest.approx(0.5, abs=0.05)


@pytest.fixture
def split_images():
    """Two classes that any features separate: dark and bright images. There are 4 test images."""
    rng = np.random.default_rng(0)
    for name, level in {"dark": 0, "bright": 200}.items():
        for index in range(12):
            path = Path("data", "test" if index < 2 else "train", name, f"{index}.png")
            path.parent.mkdir(parents=True, exist_ok=True)
            Image.fromarray(rng.integers(level, level + 50, (32, 32, 3), np.uint8)).save(path)


@pytest.mark.usefixtures("split_images")
def test_cifar10():
    table = run_recipe(f"cifar10 data --steps 0 --shares 0.2 1 --tuning-steps 0 {TINY_IMAGES}")
    assert table["labels"].tolist() == [4, 20]
    assert table.loc[1].tolist() == [20, 1, 1]


@pytest.mark.usefixtures("split_images")
def test_imagenet():
    table = run_recipe(f"imagenet data --preset default --steps 1 --tuning-steps 0 {TINY_IMAGES}")
    assert table.index.tolist() == ["linear probe", "fine-tuned on 1%", "fine-tuned on 10%"]
    assert table["pretrained"].tolist() == [1, 1, 1]


@pytest.mark.usefixtures("split_images")
def test_photos_resumes_with_new_labels():
    line = f"photos data/test data/train --steps 1 {TINY_IMAGES}"
    assert run_recipe(line)["photos"].to_dict() == {"dark": 2, "bright": 2}
    before = snapshot_directory(Path("out/run/resume"))
    shutil.move("data/train/dark", "data/train/night")
    assert run_recipe(line)["photos"].to_dict() == {"night": 2, "bright": 2}
    assert snapshot_directory(Path("out/run/resume")) == before
    assert len(read_rows(Path("out/labels.csv"))) == 4


@pytest.mark.usefixtures("split_images")
def test_detection_trains_the_backbone_and_scores_the_best_box(monkeypatch):
    model = train_images("data", "run", steps=0)
    monkeypatch.setattr(
        sys, "argv", ["detection.py", "run", "data", "--steps", "1", "--scenes", "4"]
    )
    script = runpy.run_path(str(find_recipes()["detection"]))
    namespace = script["main"].__globals__
    targets = []

    def record_scene(*arguments):
        image, target = script["make_scene"](*arguments)
        targets.append(target)
        return image, target

    def detect_scene(images):
        """Return a correct box, a wrong class, a shifted box or no box, and then a correct one."""
        (box,), (label,) = targets[-1].values()
        case = len(targets) % 4
        boxes = torch.stack([box + 15 * (case == 2), box])[: 2 * (case != 3)]
        return [{"boxes": boxes, "labels": torch.stack([label + (case == 1), label])[: len(boxes)]}]

    def train_and_replace(candidate, dataset):
        trained = script["train_detector"](candidate, dataset).backbone.parameters()
        initial = model.backbone().parameters()
        differences = [(a - b).abs().max() for a, b in zip(trained, initial, strict=True)]
        assert 0 < max(differences) < 1e-3
        return detect_scene

    namespace |= {"make_scene": record_scene, "train_detector": train_and_replace}
    script["recipe"].run(script["main"])
    rows = read_rows(Path("runs/detection/results.csv"))
    assert [[*row.values()] for row in rows] == [["untrained", "25.0"], ["CPC", "25.0"]]


@pytest.mark.usefixtures("split_images")
def test_objectives_and_projector():
    options = "image data --labels folders --minutes 0"
    table = run_recipe(f"objectives {options} --only byol alpha-direct")
    assert table[["trained", "gain"]].T.to_dict("list") == {"byol": [1, 0], "alpha-direct": [1, 0]}
    assert cpc.load("out/byol").config.objective.name == "byol"
    assert cpc.load("out/alpha-direct").config.objective.loss == "alpha-direct"
    table = run_recipe(f"projector {options}", "projector")
    assert [Path("projector", path).is_file() for path in table["report"]] == [True, True]
    assert cpc.compare("projector")["objective.projection"]["projector/without"] == "null"


def test_generators_and_deep_linear():
    used, unused = run_recipe("generators --steps 20").loc["InfoNCE, ReLU"]
    assert 1 > used > unused
    table = run_recipe("deep_linear --steps 100", "linear")
    assert table.index.tolist() == [0, 20, 40, 60, 80, 100]
    cosine, second = table.loc[100]
    assert second < 0.01 < 0.99 < cosine
    assert run_recipe("deep_linear --minutes 0.002 --seed 1", "linear").index[-1] > 0


@pytest.mark.parametrize(("seed", "expected_count"), [(0, 13), (1, 20)])
def test_interrupted_custom_loop_resumes(seed, expected_count, monkeypatch):
    expected = run_recipe(f"generators --steps 5 --seed {seed}", "uninterrupted")
    monkeypatch.setattr("cpc.training.custom_loop.CHECKPOINT_INTERVAL_SECONDS", 0)
    call_indices = itertools.count()
    step = torch.optim.SGD.step

    def interrupt_second_loop(optimizer):
        if next(call_indices) == 7:
            raise ZeroDivisionError
        step(optimizer)

    monkeypatch.setattr(torch.optim.SGD, "step", interrupt_second_loop)
    with pytest.raises(ZeroDivisionError):
        run_recipe("generators --steps 5 --seed 0")
    assert run_recipe(f"generators --steps 5 --seed {seed}").equals(expected)
    assert next(call_indices) - 8 == expected_count
    assert sorted(path.name for path in Path("out").glob("[!.]*")) == ["results.csv", "results.md"]


def test_sentences_and_topics(bert):
    write_documents(Path("books"), documents=3)
    rows = [f"{w};{w};{split}" for w in ("rows", "rings") for split in ["train"] * 5 + ["test"]]
    Path("posts.csv").write_text("\n".join(["text;label;split", *rows]))
    assert run_recipe("sentences books . --minutes 0").loc["posts"].tolist() == [100] * 3
    table = run_recipe(f"topics posts.csv --encoder {bert} --steps 3", "topics")
    assert table.loc["mean"].item() == 100
    assert cpc.load("topics/cls").config.encoder.pooling == "cls"


def test_clip(captions):
    Path("a.csv").write_text(captions.read_text().replace("path,", "file,", 1))
    table = run_recipe("clip a.csv --minutes 0 --classes caption --path-column file")
    assert table.loc["file, recall at 1", "baseline"] == 0.25
    assert table.loc["file, recall at 5", "CPC"] == 1
    # Both scores ask whether an image's nearest caption is its own.
    assert table.loc["zero-shot accuracy"].tolist() == table.loc["file, recall at 1"].tolist()


def test_distill_samples_the_requested_hours(run, corpus):
    run_recipe(f"distill --corpus {corpus} 0.004 --teacher {run} --steps 1 {TINY_SPEECH}")
    segments = pd.read_csv("out/segments.csv")
    seconds = segments["end"] - segments["start"]
    assert seconds[:-1].sum() < 0.004 * 3600 <= seconds.sum()
    assert cpc.load("out/run").config.objective.teacher == cpc.load(run).digest()
