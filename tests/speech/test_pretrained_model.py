"""The models that the wheel ships."""

from pathlib import Path

import numpy as np
import pytest

import cpc
import cpc_plugins.speech
from support import SAMPLE_RATE, generate_noise, train_tiny

NAME = "pretrained:speech"
each_model = pytest.mark.parametrize("name", [NAME, "pretrained:speech-cpc"])


@each_model
def test_size_and_look_ahead_are_within_their_limits(name):
    directory = Path(cpc_plugins.speech.__file__).parent / name.replace(":", "/")
    assert sum(path.stat().st_size for path in directory.iterdir()) <= 12e6
    assert cpc.load(name).network.tower.geometry.look_ahead <= 0.1 * SAMPLE_RATE


@each_model
def test_stream_equals_encode(name):
    model = cpc.load(name)
    samples = generate_noise(0.6)
    stream = model.stream(SAMPLE_RATE)
    chunks = [*map(stream.push, np.split(samples, 30)), stream.flush()]
    actual = np.concatenate([chunk.values for chunk in chunks])
    np.testing.assert_allclose(
        actual, model.encode(samples, SAMPLE_RATE).values, rtol=1e-3, atol=1e-3
    )


@each_model
def test_features_separate_synthetic_phones(name, corpus):
    accuracy = cpc.probe(name, corpus, corpus / "phones.csv", rivals=False).accuracy
    assert accuracy["trained"].value > accuracy["majority"].value + 0.3


def test_training_from_scratch_on_little_data_suggests_it(corpus, tmp_path, messages):
    cpc.train("speech", corpus, tmp_path / "adapted", init=NAME, steps=0)
    assert "likely better" not in messages.text
    train_tiny(corpus, tmp_path / "new", steps=0)
    assert f"`init='{NAME}'` is likely better" in messages.text
