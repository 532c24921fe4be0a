"""The manual's examples, run in order on synthetic files of the names that they use.

`make docs` runs this. Every budget is cut to two steps.
"""

import re
import runpy
import shlex
import shutil
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from praatio import textgrid

import cpc
from cpc.cli.main import main
from cpc.training.schedule import Budget
from cpc_plugins.speech.synthetic import write_corpus
from cpc_plugins.text.synthetic import write_corpus as write_documents
from support import generate_noise, make_sensor_log

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
NEEDS_EXTERNAL_INPUT = re.compile(
    r"dev-clean|train-clean|CORPUS|RUN |voxceleb1|wav2vec2/|sessions|fieldwork/|data/|classify rec"
    r"|you/model|onnxruntime|hubconf|checkpoint\.pt|imported|runs/adapted --format"
    r"|\becg\b|records/|wfdb|waves|sounds/|task_loss|genomes/"
)
"""Examples with another corpus, a network or a peer. test_tutorials.py runs those of plugins."""


@pytest.fixture(scope="module")
def files(tmp_path_factory, image_directory):
    directory = tmp_path_factory.mktemp("manual")
    write_corpus(recordings := directory / "recordings", voices=3, recordings=4, words=6)
    table = pd.read_csv(recordings / "manifest.csv")
    table["split"] = ["train", "train", "valid", "test"] * 3
    table.to_csv(recordings / "manifest.csv", index=False)
    table["path"] = "recordings/" + table["path"]
    table["split"] = ["train", "test", "valid", "test"] * 3
    table.to_csv(directory / "manifest.csv", index=False)
    table[["path", "speaker"]].to_csv(directory / "clips.csv", index=False)
    for name, rows in pd.read_csv(recordings / "phones.csv").groupby("id"):
        grid = textgrid.Textgrid()
        path = directory / f"textgrids/{name}.TextGrid"
        grid.addTier(textgrid.IntervalTier("phones", rows[["start", "end", "label"]].values))
        path.parent.mkdir(parents=True, exist_ok=True)
        grid.save(str(path), "long_textgrid", True)
    for name in ("a.flac", "b.flac"):
        shutil.copy(directory / table["path"][0], directory / name)
    for name in ("photos", "new-photos"):
        shutil.copytree(image_directory, directory / name)
    paths = sorted(path.relative_to(directory) for path in directory.glob("photos/*/*"))
    shutil.copy(directory / paths[0], directory / "a.jpg")
    captions = pd.DataFrame({"path": paths, "caption": [path.parent.name for path in paths]})
    captions.to_csv(directory / "captions.csv", index=False)
    for name in ("plant", "normal", "today"):
        make_sensor_log().assign(state=np.repeat(["on", "off"] * 6, 50)).to_csv(
            directory / f"{name}.csv", index=False
        )
    make_sensor_log().assign(anomaly=np.repeat([0, 1], 300)).to_csv(directory / "labeled.csv")
    books = write_documents(directory / "books", documents=3).data
    shutil.copy(next(books.rglob("*.txt")), books / "one.txt")
    reviews = pd.DataFrame({"text": captions["caption"], "label": captions["caption"]})
    reviews.to_csv(directory / "reviews.csv", index=False)
    return directory


@pytest.fixture(scope="module")
def runs(files):
    """For pages that use a run which they do not train."""
    sources = {"a": ("speech", "recordings"), "clip": ("pairs", "captions.csv")}
    for name, (modality, data) in sources.items():
        cpc.train(modality, files / data, files.parent / "manual-runs" / name, steps=2)
    return files.parent / "manual-runs"


def iter_examples(page):
    for kind, code in re.findall(r"```(sh|python)\n(.*?)```", page.read_text(), re.DOTALL):
        lines = code.replace("\\\n", " ").splitlines()
        commands = [line for line in lines if line.startswith(("cpc ", "python recipes/"))]
        snippets = [code] if kind == "python" else commands
        yield from (
            (kind, snippet) for snippet in snippets if not NEEDS_EXTERNAL_INPUT.search(snippet)
        )


def run_command(line, monkeypatch):
    program, *arguments = shlex.split(line, comments=True)
    if program == "cpc":
        assert main(arguments) == 0, line
    else:
        monkeypatch.setattr(sys, "argv", arguments)
        runpy.run_path(str(ROOT / arguments[0]), run_name="__main__")


@pytest.mark.parametrize("page", [p for p in PAGES if any(iter_examples(p))], ids=lambda p: p.name)
@pytest.mark.usefixtures("plugins")
def test_page_examples_run(page, files, runs, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(files, tmp_path / "page"))
    monkeypatch.setattr(Budget, "from_arguments", lambda *_: Budget(steps=2))
    for run in runs.iterdir():
        if f"--out runs/{run.name} " not in page.read_text():
            shutil.copytree(run, f"runs/{run.name}")
    x = np.random.default_rng(0).normal(size=(12, 2, 40))
    y = [0, 1] * 6
    waveform = generate_noise(1)
    namespace = {
        "cpc": cpc,
        "model": cpc.load(runs / "a"),
        "array": waveform,
        "microphone": [waveform],
    }
    namespace |= {
        "x": x,
        "x_train": x,
        "y_train": y,
        "x_test": x,
        "y_test": y,
        "frame": make_sensor_log(),
    }
    namespace |= {
        "waveforms": torch.tensor(waveform)[None],
        "lengths": torch.tensor([len(waveform)]),
    }
    for kind, code in iter_examples(page):
        if kind == "python":
            exec(compile(code, str(page), "exec"), namespace)
        else:
            run_command(code, monkeypatch)


def test_api_page_lists_every_public_name():
    documented = re.findall(
        r"^(?::::| +heading:) cpc\.(\w+)", (ROOT / "docs/api.md").read_text(), re.MULTILINE
    )
    assert sorted(documented) == sorted(cpc.__all__)
