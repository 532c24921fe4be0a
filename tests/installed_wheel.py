"""Train, extract and probe every modality through the installed command.

`make test-wheel` runs this outside the checkout, in an environment that has the wheel with no
extras. There pip resolves other library versions than it does for development.
"""

import csv
import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import cpc
from cpc.config.presets import build_config
from cpc_plugins.speech.synthetic import write_corpus

MIN_GAIN_OVER_CHANCE = 0.15
"""The demo corpora are separable, so even a model of two steps is this far above chance."""


@pytest.fixture(autouse=True)
def _isolate_directories(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("CPC_CACHE", str(tmp_path / "cache"))


def run_cpc(*arguments):
    subprocess.run([Path(sys.executable).with_name("cpc"), *map(str, arguments)], check=True)


def check_features(directory):
    with (directory / "index.csv").open(encoding="utf-8") as index:
        features = np.vstack(
            [np.load(directory / row["features"]) for row in csv.DictReader(index)]
        )
    assert np.isfinite(features).all()
    assert features.std(0).mean() > 1e-3


def check_probe(data, labels, *options):
    run_cpc("probe", "run", data, "--labels", labels, "--json", "probe.json", *options)
    accuracy = json.loads(Path("probe.json").read_text())["accuracy"]
    assert accuracy["trained"]["value"] > accuracy["majority"]["value"] + MIN_GAIN_OVER_CHANCE


def test_package_is_imported_from_the_environment():
    assert Path(cpc.__file__).is_relative_to(sys.prefix)


@pytest.mark.parametrize("modality", ["speech", "timeseries", "image", "text"])
def test_modality_trains_extracts_and_probes(modality, tmp_path):
    demo = build_config(modality).input.demo(tmp_path / "demo")
    run_cpc("train", modality, demo.data, "--out", "run", "--steps", 2)
    run_cpc("extract", "run", demo.data, "--out", "features")
    check_features(tmp_path / "features")
    check_probe(demo.data, demo.labels)


def test_recipe_runs_and_its_ablations_are_compared(tmp_path):
    write_corpus(tmp_path / "corpus", voices=3, recordings=3, words=3)
    options = "--preset", "default", "--steps", 2, "--only", "2-steps", "--out", "runs"
    run_cpc("recipe", "run", "librispeech", "corpus", *options)
    run_cpc("compare", "runs/run", "runs/2-steps", "--out", "table.csv")
    with Path("table.csv").open(encoding="utf-8") as file:
        _, ablation = csv.DictReader(file)
    assert ablation["objective.steps"] == "2"
    accuracy = next(value for key, value in ablation.items() if key.startswith("probe accuracy"))
    result = json.loads(Path("runs/2-steps/probe.json").read_text())
    assert float(accuracy) == result["accuracy"]["trained"]["value"]


def test_pairs_train_extract_and_probe(tmp_path):
    demo = build_config("image").input.demo(tmp_path / "demo")
    rows = [f"{path},some {path.parent.name}" for path in sorted(demo.data.rglob("*.png"))]
    Path("pairs.csv").write_text("\n".join(["path,caption", *rows]))
    run_cpc("train", "pairs", "pairs.csv", "--out", "run", "--steps", 2)
    run_cpc("extract", "run", demo.data, "--out", "features", "--tower", "path")
    check_features(tmp_path / "features")
    check_probe(demo.data, demo.labels, "--tower", "path")
