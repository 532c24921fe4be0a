"""timm and transformers networks as runs, as encoders and as exports, from local checkpoints."""

import json
import shutil

import numpy as np
import pytest
import timm
import torch
import transformers

import cpc
from cpc.cli.main import main
from cpc_plugins.image.backbone import ImageBackboneSettings

SIZE = 32
MEAN, STD = [0.4, 0.5, 0.6], [0.2, 0.3, 0.25]
IMAGES = torch.rand(2, 3, SIZE, SIZE, generator=torch.Generator().manual_seed(0))
SCALED = (IMAGES - torch.tensor(MEAN)[:, None, None]) / torch.tensor(STD)[:, None, None]
TRANSFORMER = {"hidden_size": 8, "num_hidden_layers": 2, "num_attention_heads": 2}
TRANSFORMER |= {"image_size": SIZE, "patch_size": 8}
SMALL = {"training.batch_size": 4, "training.warmup_steps": 0}


def save_timm(directory, name="test_resnet", **model_args):
    network = timm.create_model(name, **model_args)
    network(torch.randn(4, 3, SIZE, SIZE) + 1)  # Batch norm gets statistics of its own.
    preprocessing = {"input_size": (3, SIZE, SIZE), "mean": MEAN, "std": STD}
    options = {"safe_serialization": True, "data_config": preprocessing, "model_args": model_args}
    timm.models._hub.save_for_hf(network, directory, **options)
    return network.eval()


def save_transformers(directory, model_type, **settings):
    config = transformers.AutoConfig.for_model(model_type, **settings)
    network = transformers.AutoModelForImageClassification.from_config(config).eval()
    network.save_pretrained(directory)
    preprocessing = {"size": {"shortest_edge": 40}, "crop_size": {"height": SIZE, "width": SIZE}}
    preprocessing |= {"image_mean": MEAN, "image_std": STD}
    (directory / "preprocessor_config.json").write_text(json.dumps(preprocessing))
    return network


def encode_images(model, **options):
    return np.concatenate([each.values for each in model.encode_batch([IMAGES], **options)])


