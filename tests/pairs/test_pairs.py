"""Two-tower training, and recall, tagging and search with its models."""

import math
import shutil

import numpy as np
import pytest
import torch
from torch.nn import functional as F

import cpc
from cpc.cli.main import main
from cpc.config.presets import build_config
from cpc.objectives.clip import CLIPObjective, CLIPSettings
from cpc.tasks.evaluation.recall import _compute_recall
from cpc.training.pairs import decode_pairs, split_pairs
from cpc.training.prefetch import build_batch_loader
from cpc.training.trainer import Trainer
from cpc_plugins.image.synthetic import TEXTURES
from support import SMALL_PAIRS, read_rows, train_pairs


@pytest.fixture(scope="module")
def model(captions, tmp_path_factory):
    settings = {"path.encoder.stem": 2, "objective.dropout": 0, "training.learning_rate": 5e-3}
    run = tmp_path_factory.mktemp("run")
    return cpc.load(train_pairs(captions, run, settings, steps=80).folder)


def test_clip_loss_is_symmetric_and_masks_related_rows():
    first, second = F.normalize(torch.randn(2, 4, 3), dim=2)
    topics = torch.tensor([0, 1, 1, 2])
    terms = []
    for logits in (5 * first @ second.T, 5 * second @ first.T):
        for row in range(4):
            candidates = [n for n in range(4) if n == row or topics[n] != topics[row]]
            terms.append(logits[row, candidates].logsumexp(0) - logits[row, row])
    objective = CLIPObjective(CLIPSettings())
    objective.log_scale.data.fill_(math.log(5))
    actual = objective.compute_logits(first, second, topics[:, None] == topics).compute_mean_loss()
    torch.testing.assert_close(actual, torch.stack(terms).mean())


class SigmoidObjective(CLIPObjective):
    def compute_losses(self, positive, negatives):
        return F.softplus(-positive) + F.softplus(negatives).sum(-1)


class SigmoidSettings(CLIPSettings):
    def build(self, tower):
        return SigmoidObjective(self)


def test_plugin_can_register_pair_objective(captions, model, plugins, tmp_path):
    cpc.register("objective", "sigmoid", SigmoidSettings)
    train_pairs(captions, tmp_path, {"objective.name": "sigmoid"}, steps=2)
    loaded = cpc.load(tmp_path)
    assert type(loaded.network.objective) is SigmoidObjective
    logits = loaded.network.objective.compute_logits(torch.eye(3), torch.eye(3), torch.eye(3) > 0)
    assert logits.compute_mean_loss().item() == pytest.approx(2 * math.log(2), abs=1e-4)
    assert "name" not in model.config.model_dump()["objective"]


def test_objective_with_wrong_tower_count_is_rejected(captions, tmp_path):
    with pytest.raises(cpc.CPCError, match=r"'simclr'` needs 1 tower\(s\), not 2"):
        train_pairs(captions, tmp_path, {"objective.name": "simclr"}, steps=0)
    with pytest.raises(cpc.CPCError, match=r"'clip'` needs 2 tower\(s\), not 1"):
        build_config("image", settings={"objective.name": "clip"})


def test_equal_captions_share_group_and_logit_scale_is_capped(captions, model):
    split, _ = split_pairs(decode_pairs(captions, [], "clip", SMALL_PAIRS))
    loader = build_batch_loader(model.network, model.config, split.train, split.partners)
    images, texts = (batch := loader.load_batch(0, 0)).inputs
    same = (texts.samples[:, None] == texts.samples).flatten(2).all(2)
    assert torch.equal(same, texts.groups[:, None] == texts.groups)
    assert len({*texts.groups.tolist()}) == 4 < len({*images.groups.tolist()})
    objective = model.untrained().network.objective
    assert objective.logit_scale == pytest.approx(1 / 0.07)
    objective.log_scale.data.fill_(9)
    objective.before_step(model.network.tower, 0)
    assert objective.log_scale.item() == pytest.approx(math.log(100))
    assert objective(model.network.tower, batch, []).isfinite()


def test_recall_counts_any_partner_of_query():
    queries = torch.eye(3)[[0, 0]]
    candidates = torch.tensor([[1.0, 0, 0], [1, 1, 0], [0, 1, 0]])
    actual, chance = _compute_recall(
        queries, candidates, torch.tensor([[0, 0], [0, 2], [0, 2], [1, 1]])
    )
    assert (actual[1], actual[5]) == (0.5, 1)
    assert (chance[1], chance[5]) == pytest.approx((0.5, 1))


def test_trained_model_retrieves_and_tags(model, captions, image_directory):
    result = cpc.recall(model, captions)
    assert (result.pairs, result.split) == (8, "test")
    tags = cpc.classify(model, image_directory, classes=[*TEXTURES], templates=["some {}"], top=2)
    best, second = tags.predictions[::2], tags.predictions[1::2]
    assert np.mean([tag.id.startswith(tag.label) for tag in best]) > 0.6
    tested = [tag.id.startswith(tag.label) for tag in best if tag.id.endswith(("/0", "/1"))]
    assert (result.recall["path"][1], result.chance["path"][1]) == (np.mean(tested), 0.25)
    assert all(a.probability >= b.probability for a, b in zip(best, second, strict=True))
    (match,) = cpc.search(model, captions, "some rows", top=1).matches
    assert "/rows/" in match.source
    assert cpc.search(model, captions, match.source, top=1).matches[0].text == "some rows"
    assert "/rows/" in cpc.search(model, image_directory, match.source, top=1).matches[0].source


