"""Speech models from transformers, as small checkpoints with random weights."""

import json
import shutil
from fractions import Fraction

import huggingface_hub
import numpy as np
import pytest
import safetensors.torch
import torch
lazy import transformers

import cpc
from cpc.modality.items import Item
from support import SAMPLE_RATE, generate_noise, read_rows, snapshot_directory, write_audio

WAVEFORM_SIZES = {
    "hidden_size": 8,
    "intermediate_size": 8,
    "num_hidden_layers": 4,
    "num_attention_heads": 2,
    "conv_dim": [4] * 7,
    "conv_bias": True,
    "num_conv_pos_embeddings": 4,
    "num_conv_pos_embedding_groups": 2,
    "initializer_range": 0.3,
}
WHISPER_SIZES = {"d_model": 8, "encoder_layers": 4, "decoder_layers": 1, "init_std": 0.3} | {
    f"{stack}_{name}": 2
    for stack in ("encoder", "decoder")
    for name in ("attention_heads", "ffn_dim")
}
PRE_NORM = {"do_stable_layer_norm": True, "feat_extract_norm": "layer"}


def save_checkpoint(directory, class_name, do_normalize=True, **settings):
    """Save a model with its feature extractor, and return a function for its hidden states."""
    model_class = getattr(transformers, class_name)
    is_whisper = "Whisper" in class_name
    sizes = WHISPER_SIZES | {"max_source_positions": 100} if is_whisper else WAVEFORM_SIZES
    network = model_class(model_class.config_class(**sizes | settings)).eval()
    extractor = transformers.Wav2Vec2FeatureExtractor(do_normalize=do_normalize)
    if is_whisper:
        extractor = transformers.WhisperFeatureExtractor(chunk_length=2)
    network.save_pretrained(directory)
    extractor.save_pretrained(directory)
    encoder = network.get_encoder() if is_whisper else network.base_model

    @torch.no_grad()
    def compute_hidden_states(samples):
        inputs = extractor(samples, sampling_rate=SAMPLE_RATE, return_tensors="pt")
        return torch.cat(encoder(**inputs, output_hidden_states=True).hidden_states).numpy()

    return compute_hidden_states


@pytest.fixture
def checkpoint(tmp_path):
    save_checkpoint(tmp_path / "model", "Wav2Vec2ForCTC")
    return tmp_path / "model"


@pytest.mark.parametrize(
    ("class_name", "settings", "frame_count", "first_time"),
    [
        ("Wav2Vec2ForCTC", {}, 49, 0.0125),
        ("Wav2Vec2ForPreTraining", PRE_NORM, 49, 0.0125),
        ("HubertModel", PRE_NORM | {"do_normalize": False}, 49, 0.0125),
        ("WavLMModel", {}, 49, 0.0125),
        ("WhisperForConditionalGeneration", {}, 50, 0),
    ],
)
def test_every_layer_matches_transformers(tmp_path, class_name, settings, frame_count, first_time):
    samples = generate_noise(1) + 0.05
    expected = save_checkpoint(tmp_path, class_name, **settings)(samples)[:, :frame_count]
    model = cpc.load(tmp_path, "cpu")
    assert model.layers == ["0", "1", "2", "3", "4"]
    for layer, index in [("all", ...), (None, 3), (0, 0), ("2", 2), (4, 4)]:
        features = model.encode(samples, SAMPLE_RATE, layer=layer)
        np.testing.assert_allclose(features.values, expected[index], atol=1e-5)
    np.testing.assert_allclose(features.times, first_time + 0.02 * np.arange(frame_count))


def test_layers_above_the_selected_one_are_not_run(checkpoint):
    model = cpc.load(checkpoint, "cpu")
    calls = []
    for layer in model.network.tower.encoder.network.encoder.layers:
        layer.feed_forward.register_forward_hook(lambda *_: calls.append(1))
    model.encode(generate_noise(0.1), SAMPLE_RATE, layer=2)
    assert len(calls) == 2


