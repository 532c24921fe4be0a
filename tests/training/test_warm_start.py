"""Initializing a run from a trained model with `init`."""

import pytest
import torch

import cpc
from support import make_sensor_log, train_series


def test_init_copies_weights_and_settings(corpus, run, tmp_path):
    old = cpc.load(run)
    new = cpc.train("speech", corpus, tmp_path / "new", init=run, steps=0, seed=5)
    for name in ("tower", "objective"):
        torch.testing.assert_close(*(getattr(m.network, name).state_dict() for m in (old, new)))
    assert new.config.encoder == old.config.encoder
    later = cpc.train("speech", corpus, tmp_path / "new", init=run, steps=2, seed=5)
    assert later.digest() != new.digest()
    with pytest.raises(cpc.CPCError, match=r"training\.init was"):
        cpc.train("speech", corpus, tmp_path / "new", init=later, steps=2, seed=5)


def test_init_with_different_objective_gets_new_heads(corpus, run, tmp_path, messages):
    cpc.train(
        "speech", corpus, tmp_path / "new", init=run, steps=1, settings={"objective.steps": 2}
    )
    assert "its heads are new" in messages.text


def test_init_keeps_input_statistics(tmp_path):
    old = train_series(make_sensor_log(), tmp_path / "old")
    rescaled_log = make_sensor_log()
    rescaled_log["flow"] *= 2
    new = cpc.train("timeseries", rescaled_log, tmp_path / "new", init=old, steps=0)
    assert new.config.input == old.config.input


@pytest.mark.parametrize(
    ("modality", "options", "message"),
    [
        ("image", {}, "a model of speech"),
        ("speech", {"preset": "paper"}, "omit `preset='paper'`"),
        ("speech", {"settings": {"input.sample_rate": 8000}}, "keeps its model's rate"),
    ],
)
def test_init_rejects_incompatible_options(corpus, run, tmp_path, modality, options, message):
    with pytest.raises(cpc.CPCError, match=message):
        cpc.train(modality, corpus, tmp_path / "new", init=run, **options)