def test_classes_accept_string_and_query_is_not_taken_for_directory(
    model, image_directory, monkeypatch
):
    expected = cpc.classify(
        model, image_directory, classes=["rows", "rings"], templates=["some {}"]
    )
    assert (
        cpc.classify(model, image_directory, classes="rows, rings", templates="some {}") == expected
    )
    monkeypatch.chdir(image_directory)
    assert [match.query for match in cpc.search(model, ".", "rows", top=1).matches] == ["rows"]
    assert len(cpc.search(model, ".", "rows/", top=1).matches) > 1


def test_each_tower_extracts_into_joint_space(model, captions, tmp_path, capsys):
    command = ["extract", str(model.folder), str(captions), "--out"]
    assert main([*command, str(tmp_path / "none")]) == 1
    assert "path or caption" in capsys.readouterr().err
    for column in model.columns:
        assert main([*command, str(tmp_path / column), "--tower", column.upper()]) == 0
        assert np.load(tmp_path / column / "pooled.npy").shape == (48, 16)
    texts = cpc.Text(read_rows(captions)[0]["caption"])
    expected = model.tower("caption").encode(texts).values[0]
    np.testing.assert_allclose(np.load(tmp_path / "caption/pooled.npy")[0], expected, atol=1e-5)
    assert "path to caption, at 10" in cpc.report(model).read_text()


def test_resume_is_exact_and_ignores_test_rows(captions, tmp_path):
    lines = [row.replace("some", "other") if ",test" in row else row for row in captions.open()]
    (tmp_path / "other.csv").write_text("".join(lines))
    train_pairs(captions, tmp_path / "resumed", steps=3)
    resumed = train_pairs(captions, tmp_path / "resumed", steps=6)
    assert resumed.digest() == train_pairs(tmp_path / "other.csv", tmp_path / "b", steps=6).digest()


def test_frozen_tower_from_run_is_unchanged_and_not_run_in_steps(
    run, corpus, tmp_path, monkeypatch
):
    manifest_rows = read_rows(corpus / "manifest.csv")
    rows = [f"{corpus / row['path']};{row['speaker']}" for row in manifest_rows]
    (tmp_path / "pairs.csv").write_text("\n".join(["Who speaks", "", "Clip;Said By", *rows]))
    calls = []
    original_step = Trainer.train_step

    def step_and_count_calls(trainer, *arguments):
        hook = trainer.network.tower.encoder.register_forward_hook(lambda *_: calls.append(1))
        with hook:
            return original_step(trainer, *arguments)

    monkeypatch.setattr(Trainer, "train_step", step_and_count_calls)
    settings = {"clip.from": run, "clip.frozen": True, "said-by.encoder.width": 16}
    model = cpc.train("pairs", tmp_path / "pairs.csv", tmp_path / "o", steps=3, settings=settings)
    assert not calls
    expected = cpc.load(run).network.tower.get_components()
    actual = model.tower("clip").network.tower.get_components()
    torch.testing.assert_close([m.state_dict() for m in actual], [m.state_dict() for m in expected])
    assert cpc.recall(model, tmp_path / "pairs.csv").pairs == 20


@pytest.mark.parametrize(
    ("content", "options", "message"),
    [
        ("a,b,c\nx,y,z", {}, "name the two columns"),
        ("a,b\nx,y", {"columns": ["a", "d"]}, "has no column d"),
        ("a,b\npairs.csv,y", {}, "could be text or timeseries"),
        ("a,b\nx,y", {"settings": {"a.frozen": True}}, "needs pretrained weights"),
        ("a,b\nx,y", {"settings": {"c.frozen": True}}, "starts with one of a, b"),
        ("a,b\nx.png,y", {"preset": "cdtom", "settings": {"b.from": None}}, "cannot read both"),
    ],
)
def test_train_rejects_ambiguous_manifest_or_invalid_settings(tmp_path, content, options, message):
    (tmp_path / "pairs.csv").write_text(content)
    with pytest.raises(cpc.CPCError, match=message):
        cpc.train("pairs", tmp_path / "pairs.csv", tmp_path / "run", steps=1, **options)


def test_column_order_does_not_change_model(tmp_path):
    rows = [(f"post {n}", "ab"[n % 2]) for n in range(6)]
    for name, lines in {"one": rows, "other": [row[::-1] for row in rows]}.items():
        header = "post,topic" if name == "one" else "topic,post"
        (tmp_path / f"{name}.csv").write_text("\n".join([header, *map(",".join, lines)]))
        model = cpc.train("pairs", tmp_path / f"{name}.csv", tmp_path / name, steps=0)
        assert model.columns == ["post", "topic"]
        assert cpc.search(model, tmp_path / f"{name}.csv", "a").matches[0].text.startswith("post")


def test_search_ignores_stray_text_file_in_image_directory(model, image_directory, tmp_path):
    directory = shutil.copytree(image_directory / "rows", tmp_path / "photos")
    (directory / "LICENSE.txt").write_text("Some rights reserved.")
    assert cpc.search(model, directory, directory / "1.png").matches[0].id == "1"


@pytest.mark.parametrize("preset", ["clip", "cdtom", "wclip"])
def test_speech_towers_keep_the_augmentations_that_saved_runs_have(preset, corpus, tmp_path):
    first, second = sorted(corpus.rglob("*.wav"))[:2]
    (tmp_path / "pairs.csv").write_text(f"query,answer\n{first},{second}\n{second},{first}\n")
    split, _ = split_pairs(decode_pairs(tmp_path / "pairs.csv", ["query", "answer"], preset, {}))
    for tower in split.config.towers:
        assert list(tower.augment) == ["warp", "gain", "low_pass"]
        assert tower.augment["warp"].amount == 0.1
