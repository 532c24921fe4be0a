"""Tests of SimCLR, MoCo and BYOL against loops over their views."""

import copy

import numpy as np
import PIL.Image
import pytest
import torch
from torch.nn import functional as F

import cpc
from cpc.config.presets import build_config
from cpc.model.network import PretrainingModule
from cpc.nn.base import Span
from cpc.nn.transforms import build_resize_matrix, crop_grids, crop_sequences
from cpc.objectives.base import compute_mean_context
from cpc.training.metrics import read_metric_history
from cpc.training.trainer import Trainer
from support import (
    SMALL_VIEWS,
    make_image_batch,
    make_random_batch,
    make_sensor_log,
    train_images,
    train_series,
)

PRESETS = "simclr", "moco", "byol"


def build_network_and_views(preset, **settings):
    overrides = {f"objective.{key}": value for key, value in settings.items()}
    network = PretrainingModule.create_initialized(
        build_config("image", preset, {"input.size": 32} | overrides)
    )
    views = network.objective.crop_views(network.tower, make_image_batch(3, 32))
    return network, network.objective, views


def compute_cross_entropy(anchor, positive, negatives, temperature=0.2):
    cosines = torch.stack([F.cosine_similarity(anchor, x, 0) for x in [positive, *negatives]])
    return -(cosines / temperature).log_softmax(0)[0]


def assert_same_loss_and_gradients(network, actual, losses):
    parameters = [parameter for parameter in network.parameters() if parameter.requires_grad]
    expected = torch.stack(losses).mean()
    torch.testing.assert_close(actual, expected)
    gradients = (torch.autograd.grad(loss, parameters) for loss in (actual, expected))
    torch.testing.assert_close(*gradients, atol=1e-4, rtol=1e-3)