def assert_close(actual, expected):
    np.testing.assert_allclose(actual, expected.detach(), atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize(
    ("name", "model_args"),
    [("test_resnet", {}), ("test_convnext", {}), ("test_vit", {"img_size": SIZE, "depth": 1})],
)
def test_timm_checkpoint_opens_as_a_run(name, model_args, tmp_path):
    network = save_timm(tmp_path, name, **model_args)
    model = cpc.load(tmp_path)
    expected = network.forward_head(network.forward_features(SCALED), pre_logits=True)
    assert_close(encode_images(model), expected)
    first_stage = network.forward_intermediates(SCALED, intermediates_only=True)[0]
    assert_close(encode_images(model, layer="encoder.1"), first_stage.mean((2, 3)))
    assert abs(encode_images(model.untrained()) - expected.detach().numpy()).max() > 0.01
    backbone = model.backbone()
    expected_shape = 1, backbone.out_channels, 64 // backbone.stride, 96 // backbone.stride
    assert backbone(torch.rand(1, 3, 64, 96)).shape == expected_shape


@pytest.mark.parametrize(
    ("model_type", "settings"),
    [
        ("vit", TRANSFORMER | {"intermediate_size": 8}),
        ("resnet", {"embedding_size": 8, "hidden_sizes": [8, 16], "depths": [1, 1]}),
    ],
)
def test_transformers_checkpoint_round_trip(model_type, settings, image_directory, tmp_path):
    network = save_transformers(tmp_path / "source", model_type, **settings)
    model = cpc.load(tmp_path / "source")
    assert model.digest() == cpc.load(tmp_path / "source").digest()
    logits = network.classifier(torch.from_numpy(encode_images(model)))
    assert_close(logits.detach(), network(SCALED).logits)
    options = {"init": model, "steps": 1, "settings": SMALL}
    trained = cpc.train("image", image_directory, tmp_path / "run", preset="simclr", **options)
    cpc.export(trained, tmp_path / "export", format="transformers")
    _, info = transformers.AutoModel.from_pretrained(tmp_path / "export", output_loading_info=True)
    assert not info["missing_keys"]
    np.testing.assert_array_equal(
        encode_images(cpc.load(tmp_path / "export")), encode_images(trained)
    )
    with pytest.raises(cpc.CPCError, match="use `format='transformers'`"):
        cpc.export(trained, tmp_path / "other", format="timm")


@pytest.mark.parametrize("preset", ["default", "moco"])
def test_init_trains_slowly_and_exports_to_timm(preset, image_directory, tmp_path):
    source = save_timm(tmp_path / "source")
    options = {"init": tmp_path / "source", "preset": preset, "steps": 2, "settings": SMALL}
    cpc.train("image", image_directory, tmp_path / "run", **options)
    shutil.rmtree(tmp_path / "source")
    for _ in range(2):  # An earlier export is replaced.
        assert main(["export", f"{tmp_path}/run", "--format=timm", f"--out={tmp_path}/out"]) == 0
    exported = timm.create_model(f"local-dir:{tmp_path}/out", pretrained=True).eval()
    assert exported.pretrained_cfg["mean"] == pytest.approx(MEAN)
    assert 0 < (exported.conv1[0].weight - source.conv1[0].weight).abs().max() < 1e-4
    assert torch.equal(exported.bn1.running_mean, source.bn1.running_mean)
    model = cpc.load(tmp_path / "run")
    assert_close(model.backbone()(IMAGES).detach(), exported.forward_features(SCALED))
    if preset == "moco":
        momentum_network = model.network.objective.slow_tower.encoder.backbone.network
        assert torch.equal(momentum_network.bn1.running_mean, source.bn1.running_mean)
    timm.create_model(f"local-dir:{tmp_path}/out", pretrained=True, num_classes=3)
    with pytest.raises(cpc.CPCError, match="this command did not make it"):
        cpc.export(model, tmp_path / "run", format="timm")


def test_architecture_without_weights_trains_and_resumes(image_directory, tmp_path):
    settings = SMALL | {"encoder.name": "backbone", "encoder.architecture": "test_efficientnet"}
    settings |= {"input.channels": 1}
    for steps in (1, 2):
        model = cpc.train("image", image_directory, tmp_path, steps=steps, settings=settings)
    assert encode_images(model.untrained()).std(0).mean() > 0.01


@pytest.mark.parametrize(
    ("model_type", "settings", "input_size"),
    [
        ("swin", {"embed_dim": 6, "depths": [1, 1], "num_heads": [1, 2], "image_size": 56}, 56),
        ("convnext", {"hidden_sizes": [8] * 4, "depths": [1] * 4}, 32),
        ("vit_mae", TRANSFORMER | {"intermediate_size": 8}, 24),
    ],
)
def test_patch_is_resized_for_the_network(model_type, settings, input_size):
    architecture = json.dumps({"model_type": model_type} | settings)
    encoder = ImageBackboneSettings(architecture=architecture, patch=22).build(3)
    assert encoder.round_input_size(22) == input_size
    patches = IMAGES[..., :22, :22]
    assert torch.equal(encoder.feature_map(patches), encoder.feature_map(patches))


def test_invalid_backbone_requests_are_rejected(image_directory, tmp_path):
    save_timm(source := tmp_path / "source")
    settings = {"encoder.name": "backbone", "encoder.architecture": "resnet19"}
    with pytest.raises(cpc.CPCError, match=r"`encoder.architecture='resnet19'` must be one of"):
        cpc.train("image", image_directory, tmp_path / "run", settings=settings)
    with pytest.raises(cpc.CPCError, match=r"settings that change encoder.architecture"):
        cpc.train("image", image_directory, tmp_path / "run", init=source, settings=settings)
    with pytest.raises(cpc.CPCError, match="writes a directory"):
        cpc.export(source, tmp_path / "a.safetensors", format="timm")
    config = json.loads((source / "config.json").read_text())
    config["model_args"] = {"layers": [2, 1, 1, 1]}
    (source / "config.json").write_text(json.dumps(config))
    with pytest.raises(cpc.CPCError, match=r"do not fit its configuration, at layer1\.1"):
        cpc.load(source)


@pytest.mark.parametrize("method", ["forward", "feature_map"])
def test_small_patches_have_float32_gradients_under_autocast(method, tmp_path):
    save_timm(tmp_path)
    encoder = cpc.load(tmp_path, "cpu").network.tower.encoder.requires_grad_()
    patches = torch.rand(8, 3, 12, 12)
    parameters = list(encoder.parameters())
    expected = torch.autograd.grad(getattr(encoder, method)(patches).sum(), parameters)
    with torch.autocast("cpu", torch.bfloat16):
        loss = getattr(encoder, method)(patches).sum()
    torch.testing.assert_close(torch.autograd.grad(loss, parameters), expected)
