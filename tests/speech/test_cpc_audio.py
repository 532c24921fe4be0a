"""Import and export, compared with CPC_audio's model reimplemented with padded convolutions."""

import json
import os

import numpy as np
import pytest
import soundfile
import torch
from torch import nn
from torch.nn import functional as F

import cpc
from cpc.cli.main import main
from cpc.kit import build_config
from cpc_plugins.speech.cpc_audio.arguments import CPCAudioArguments
from support import SAMPLE_RATE, build_untrained_model, generate_noise, snapshot_directory

LAYERS = (10, 5, 3), (8, 4, 2), (4, 2, 1), (4, 2, 1), (4, 2, 1)
SMALL = {"hiddenEncoder": 8, "hiddenGar": 6, "arMode": "GRU", "rnnMode": "linear", "nPredicts": 3}


def build_rnn(config):
    sizes = config["hiddenEncoder"], config["hiddenGar"], config.get("nLevelsGRU", 1)
    return getattr(nn, config.get("arMode", "LSTM"))(*sizes)


def generate_state_dict(config):
    width = config["hiddenEncoder"]
    weights = build_rnn(config).state_dict(prefix="gAR.baseNet.")
    for index, (kernel, _, _) in enumerate(LAYERS):
        conv = nn.Conv1d(width if index else 1, width, kernel)
        weights |= conv.state_dict(prefix=f"gEncoder.conv{index}.")
        weights[f"gEncoder.batchNorm{index}.weight"] = 1 + 0.2 * torch.randn(1, width, 1)
        weights[f"gEncoder.batchNorm{index}.bias"] = 0.2 * torch.randn(1, width, 1)
    return weights