@pytest.mark.parametrize("sample_count", [32_000, 32_001, 57_600, 57_601, 90_000])
@pytest.mark.parametrize("class_name", ["HubertModel", "WhisperModel"])
def test_segments_join_without_gap_or_shift(tmp_path, class_name, sample_count):
    """Hidden state 0 is local in time, apart from Whisper's positions, which are zeroed here."""
    settings = PRE_NORM | {"do_normalize": False} if class_name == "HubertModel" else {}
    save_checkpoint(tmp_path, class_name, **settings)
    model = cpc.load(tmp_path, "cpu")
    encoder = model.network.tower.encoder
    samples = generate_noise(sample_count / SAMPLE_RATE)
    if class_name == "HubertModel":
        expected = model.encode(samples, SAMPLE_RATE, layer=0).values
        encoder.segment_length = 32_000
    else:
        network = encoder.network
        network.embed_positions.weight.data.zero_()
        mel = encoder.extractor(samples, max_length=96_000, return_tensors="pt").input_features
        with torch.no_grad():
            gelu = torch.nn.functional.gelu
            expected = gelu(network.conv2(gelu(network.conv1(mel))))[0].T[: -(-sample_count // 320)]
    lengths = []
    preprocess = encoder.preprocess
    encoder.preprocess = lambda segment: lengths.append(len(segment)) or preprocess(segment)
    actual = model.encode(samples, SAMPLE_RATE, layer=0).values
    assert max(lengths) == 32_000
    assert len(actual) == len(expected)
    np.testing.assert_allclose(actual[:-2], expected[:-2], atol=1e-4)


def test_tasks_accept_checkpoint_and_leave_it_unchanged(checkpoint, corpus, tmp_path):
    (checkpoint / "merges.txt").write_text("a b\n")
    before = snapshot_directory(checkpoint)
    manifest, phones = corpus / "manifest.csv", corpus / "phones.csv"
    extraction = cpc.extract(checkpoint, manifest, tmp_path / "features", layer=0)
    row = read_rows(extraction.index)[0]
    assert (row["first_time"], row["period"]) == ("0.0125", "0.02")
    result = cpc.probe(checkpoint, manifest, phones, layer="1")
    assert {"MFCC", "untrained", "trained"} <= result.accuracy.keys()
    cpc.abx(checkpoint, manifest, items=phones)
    cpc.units(checkpoint, manifest, out=tmp_path / "units", k=4)
    assert cpc.search(checkpoint, manifest, row["source"], top=1).matches[0].id == row["id"]
    settings = {"encoder.width": 16, "context.width": 16, "objective.teacher_layer": 2}
    options = {"preset": "distill", "teacher": checkpoint, "steps": 1, "settings": settings}
    student = cpc.train("speech", manifest, tmp_path / "student", **options)
    assert student.config.objective.teacher == cpc.load(checkpoint).digest()
    assert snapshot_directory(checkpoint) == before


def test_short_recording_fails_alone(checkpoint, tmp_path):
    paths = [write_audio(tmp_path / f"{seconds}.wav", seconds) for seconds in (0.024, 0.025)]
    engine = cpc.load(checkpoint).build_engine()
    failure, chunk = engine.encode_items(Item(path.stem, path) for path in paths)
    assert "384 samples; a frame needs 400" in str(failure.error)
    assert chunk.values.shape == (1, 8)


def test_model_is_not_causal_and_refuses_to_stream(checkpoint, tmp_path):
    model = cpc.load(checkpoint)
    assert not model.is_causal
    assert "not causal" in repr(model)
    for call in (lambda: model.stream(SAMPLE_RATE), lambda: cpc.export(model, tmp_path / "a.onnx")):
        with pytest.raises(cpc.CPCError, match="is not causal"):
            call()
    with pytest.raises(cpc.CPCError, match="`layer=5` must be 0, 1, 2, 3, 4 or all"):
        model.encode(generate_noise(1), SAMPLE_RATE, layer=5)


def test_digest_follows_contents_and_is_cached(checkpoint, tmp_path, monkeypatch):
    model = cpc.load(checkpoint)
    digest = model.digest()
    assert cpc.load(shutil.copytree(checkpoint, tmp_path / "copy")).digest() == digest
    assert model.untrained().digest() != digest
    with monkeypatch.context() as patch:
        patch.setattr("cpc.model.external.hash_file", None)
        assert cpc.load(checkpoint).folder == model.folder
    next(model.network.parameters()).detach().add_(1)
    assert model.digest() != digest
    save_checkpoint(checkpoint, "Wav2Vec2ForCTC")
    assert cpc.load(checkpoint).digest() != digest


def test_hub_model_with_pickled_weights(checkpoint, tmp_path, monkeypatch):
    samples = generate_noise(0.1)
    expected = cpc.load(checkpoint).encode(samples, SAMPLE_RATE).values
    tensors = safetensors.torch.load((checkpoint / "model.safetensors").read_bytes())
    (checkpoint / "model.safetensors").unlink()
    torch.save(tensors, checkpoint / "pytorch_model.bin")
    (checkpoint / "modeling.py").touch()
    (snapshot := tmp_path / "0a1b").mkdir()

    def download_snapshot(repository, *, revision, allow_patterns, max_workers):
        for path in (path for pattern in allow_patterns for path in checkpoint.glob(pattern)):
            shutil.copy(path, snapshot)
        return snapshot

    monkeypatch.setattr(huggingface_hub, "snapshot_download", download_snapshot)
    actual = cpc.load("hf://lab/model").encode(samples, SAMPLE_RATE).values
    np.testing.assert_array_equal(actual, expected)
    assert not (snapshot / "modeling.py").exists()
    torch.save(tensors | {"extra": Fraction(1)}, checkpoint / "pytorch_model.bin")
    with pytest.raises(cpc.CPCError, match="objects other than tensors"):
        cpc.load(checkpoint)


@pytest.mark.parametrize(
    ("overrides", "reason"),
    [
        ({"model_type": "bert"}, "is a 'bert' model.*hubert, wav2vec2, wavlm, whisper"),
        ({"auto_map": {"AutoModel": "custom.Model"}}, "auto_map needs code"),
        ({"num_hidden_layers": 5}, "do not fit its configuration, at encoder.layers.4"),
        ({"intermediate_size": 16}, "do not fit its configuration, at encoder.layers.0"),
    ],
)
def test_invalid_checkpoint_is_rejected(checkpoint, overrides, reason):
    path = checkpoint / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | overrides))
    with pytest.raises(cpc.CPCError, match=reason):
        cpc.load(checkpoint)
