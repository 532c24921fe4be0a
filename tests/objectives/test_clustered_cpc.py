"""CPC across two views, with cluster assignments."""

import numpy as np
import pytest
import torch

from cpc.nn.transforms import TimeWarp
from cpc.objectives.clustered_cpc import assign_clusters, encode_aligned_views
from cpc.objectives.cpc import CPCObjective
from cpc_plugins.speech.augmentations import Gain
from support import TINY, build_untrained_model, make_random_batch, train_tiny


def assign_clusters_slowly(scores, lengths):
    """Return the assignments of the valid frames, one row each, in float64."""
    windows = [
        window[:length].double().numpy() for window, length in zip(scores, lengths, strict=True)
    ]
    weights = np.exp(np.concatenate([window - window.mean(0) / 2 for window in windows]) / 0.03)
    weights /= weights.sum(1, keepdims=True)
    for _ in range(3):
        weights /= weights.sum(0)
        weights /= weights.sum(1, keepdims=True)
    return weights


def test_assignments_equal_a_slow_version_and_ignore_padding():
    scores = 2 * torch.rand(3, 20, 5) - 1
    lengths = torch.tensor([20, 7, 1])
    valid = torch.arange(20) < lengths[:, None]
    actual = assign_clusters(scores, valid)
    np.testing.assert_allclose(actual[valid], assign_clusters_slowly(scores, lengths), atol=1e-4)
    assert not actual[~valid].any()


def test_assignments_are_balanced_although_one_cluster_is_nearest_to_every_frame():
    scores = 0.05 * torch.randn(4, 100, 4) + torch.tensor([0.5, 0, 0, 0])
    sizes = assign_clusters(scores, torch.ones(4, 100, dtype=torch.bool)).sum((0, 1))
    np.testing.assert_allclose(sizes, 100, rtol=0.3)


def test_loss_equals_plain_cpc_without_augmentations_and_cluster_weight():
    settings = TINY | {"objective.cluster_weight": 0, "objective.dropout": 0}
    network = build_untrained_model(settings=settings).network
    batch = make_random_batch(network, 3, 24)
    objective = network.objective
    expected_sum, _ = CPCObjective.terms(objective, network.tower, batch, ())
    actual_sum, frame_count = objective.terms(network.tower, batch, ())
    assert frame_count == 2 * (24 + 24 + 12)
    assert actual_sum.item() == pytest.approx(2 * expected_sum.item() / 3, rel=1e-5)


def test_cluster_loss_trains_the_prototypes():
    network = build_untrained_model(settings=TINY).network.requires_grad_()
    network.objective(network.tower, make_random_batch(network, 3, 24), [Gain()]).backward()
    assert network.objective.prototypes.grad.abs().sum(1).all()


@pytest.mark.parametrize(("augment", "is_shared"), [(TimeWarp(chance=1), True), (Gain(), False)])
def test_only_time_shifts_are_shared_by_the_views(augment, is_shared):
    network = build_untrained_model(settings=TINY).network
    batch = make_random_batch(network, 3, 24)
    latents, _ = encode_aligned_views(network.tower, batch, [augment])
    first, second = latents[::2], latents[1::2]
    assert torch.equal(first, second) == is_shared
    assert not torch.equal(first, network.tower.latents(batch.samples))


def test_run_from_before_it_was_the_default_resumes_with_its_saved_settings(corpus, tmp_path):
    previous = {"objective.name": "cpc"}
    previous["augment"] = {"pitch": None, "warp": {"amount": 0.1}}
    previous["training"] = {"optimizer": "adamw", "learning_rate": 2e-3}
    started = train_tiny(corpus, tmp_path, previous, steps=1)
    assert train_tiny(corpus, tmp_path, steps=2).config == started.config


@pytest.mark.parametrize(
    "settings",
    [
        {"objective.clusters": 8},
        {"objective.name": "cpc", "augment.warp": None}
        | {"training.optimizer": "adamw", "training.learning_rate": 1e-3},
    ],
    ids=["setting_of_the_new_objective", "previous_settings_except_pitch"],
)
def test_run_of_the_current_default_resumes_with_its_overrides(settings, corpus, tmp_path):
    started = train_tiny(corpus, tmp_path, settings, steps=1)
    assert train_tiny(corpus, tmp_path, settings, steps=2).config == started.config
