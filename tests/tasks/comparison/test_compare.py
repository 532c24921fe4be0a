"""`cpc.compare`, and the saved scores that it reads."""

import json
import shutil
from pathlib import Path

import pytest
lazy import transformers

import cpc
from cpc.cli.main import main
from cpc.tasks.comparison.table import build_table, format_text
from cpc.tasks.evaluation.confidence import Estimate
from cpc.tasks.evaluation.scores import save_scores
from support import make_sensor_log, read_rows, train_pairs, train_series


@pytest.fixture(autouse=True)
def _change_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def models():
    make_sensor_log().to_csv("log.csv", index=False)
    narrow = train_series("log.csv", "runs/narrow", {"context.width": 8}, steps=1)
    return narrow, train_series("log.csv", "runs/wide", {"objective.projection": None}, steps=2)


def save_accuracy(model, value, labels="state", **options):
    accuracy = {"untrained": Estimate(0.1, 0.0, 0.2), "trained": Estimate(value, 0.25, 0.95)}
    save_scores(model, "probe", {"accuracy": accuracy}, labels=labels, **options)


def test_table_has_cost_differing_settings_and_scores(models, capsys):
    narrow, wide = models
    save_accuracy(narrow, 0.4)
    save_accuracy(narrow, 0.5)
    save_accuracy(wide, 0.75)
    assert main(["compare", "runs", "--out", "a.csv"]) == 0
    assert "0.7500 (0.2500 to 0.9500)" in capsys.readouterr().out
    first, second = read_rows(Path("a.csv"))
    score = "probe accuracy (labels=state)"
    assert [*first] == [
        *("run", "steps", "training seconds", "parameters", "context.width"),
        *("objective.projection", score, f"{score} low", f"{score} high"),
    ]
    assert [first[key] for key in ("run", "steps", "context.width")] == ["runs/narrow", "1", "8"]
    assert (first[score], first[f"{score} low"], second[score]) == ("0.5", "0.25", "0.75")
    assert second["objective.projection"] == "null"
    assert int(second["parameters"]) == sum(p.numel() for p in wide.network.tower.parameters())
    table = cpc.compare(models, baselines=True)
    assert table["probe accuracy of untrained (labels=state)"].tolist() == [0.1, 0.1]


def test_different_options_get_separate_columns(models):
    for index, directory in enumerate(["a", "b"]):
        Path(directory, "data").mkdir(parents=True)
        save_accuracy(models[index], 0.5, data=f"{directory}/data", layer="context")
    scores = cpc.compare(*models).filter(regex=r"^probe.*\)$")
    assert scores.notna().to_numpy().tolist() == [[True, False], [False, True]]
    assert scores.columns[0] == f"probe accuracy (data={Path('a/data').absolute()} labels=state)"


def test_scores_of_other_weights_and_damaged_files_are_omitted(models, messages):
    narrow, wide = models
    save_accuracy(narrow, 0.5)
    save_accuracy(narrow.untrained(), 0.3)
    save_accuracy(wide, 0.75)
    train_series("log.csv", "runs/wide", {"objective.projection": None}, steps=5)
    Path("runs/narrow/scores/probe-0.json").write_text("[")
    scores = cpc.compare("runs")["probe accuracy (labels=state)"]
    assert scores.dropna().to_dict() == {"runs/narrow": 0.5}
    assert "runs/wide: omitted 1 evaluation" in messages.text
    assert "probe-0.json is not a valid score file" in messages.text


def test_probe_json_counts_and_survives_the_next_probe(run, corpus):
    manifest = corpus / "manifest.csv"
    fields = {"data": str(manifest), "labels": "old", "tier": None, "layer": "context"}
    fields |= {"pool": "mean", "classifier": "linear", "model": cpc.load(run).digest()}
    fields["accuracy"] = {"trained": {"value": 0.123, "low": 0.1, "high": 0.2}}
    (run / "probe.json").write_text(json.dumps(fields))
    shutil.rmtree(run / "resume")
    (run / "experiment.toml").unlink()
    assert cpc.compare(run)["probe accuracy (labels=old)"].item() == 0.123
    expected = cpc.probe(run, manifest, "speaker", pool="mean").accuracy["trained"]
    row = cpc.compare(run).iloc[0]
    assert row.filter(regex=r"^probe accuracy .*labels=old.*\)$").item() == 0.123
    assert row.filter(regex=r"^probe accuracy .*labels=speaker.* low$").item() == expected.low