def test_simclr_matches_reference():
    network, objective, views = build_network_and_views("simclr")
    z = objective.projector(compute_mean_context(network.tower, views))
    negatives = [[z[j] for j in range(6) if j // 2 != i // 2] for i in range(6)]
    losses = [compute_cross_entropy(z[i], z[i ^ 1], negatives[i]) for i in range(6)]
    torch.testing.assert_close(cpc.ViewLoss()(z[::2], z[1::2]), torch.stack(losses).mean())
    assert_same_loss_and_gradients(
        network, objective.compute_logits(network.tower, views, ()).compute_mean_loss(), losses
    )


def test_moco_uses_queued_keys_except_those_of_same_image():
    network, objective, views = build_network_and_views("moco", queue=8)
    earlier = objective.crop_views(network.tower, make_image_batch(3, 32))
    objective.compute_logits(network.tower, earlier, ())
    queued = objective.keys[:6].clone()
    queries, keys = objective.encode_queries_and_keys(network.tower, views, ())
    negatives = [
        [k[j] for k in (keys, queued) for j in range(6) if j // 2 != i // 2] for i in range(6)
    ]
    losses = [compute_cross_entropy(queries[i], keys[i ^ 1], negatives[i]) for i in range(6)]
    assert_same_loss_and_gradients(
        network, objective.compute_logits(network.tower, views, ()).compute_mean_loss(), losses
    )
    torch.testing.assert_close(objective.keys, torch.cat([keys, queued[:2]]))


def test_byol_matches_reference():
    network, objective, views = build_network_and_views("byol")
    projections, keys = objective.encode_queries_and_keys(network.tower, views, ())
    predictions = objective.predictor(projections)
    losses = [
        (predictions[i] / predictions[i].norm() - keys[i ^ 1]).square().sum() for i in range(6)
    ]
    assert_same_loss_and_gradients(
        network, objective.compute_logits(network.tower, views, ()).compute_mean_loss(), losses
    )


def test_ema_starts_as_copy_and_then_decays():
    network, objective, _ = build_network_and_views("byol", momentum=0.9)
    online, averaged = (next(tower.parameters()) for tower in (network.tower, objective.slow_tower))
    online.data += 1
    objective.before_step(network.tower, 0)
    assert torch.equal(averaged, online)
    before = copy.deepcopy(averaged)
    online.data += 1
    objective.before_step(network.tower, 100)
    torch.testing.assert_close(averaged, before + 0.1)


@pytest.mark.parametrize(("box", "output_size"), [((8, 4, 24, 28), 6), ((8, 8, 16, 16), 16)])
def test_resize_matrix_matches_pillow(box, output_size):
    image = torch.rand(32, 32)
    row_matrix, column_matrix = (
        build_resize_matrix(torch.tensor([a / 32]), torch.tensor([(b - a) / 32]), 32, output_size)[
            0
        ]
        for a, b in (box[1::2], box[::2])
    )
    expected = PIL.Image.fromarray(image.numpy()).resize(
        (output_size, output_size), PIL.Image.BILINEAR, box
    )
    np.testing.assert_allclose(row_matrix @ image @ column_matrix.T, expected, atol=1e-5)


def test_crop_grids_covers_requested_area_range():
    coordinates = torch.cartesian_prod(*[torch.arange(64.0)] * 2).view(1, 64, 64, 2) / 64
    crops = crop_grids(coordinates.expand(200, -1, -1, -1), 32, (0.2, 0.4))
    areas = ((crops[:, -2, -2] - crops[:, 1, 1]) * 32 / 29).prod(1)
    assert (areas.min().item(), areas.max().item()) == pytest.approx((0.2, 0.4), abs=0.02)


def test_crop_sequences_selects_complete_unpadded_frames():
    span = Span(5, 2)
    lengths = torch.tensor([20, 6, 1] * 50)
    samples = torch.arange(float(span.count_inputs(20))).expand(150, -1)[..., None]
    crops, cropped_lengths = crop_sequences(samples, lengths, span, (0.5, 0.5))
    first = crops[:, 0, 0] / span.hop
    assert cropped_lengths.tolist() == [10, 3, 1] * 50
    assert [{*first[n::3].tolist()} for n in range(3)] == [{*range(11)}, {0, 1, 2, 3}, {0}]
    assert (crops.diff(dim=1) == 1).all()


@pytest.mark.parametrize("preset", PRESETS)
def test_resume_is_exact_and_features_are_batch_independent(preset, tmp_path):
    data = [make_sensor_log(seed=seed) for seed in range(3)]
    train_series(data, tmp_path / "resumed", SMALL_VIEWS, 6, preset=preset)
    models = [
        train_series(data, tmp_path / name, SMALL_VIEWS, 12, preset=preset)
        for name in ("resumed", "direct")
    ]
    assert len({(model.folder / "model.safetensors").read_bytes() for model in models}) == 1
    assert models[0].digest() != models[0].untrained().digest()
    alone = models[0].encode(data[0])
    batched = cpc.load(tmp_path / "direct").encode_batch(data)[0]
    np.testing.assert_allclose(alone.values, batched.values, atol=1e-5)


def test_singular_values_are_logged_and_reported(image_directory, tmp_path):
    settings = {"training.batch_size": 8, "objective.projection": 3}
    model = cpc.train(
        "image", image_directory, tmp_path, preset="simclr", steps=2, settings=settings
    )
    logs = read_metric_history(tmp_path / "tensorboard")
    values = np.array(logs.spectra["projection"][2])
    assert len(values) == 3
    assert values.tolist() == sorted(values, reverse=True)
    rank = np.exp(-(values / values.sum() * np.log(values / values.sum())).sum())
    assert logs.curves["valid/effective_rank/projection"][2] == pytest.approx(rank, rel=1e-4)
    assert "<h2>Spectrum</h2>" in cpc.report(model).read_text()


def test_two_view_objectives_reject_batch_size_1(tmp_path):
    with pytest.raises(cpc.CPCError, match=r"simclr.* 2 "):
        train_series(make_sensor_log(), tmp_path, {"training.batch_size": 1}, preset="simclr")


@pytest.mark.parametrize("preset", PRESETS)
def test_missing_views_do_not_contribute_to_loss(preset):
    network = PretrainingModule.create_initialized(
        build_config("timeseries", preset, {"objective.crop": (1, 1)})
    ).eval()
    batch = make_random_batch(network, 4, 16)
    batch.samples[2:] = torch.nan
    total, count = network(batch, [])
    expected, _ = network(batch.map_tensors(lambda x: x[:2]), [])
    assert count == 4
    torch.testing.assert_close(total, expected)


@pytest.mark.parametrize("preset", PRESETS)
def test_collapse_stops_training(preset, tmp_path, monkeypatch):
    step = Trainer.train_step

    def step_and_collapse(trainer, *arguments):
        loss = step(trainer, *arguments)
        for parameter in trainer.network.tower.encoder.parameters():
            parameter.data.fill_(0 if parameter.ndim > 1 else 1)
        return loss

    monkeypatch.setattr(Trainer, "train_step", step_and_collapse)
    with pytest.raises(cpc.TrainingError, match="collapsed"):
        train_series(make_sensor_log(3000), tmp_path, SMALL_VIEWS, 4, preset=preset)


def test_warm_start_from_cpc_uses_view_settings_of_preset(image_directory, tmp_path):
    first = train_images(image_directory, tmp_path / "first", 0)
    actual = cpc.train(
        "image", image_directory, tmp_path / "next", init=first, preset="moco", steps=0
    )
    assert actual.config.objective == build_config("image", "moco").objective
    assert actual.config.encoder == first.config.encoder
