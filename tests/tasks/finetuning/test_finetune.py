import shutil

import numpy as np
import pytest
import safetensors.torch
import soundfile

import cpc
from cpc.cli.main import main
from cpc.data.corpus.items import make_source_item
from cpc.tasks.finetuning import finetune
from cpc.tasks.finetuning.label_fractions import (
    Annotation,
    SweepPoint,
    SweepResult,
    sample_annotations,
)
from cpc.utils.files import lock_directory
from support import (
    SAMPLE_RATE,
    generate_noise,
    make_sensor_log,
    read_rows,
    snapshot_directory,
    train_images,
    train_series,
    write_audio,
)


@pytest.fixture(scope="module")
def model(image_directory, tmp_path_factory):
    return train_images(image_directory, tmp_path_factory.mktemp("run"), steps=0)


def test_sample_is_stratified_and_contains_smaller_samples():
    labels = ["a"] * 100 + ["b"] * 50 + ["c"] * 2
    annotations = [
        Annotation(make_source_item([], None, n), label) for n, label in enumerate(labels)
    ]
    small, large = (sample_annotations(annotations, fraction, 0)[0] for fraction in (0.1, 0.3))
    assert [annotation.label for annotation in small] == ["a"] * 10 + ["b"] * 5 + ["c"]
    assert {*small} < {*large}


def test_label_savings_are_interpolated():
    points = [SweepPoint(0.01, 10, 0.5, 0.4), SweepPoint(0.1, 100, 0.7, 0.6)]
    sweep = SweepResult(points, False, "item", 1, "", [])
    assert [*map(sweep.format_label_savings, points)] == ["3.2", "over 1"]


def test_sweep_saves_plot_and_accurate_classifier(model, image_directory, tmp_path, capsys):
    before, out = model.digest(), tmp_path / "out"
    arguments = ["finetune", model.folder, image_directory, "--labels", "folders", "--out", out]
    assert main([*map(str, arguments), "--share", "10%,1", "--steps", "2"]) == 0
    assert "From scratch" in capsys.readouterr().out
    assert (out / "accuracy.png").exists()
    assert cpc.load(out).digest() != cpc.load(model.folder).digest() == before
    saved = snapshot_directory(out)
    assert main([*map(str, arguments)]) == 1
    assert snapshot_directory(out) == saved
    assert (
        main([*map(str, ["classify", out, image_directory, "--out", tmp_path / "labels.csv"])]) == 0
    )
    rows = read_rows(tmp_path / "labels.csv")
    assert np.mean([row["id"].startswith(row["label"]) for row in rows]) > 0.7


def test_frozen_finetuning_leaves_model_unchanged(model, image_directory, tmp_path):
    cpc.finetune(model, image_directory, "folders", tmp_path, frozen=True)
    assert cpc.load(tmp_path).digest() == model.digest()


def test_classifier_is_independent_of_test_labels(model, image_directory, tmp_path):
    paths = sorted(image_directory.rglob("*.png"))
    for name, test_label in {"a": "rings", "b": "rows"}.items():
        rows = [
            f"{path},{test_label},test" if n % 4 == 0 else f"{path},{path.parent.name},train"
            for n, path in enumerate(paths)
        ]
        (tmp_path / f"{name}.csv").write_text("\n".join(["path,kind,split", *rows]))
        cpc.finetune(model, tmp_path / f"{name}.csv", "kind", tmp_path / name, share=0.5, steps=2)
    for file in ("model.safetensors", "classifier.safetensors"):
        assert (tmp_path / "a" / file).read_bytes() == (tmp_path / "b" / file).read_bytes()


def test_finetuning_improves_phone_accuracy_over_frozen(run, corpus, tmp_path):
    def measure_accuracy(name, **options):
        sweep = cpc.finetune(run, corpus, corpus / "phones.csv", tmp_path / name, **options)
        return sweep.points[0].pretrained

    assert measure_accuracy("tuned", steps=100) > measure_accuracy("frozen", frozen=True)