@torch.no_grad()
def assert_same_features(model, config, weights, samples):
    audio = generate_noise(samples / SAMPLE_RATE)
    x = torch.from_numpy(audio)[None, None]
    for index, (_, stride, padding) in enumerate(LAYERS):
        conv, norm = f"gEncoder.conv{index}", f"gEncoder.batchNorm{index}"
        x = F.conv1d(x, weights[f"{conv}.weight"], weights[f"{conv}.bias"], stride, padding)
        x = (x - x.mean(1, keepdim=True)) / (x.var(1, correction=1, keepdim=True) + 1e-5).sqrt()
        x = (x * weights[f"{norm}.weight"] + weights[f"{norm}.bias"]).relu()
    rnn = build_rnn(config)
    rnn.load_state_dict({name: weights[f"gAR.baseNet.{name}"] for name in rnn.state_dict()})
    for layer, expected in {"latent": x[0].T, "context": rnn(x[0].T)[0]}.items():
        actual = model.encode(audio, SAMPLE_RATE, layer=layer).values
        np.testing.assert_allclose(actual, expected[: samples // 160], atol=3e-5)


def write_hub_checkpoint(path, config, weights, zipped=False):
    torch.save({"config": config, "weights": weights}, path, _use_new_zipfile_serialization=zipped)
    return path


@pytest.mark.parametrize(("width", "zipped"), [(8, True), (80, False)])
def test_imported_hub_checkpoint_matches_reference_at_every_frame(width, zipped, tmp_path):
    config = {"hiddenEncoder": width, "hiddenGar": 6, "rnnMode": "linear"}
    weights = generate_state_dict(config)
    cpc.import_checkpoint(
        write_hub_checkpoint(tmp_path / "a.pt", config, weights, zipped), tmp_path / "run"
    )
    model = cpc.load(tmp_path / "run")
    for samples in (160, 800, 803, 804, 819, 839, 879, 959):
        assert_same_features(model, config, weights, samples)


def test_import_reads_last_epoch_and_predictors_from_directory(tmp_path):
    config, matrices = SMALL | {"nLevelsGRU": 2}, torch.randn(3, 8, 6)
    criterion = {f"wPrediction.predictors.{k}.weight": w for k, w in enumerate(matrices)}
    for epoch in (9, 10):
        weights = generate_state_dict(config)
        saved = {
            "gEncoder": weights,
            "cpcCriterion": criterion,
            "best": generate_state_dict(config),
        }
        torch.save(saved, tmp_path / f"checkpoint_{epoch}.pt")
    with pytest.raises(cpc.CPCError, match=r"needs its run's checkpoint_args\.json"):
        cpc.import_checkpoint(tmp_path, tmp_path / "run")
    (tmp_path / "checkpoint_args.json").write_text(json.dumps(config))
    argv = ["import", str(tmp_path), "--out", str(tmp_path / "run")]
    assert main(argv) == 0
    before, model = snapshot_directory(tmp_path / "run"), cpc.load(tmp_path / "run", "cpu")
    assert main(argv) == 1
    assert snapshot_directory(tmp_path / "run") == before
    assert_same_features(model, config, weights, 1000)
    heads, context, latent = model.network.objective.heads, torch.randn(6), torch.randn(8)
    scores = heads.predictor(context[None, None])[0, 0] @ heads.project_targets(latent)
    torch.testing.assert_close(scores, (matrices @ context * latent).mean(1))

    soundfile.write(tmp_path / "a.wav", generate_noise(3), SAMPLE_RATE)
    options = {"steps": 1, "settings": {"training.batch_size": 2}, "init": tmp_path / "run"}
    trained = cpc.train("speech", tmp_path / "a.wav", tmp_path / "on", **options)
    old, new = (one.encode(tmp_path / "a.wav").values for one in (model, trained))
    assert 0 < np.abs(new - old).max() < 0.01


def apply_transformer_layer(x, state, head_count=8):
    """Apply a post-norm layer with relative position keys to `(time, width)`, frame by frame."""

    def get_parameters(name):
        return state[f"{name}.weight"], state[f"{name}.bias"]

    q, k, v = (
        F.linear(x, state[f"multihead.W{n}.weight"]).unflatten(1, (head_count, -1)) for n in "qkv"
    )
    attended = []
    for time in range(len(x)):
        keys = k[: time + 1] + state["multihead.Att.Krelpos"].T[-time - 1 :, None]
        weights = ((keys * q[time]).sum(-1) / q.shape[-1] ** 0.5).softmax(0)
        attended.append((weights[..., None] * v[: time + 1]).sum(0).flatten())
    x = x + F.linear(torch.stack(attended), state["multihead.Wo.weight"])
    x = F.layer_norm(x, x.shape[1:], *get_parameters("ln_multihead"))
    hidden = F.linear(x, *get_parameters("ffnetwork.lin1")).relu()
    x = x + F.linear(hidden, *get_parameters("ffnetwork.lin2"))
    return F.layer_norm(x, x.shape[1:], *get_parameters("ln_ffnetwork"))


def test_import_reads_transformer_predictors(tmp_path, messages):
    config = {"hiddenEncoder": 16, "hiddenGar": 16, "nPredicts": 1, "sizeWindow": 1600}
    shapes = {f"multihead.W{name}.weight": (16, 16) for name in "qkvo"}
    shapes |= {"multihead.Att.Krelpos": (2, 9), "multihead.Att.mask": (1, 9, 9)}
    modules = {"ln_multihead": (16,), "ln_ffnetwork": (16,)}
    modules |= {"ffnetwork.lin1": (2048, 16), "ffnetwork.lin2": (16, 2048)}
    for name, shape in modules.items():
        shapes |= {f"{name}.weight": shape, f"{name}.bias": shape[:1]}
    state = {name: torch.randn(shape) / shape[-1] ** 0.5 for name, shape in shapes.items()}
    criterion = {f"wPrediction.predictors.0.0.{name}": value for name, value in state.items()}
    (tmp_path / "checkpoint_args.json").write_text(json.dumps(config))
    saved = {"gEncoder": generate_state_dict(config), "cpcCriterion": criterion}
    torch.save(saved, tmp_path / "checkpoint_0.pt")
    predictor = cpc.import_checkpoint(tmp_path, tmp_path / "run").network.objective.heads.predictor
    contexts = torch.randn(1, 9, 16, device=next(predictor.parameters()).device)
    expected = apply_transformer_layer(contexts[0].cpu(), state)
    torch.testing.assert_close(predictor.eval()(contexts)[0, :, 0].cpu(), expected)
    assert 1e-3 < (predictor.train()(contexts)[0, :, 0].cpu() - expected).abs().mean() < 0.1

    criterion["extra"] = torch.ones(1)
    torch.save(saved, tmp_path / "checkpoint_0.pt")
    cpc.import_checkpoint(tmp_path, tmp_path / "fork")
    assert "predictors are not imported: it has 1 unexpected key" in messages.text


def test_default_arguments_give_objective_of_modified_preset():
    assert CPCAudioArguments().to_config().objective == build_config("speech", "modified").objective


@pytest.mark.parametrize(
    ("settings", "overrides", "message"),
    [
        ({"arMode": "transformer"}, {}, "arMode is 'transformer', and cpc supports only 'GRU'"),
        ({"normMode": "batchNorm"}, {}, "normMode is 'batchNorm'"),
        ({"encoder_type": "mfcc"}, {}, "encoder_type is 'mfcc'"),
        ({"cpc_mode": "reverse"}, {}, "cpc_mode is 'reverse'"),
        ({"nLevelsGRU": 2}, {}, "4 missing keys, such as gAR.baseNet.bias_hh_l1"),
        ({"arMode": "LSTM"}, {}, r"has shape \[18, 8\], but its arguments imply \[24, 8\]"),
        ({}, {"extra": torch.ones(1)}, "1 unexpected key, such as extra"),
        ({}, {"gEncoder.conv0.bias": torch.full([8], torch.nan)}, "contains NaN"),
        ({}, {"gEncoder.conv0.bias": 1.0}, "other than named tensors"),
    ],
)
def test_import_rejects_unsupported_checkpoint(settings, overrides, message, tmp_path):
    path = write_hub_checkpoint(
        tmp_path / "a.pt", SMALL | settings, generate_state_dict(SMALL) | overrides
    )
    with pytest.raises(cpc.CPCError, match=message):
        cpc.import_checkpoint(path, tmp_path / "run")
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize("zipped", [False, True])
def test_import_rejects_pickled_code_and_truncated_file(zipped, tmp_path):
    class CreatesDirectory:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "side_effect"),)

    weights = generate_state_dict(SMALL)
    code = write_hub_checkpoint(
        tmp_path / "code.pt", SMALL | {"note": CreatesDirectory()}, weights, zipped
    )
    truncated = write_hub_checkpoint(tmp_path / "truncated.pt", SMALL, weights, zipped)
    truncated.write_bytes(truncated.read_bytes()[:-8])
    for path in (code, truncated):
        with pytest.raises(cpc.CPCError, match="is corrupt"):
            cpc.import_checkpoint(path, tmp_path / "run")
    assert not (tmp_path / "side_effect").exists()


