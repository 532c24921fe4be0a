import numpy as np
import pytest
import tifffile
import torch
from PIL import Image

import cpc
from cpc.data.cache.builder import cache_items
from cpc.data.corpus.discovery import find_corpus
from cpc.training.prefetch import build_batch_loader
from support import read_rows, train_images

NOISE = np.random.default_rng(0).integers(0, 256, (32, 32, 3), np.uint8)


@pytest.fixture(scope="module")
def model(image_directory, tmp_path_factory):
    return train_images(image_directory, tmp_path_factory.mktemp("run"), steps=3)


def test_positions_give_patch_centers(model):
    changed = NOISE.copy()
    changed[:3, -3:] = 0
    before, after = (model.encode(image, pool="none") for image in (NOISE, changed))
    (row,) = np.flatnonzero(abs(before.values - after.values).max(1) > 1e-4)
    assert before.positions[row].tolist() == [6 / 32, 26 / 32]


def test_encode_gives_same_vector_for_each_source_type(model, tmp_path):
    Image.fromarray(NOISE).save(tmp_path / "a.png")
    channels_first = torch.from_numpy(NOISE).movedim(2, 0) / 255
    sources = [tmp_path / "a.png", Image.fromarray(NOISE), channels_first, np.stack([NOISE] * 2)]
    actual = np.concatenate([features.values for features in model.encode_batch(sources)])
    np.testing.assert_allclose(actual, model.encode(NOISE).values.repeat(5, 0), atol=1e-4)
    with pytest.raises(cpc.ReadError, match="scale them"):
        model.encode(NOISE.astype(float))


def test_extraction_gives_vectors_or_grids(model, image_directory, tmp_path):
    rows = read_rows(cpc.extract(model, image_directory, tmp_path / "vectors").index)
    row = read_rows(cpc.extract(model, image_directory, tmp_path / "grids", pool="none").index)[0]
    assert (row["label"], row["frames"], row["grid"]) == ("checks", "25", "5")
    grid, vectors = (
        np.load(tmp_path / "grids" / row["features"]),
        np.load(tmp_path / "vectors/pooled.npy"),
    )
    assert len(vectors) == len(rows)
    corner = grid.reshape(5, 5, -1)[:2, :2].mean((0, 1))
    np.testing.assert_allclose(vectors[0, : len(corner)], corner, atol=1e-5)
    centers = float(row["first_position"]) + float(row["spacing"]) * np.arange(5)
    np.testing.assert_allclose(model.encode(NOISE, pool="none").positions[:5, 1], centers)


def test_backbone_copies_patch_encoder_and_accepts_any_size(model):
    backbone, image = model.backbone(), torch.from_numpy(NOISE).movedim(2, 0)[None] / 255
    latent = model.encode(NOISE, pool="none", layer="latent").values[0]
    np.testing.assert_allclose(
        backbone(image[..., :12, :12]).mean((0, 2, 3)).detach(), latent, atol=1e-4
    )
    flat = backbone(torch.full((2, 3, 40, 64), 0.3))
    assert flat.shape == (2, backbone.out_channels, 40 // backbone.stride, 64 // backbone.stride)
    torch.testing.assert_close(flat, flat[..., :1, :1].expand_as(flat))  # No edge shows.
    flat.sum().backward()
    assert all(weight.grad is None for weight in model.network.parameters())


def test_probe_beats_chance_and_report_shows_neighbors(model, image_directory):
    accuracy = cpc.probe(model, image_directory, "label").accuracy
    assert {*accuracy} > {"pixels", "untrained", "trained"}
    assert accuracy["trained"].value > 0.35  # Chance is 0.25.
    assert "Nearest neighbo" in cpc.report(model).read_text()
    with pytest.raises(cpc.CPCError, match="in time"):
        cpc.anomalies(model, image_directory)


def test_bands_and_depth_reach_training(tmp_path, messages):
    bands = np.random.default_rng(0).integers(0, 300, (3, 32, 32, 5), np.uint16)
    for index, array in enumerate(bands):
        tifffile.imwrite(
            tmp_path / f"{index}.tif", array, photometric="minisblack", planarconfig="contig"
        )
    Image.fromarray(NOISE).save(tmp_path / "photo.png")
    model = train_images(tmp_path, tmp_path / "run", steps=1)
    assert "photo.png: it has 3 channels, and the model reads 5" in messages.text
    clips, _ = cache_items(find_corpus(tmp_path, model.config.input).items, model.config.input)
    batch = build_batch_loader(model.network, model.config, clips).read_windows(
        np.array([1]), np.array([0])
    )
    np.testing.assert_array_equal((batch.samples[0] * 65535).round(), bands[1])
    assert "Patches" in cpc.report(model).read_text()


def test_resumed_run_equals_uninterrupted_run(image_directory, tmp_path):
    train_images(image_directory, tmp_path / "a", steps=4)
    resumed, whole = (train_images(image_directory, tmp_path / name, steps=8) for name in "ab")
    assert resumed.digest() == whole.digest()