def test_classifier_labels_whole_recordings(run, tmp_path):
    for index in range(12):
        write_audio(tmp_path / f"data/noise/{index}.wav", seed=index)
        tone = 0.1 * np.sin(np.arange(SAMPLE_RATE) * (0.1 + index / 100))
        (tmp_path / "data/tone").mkdir(exist_ok=True)
        soundfile.write(tmp_path / f"data/tone/{index}.wav", tone, SAMPLE_RATE)
    cpc.finetune(run, tmp_path / "data", "folders", tmp_path / "out", steps=5)
    predictions = cpc.classify(
        tmp_path / "out", [generate_noise(1, 99), tone], sample_rate=SAMPLE_RATE
    ).predictions
    assert [(p.label, p.start) for p in predictions] == [("noise", None), ("tone", None)]


def test_classifier_labels_series_in_intervals(tmp_path, capsys):
    table = make_sensor_log(1200)
    high = table.index // 50 % 2
    table.assign(temp=table["temp"] + 9 * high, mode=np.array(["low", "high"])[high]).to_csv(
        tmp_path / "log.csv"
    )
    model = train_series(tmp_path / "log.csv", tmp_path / "run")
    cpc.finetune(model, tmp_path / "log.csv", "mode", tmp_path / "out", share=0.5, steps=10)
    second = cpc.classify(tmp_path / "out", tmp_path / "log.csv").predictions[1]
    assert (second.label, second.start, second.end) == ("high", 50 * 60, 100 * 60)
    assert main(["classify", str(tmp_path / "run"), str(tmp_path / "log.csv")]) == 1
    assert "holds no classifier" in capsys.readouterr().err


@pytest.mark.parametrize(
    "options", [{"frozen": True}, {"frozen": True, "share": 0.5}, {"steps": 1}]
)
def test_unreadable_items_do_not_affect_classifier(model, image_directory, tmp_path, options):
    data = shutil.copytree(image_directory, tmp_path / "data")
    expected = cpc.finetune(model, data, "folders", tmp_path / "a", **options)
    for index in range(6):
        (data / f"rings/broken{index}.png").write_bytes(b"not an image")
    actual = cpc.finetune(model, data, "folders", tmp_path / "b", **options)
    assert (actual.points, actual.tested, len(actual.skipped)) == (
        expected.points,
        expected.tested,
        6,
    )
    first, second = (tmp_path / name / "classifier.safetensors" for name in "ab")
    assert first.read_bytes() == second.read_bytes()


def test_finetune_rejects_locked_directory(model, image_directory, tmp_path):
    with lock_directory(tmp_path), pytest.raises(cpc.CPCError, match="another job"):
        cpc.finetune(model, image_directory, "folders", tmp_path, frozen=True)


def test_finetune_holds_lock_and_reruns_after_interrupted_save(
    model, image_directory, tmp_path, monkeypatch
):
    def interrupt_save(result, directory):
        with pytest.raises(cpc.CPCError, match="another job"), lock_directory(tmp_path):
            pass
        raise KeyboardInterrupt

    with monkeypatch.context() as patch:
        patch.setattr(finetune.SweepResult, "save", interrupt_save)
        with pytest.raises(KeyboardInterrupt):
            cpc.finetune(model, image_directory, "folders", tmp_path, frozen=True)
    assert not list(tmp_path.glob("[!.]*"))
    cpc.finetune(model, image_directory, "folders", tmp_path, frozen=True)
    assert cpc.load(tmp_path).digest() == model.digest()


def test_classify_rejects_nan_or_mismatched_head(model, image_directory, tmp_path):
    cpc.finetune(model, image_directory, "folders", tmp_path, frozen=True)
    head = safetensors.torch.load((path := tmp_path / "classifier.safetensors").read_bytes())
    for message, bias in {"NaN": head["bias"] * np.nan, "does not match": head["bias"][:2]}.items():
        path.write_bytes(safetensors.torch.save({**head, "bias": bias}))
        with pytest.raises(cpc.CPCError, match=message):
            cpc.classify(tmp_path, image_directory)
