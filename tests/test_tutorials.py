"""The plugins that the docs and `cpc plugins new` give to authors."""

import runpy
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import cpc
from cpc.cli.main import main
from cpc.registry import Plugin
from support import read_rows

DOCS = Path(__file__).parents[1] / "docs"


def test_generated_package_passes_checks_and_trains(tmp_path, monkeypatch, plugins):
    monkeypatch.chdir(tmp_path)
    assert main(["plugins", "new", "my-waves"]) == 0
    assert main(["plugins", "new", "my-waves"]) == 1
    monkeypatch.syspath_prepend(tmp_path / "my-waves")
    plugins.load_plugin(Plugin("my-waves"), lambda: __import__("cpc_my_waves"))
    runpy.run_path("my-waves/tests/test_contract.py")["test_plugin_passes_conformance_checks"]()
    model = cpc.train("my-waves", "my-waves/samples", "run", steps=3)
    assert cpc.probe(model, "my-waves/samples", "folders").accuracy["trained"].value == 1


@pytest.fixture
def record(tmp_path):
    """Synthetic spikes, of which every fourth is inverted."""
    wfdb = pytest.importorskip("cpc_ecg.reader", reason="make test installs docs/ecg").wfdb
    beats = np.arange(200, 21_000, 300)
    kinds = np.where(np.arange(len(beats)) % 4, "N", "V")
    signal = np.random.default_rng(0).normal(0, 0.05, (21_600, 1))
    for beat, kind in zip(beats, kinds, strict=True):
        signal[beat - 10 : beat + 10, 0] += np.hanning(20) * (1 if kind == "N" else -1)
    annotations = {"atr": wfdb.Annotation("one", "atr", beats, symbol=kinds.tolist())}
    layout = {"kind": "physical", "formats": ["16"], "channel_names": ["II"], "units": ["mV"]}
    wfdb.write_signals(tmp_path / "one", signal, fs=360, annotations=annotations, **layout)
    return tmp_path / "one.hea"


def test_ecg_tutorial_classifies_beats(record, tmp_path, capsys):
    assert cpc.check_plugin("ecg", record)
    model = cpc.train("ecg", record, tmp_path / "run", steps=3)
    assert cpc.probe(model, record, "beat").accuracy["trained"].value > 0.9
    runpy.run_path(DOCS / "ecg/beats.py")["main"](model.folder, record)
    assert float(capsys.readouterr().out.split()[-1]) > 90
    assert (DOCS / "ecg/cpc_ecg/reader.py").read_text() in (DOCS / "tutorial.md").read_text()


def test_spectrogram_plugin_extracts_one_tile_per_second(corpus, tmp_path, plugins):
    assert cpc.check_plugin(DOCS / "spectrogram.py", corpus)
    model = cpc.train("spectrogram", corpus, tmp_path / "run", steps=2)
    rows = read_rows(cpc.extract(model, corpus / "voice00", tmp_path / "out").index)
    assert rows[1]["id"] == "take0/1s"


def test_plugins_list_does_not_import_torch():
    code = (
        "import sys, cpc.cli.main as m; m.main(['plugins', 'list']); print('torch' in sys.modules)"
    )
    assert subprocess.check_output([sys.executable, "-c", code], text=True).endswith("False\n")