@pytest.mark.parametrize("preset", ["reference", "paper", "modified"])
def test_waveform_presets_survive_export_and_import(preset, tmp_path):
    model = build_untrained_model(
        preset, {"encoder.width": 16, "context.width": 8, "objective.steps": 1}
    )
    for weight in model.network.tower.parameters():
        weight.data += 0.1 * torch.randn_like(weight)
    for _ in range(2):  # An export may replace an earlier one.
        path = cpc.export(model, tmp_path / "a.pt", format="cpc-audio")
    saved = torch.load(path, weights_only=True)
    assert saved["weights"].keys() == generate_state_dict(saved["config"]).keys()
    assert_same_features(model, saved["config"], saved["weights"], 1000)
    back = cpc.import_checkpoint(path, tmp_path / "run")
    assert_same_features(back, saved["config"], saved["weights"], 1000)


@pytest.mark.parametrize(
    ("key", "value"),
    [
        ("frontend.name", "log-mel"),
        ("encoder.zero_padding", False),
        ("context.name", "transformer"),
        ("frames.look_ahead", 0.0),
        ("input.sample_rate", 8000),
    ],
)
def test_export_error_names_incompatible_setting(key, value, tmp_path):
    model = build_untrained_model("reference", {"encoder.width": 8, "context.width": 8, key: value})
    with pytest.raises(cpc.CPCError, match=f"its {key} is {value}"):
        cpc.export(model, tmp_path / "a.pt", format="cpc-audio")


def test_export_rejects_pt_suffix_for_onnx(tmp_path):
    with pytest.raises(cpc.CPCError, match="cpc-audio"):
        cpc.export(build_untrained_model("reference", {"encoder.width": 8}), tmp_path / "a.pt")