def test_verification_and_recall_are_saved(run, corpus, captions):
    verification = cpc.verify(run, corpus / "manifest.csv")
    pairs = train_pairs(captions, "pairs", steps=0)
    recall = cpc.recall(pairs, captions)
    save_accuracy(pairs.tower("path"), 0.5)
    table = cpc.compare(run, "pairs")
    assert table["verify EER (labels=speaker)"].iloc[0] == verification.equal_error_rate["trained"]
    assert table.loc["pairs", "recall caption at 5"] == recall.recall["caption"][5]
    assert table.loc["pairs", "probe accuracy (labels=state)"] == 0.5


@pytest.mark.usefixtures("plugins")
def test_registered_model_keeps_its_scores_in_the_cache(models):
    cpc.register("pretrained model", "mine", Path("runs/wide").absolute())
    save_accuracy(cpc.load("pretrained:mine"), 0.5)
    table = cpc.compare("pretrained:mine", "runs/wide")
    assert table["probe accuracy (labels=state)"].dropna().to_dict() == {"pretrained:mine": 0.5}


def test_external_model_shares_the_column_of_default_layers(models):
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_attention_heads": 2}
    sizes |= {"num_hidden_layers": 4, "conv_dim": [4] * 7, "num_conv_pos_embedding_groups": 2}
    transformers.Wav2Vec2Model(transformers.Wav2Vec2Config(**sizes)).save_pretrained("external")
    save_accuracy(cpc.load("external"), 0.9, layer="3")
    save_accuracy(models[0], 0.5, layer=models[0].config.layer)
    table = cpc.compare("external", models[0])
    assert table["probe accuracy (labels=state)"].tolist() == [0.9, 0.5]
    assert table["encoder.name"].iloc[0] == "wav2vec2"
    assert table.filter(like="training.").columns.empty


def test_names_stay_text_in_every_format(models):
    Path("runs/wide").rename(name := "=a|<b>_c_")
    for suffix in ("csv", "md", "html") * 2:
        cpc.compare(name, out=f"table.{suffix}")
    assert read_rows(Path("table.csv"))[0]["run"] == f"'{name}"
    assert r"| =a\|\<b\>\_c\_ | 2 |" in Path("table.md").read_text()
    assert "<td>=a|&lt;b&gt;_c_</td>" in Path("table.html").read_text()


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        (["missing"], "missing is not a run"),
        (["missing", "--out", "a.txt"], "must end in .csv, .md, .html"),
        (["missing", "--out", "mine.csv"], "this command did not make it"),
    ],
)
def test_invalid_arguments_are_one_line(arguments, expected, capsys):
    Path("mine.csv").write_text("run,steps\n")
    assert main(["compare", *arguments]) == 1
    (line,) = capsys.readouterr().err.splitlines()
    assert expected in line
    assert Path("mine.csv").read_text() == "run,steps\n"


def test_wide_table_is_transposed():
    table = build_table({"a": {"first column": 1234.56, "second column": 12.3456}}, "run")
    assert format_text(table).splitlines()[1].split() == ["a", "1235", "12.35"]
    assert format_text(table, 25).splitlines()[2].split() == ["second", "column", "12.35"]


def test_finetuned_models_show_their_test_scores(run, corpus, tmp_path):
    result = cpc.finetune(run, corpus, "speaker", tmp_path / "classifier", steps=1)
    (row,) = cpc.compare(tmp_path / "classifier").to_dict("records")
    assert row["finetune accuracy (labels=speaker)"] == result.points[0].metrics["accuracy"]
    ids = [row["id"] for row in read_rows(corpus / "manifest.csv")]
    (text := tmp_path / "text").write_text("".join(f"{item_id} a b\n" for item_id in ids))
    result = cpc.finetune(run, corpus, text, tmp_path / "recognizer", ctc="tokens", steps=1)
    (row,) = cpc.compare(tmp_path / "recognizer").to_dict("records")
    assert row["finetune token error rate (labels=text)"] == result.errors["token"].rate
    assert not (run / "scores").exists()
