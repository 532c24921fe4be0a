"""Tests of the CPC loss and its negative sampling against loops over the paper's formula."""

import math
from itertools import product

import pytest
import torch
from torch.nn import functional as F

import cpc
from cpc.objectives.cpc import sample_negatives
from cpc.objectives.losses import compute_chance_loss, info_nce
from support import build_untrained_model, make_random_batch

FRAME_COUNT = 12
LENGTHS = torch.tensor([12, 7, 12, 4])
GROUPS = torch.tensor([0, 0, 1, 0])
POSITIONS = torch.tensor([100, 105, 300, 500])  # The first two windows overlap in their recording.
VALID = torch.arange(FRAME_COUNT) < LENGTHS[:, None]
VALID[2, 4:6] = False  # These frames are missing.


def compute_reference_loss_and_bound(contexts, latents, matrices, sampled, first_step):
    """Evaluate the paper's formula one prediction at a time."""
    losses, chance_losses = [], []
    for b, length in enumerate(LENGTHS.tolist()):
        candidates = [divmod(index, FRAME_COUNT) for index in sampled[b].tolist() if index >= 0]
        for t in range(length):
            for k, matrix in enumerate(matrices, first_step):
                if t + k >= length or not (VALID[b, t] and VALID[b, t + k]):
                    continue
                target_id = POSITIONS[b] + t + k
                negatives = [(r, f) for r, f in candidates if POSITIONS[r] + f != target_id]
                f = [(latents[j] @ matrix @ contexts[b, t]).exp() for j in [(b, t + k), *negatives]]
                losses.append(-(f[0] / sum(f)).log())
                chance_losses.append(math.log(len(f)))
    loss = sum(losses) / len(losses)
    return loss, sum(chance_losses) / len(chance_losses) - loss


@pytest.mark.parametrize("source", ["sequence", "group", "batch"])
@pytest.mark.parametrize("first_step", [1, 3])
def test_loss_and_gradients_match_reference(source, first_step):
    module = cpc.CPCLoss(6, 5, steps=3, first_step=first_step, negatives=9, negatives_from=source)
    contexts = torch.randn(4, FRAME_COUNT, 5, requires_grad=True)
    latents = torch.randn(4, FRAME_COUNT, 6, requires_grad=True)
    weight = module.predictor[0].weight
    with torch.random.fork_rng(devices=[]):
        sampled = sample_negatives(VALID, GROUPS, 9, source)
    logits = module.compute_logits(latents, contexts[:, :-first_step], VALID, GROUPS, POSITIONS)
    actual = logits.compute_mean_loss(), logits.compute_mi_lower_bound()
    matrices = weight.view(3, 6, 5) / math.sqrt(6)
    expected = compute_reference_loss_and_bound(contexts, latents, matrices, sampled, first_step)
    torch.testing.assert_close(actual, expected)
    inputs = contexts, latents, weight
    torch.testing.assert_close(*(torch.autograd.grad(x[0], inputs) for x in (actual, expected)))


@pytest.mark.parametrize(
    ("source", "without_own", "rows"),
    [
        ("sequence", False, [1]),
        ("group", False, [0, 1, 3]),
        ("batch", False, [0, 1, 2, 3]),
        ("group", True, [0, 3]),
        ("batch", True, [0, 2, 3]),
    ],
)
def test_sample_negatives_returns_distinct_valid_frames_of_source(source, without_own, rows):
    sampled = sample_negatives(VALID, GROUPS, 100, source, without_own)[1].tolist()
    expected = [r * FRAME_COUNT + f for r in rows for f in range(FRAME_COUNT) if VALID[r, f]]
    assert sorted(index for index in sampled if index >= 0) == expected


@pytest.mark.parametrize("replacement", [False, True])
def test_sample_negatives_stays_within_pool(replacement):
    sampled = sample_negatives(VALID, GROUPS, 500, "batch", pool_size=3, replacement=replacement)
    frames = VALID.flatten().nonzero()[:, 0]
    for indices, rows in zip(sampled, [range(3)] * 3 + [[3]], strict=True):
        expected = [index for index in frames.tolist() if index // FRAME_COUNT in rows]
        assert indices[indices >= 0].unique().tolist() == expected


def test_sample_negatives_with_replacement_is_uniform_and_pads_empty_source():
    sampled = sample_negatives(VALID, GROUPS, 20_000, "group", True, replacement=True)
    frequencies = sampled[0].unique(return_counts=True)[1] / 20_000
    torch.testing.assert_close(frequencies, torch.full([11], 1 / 11), atol=0.01, rtol=0)
    assert (sampled[2] == -1).all()


@pytest.mark.parametrize("scale_exponent", [0, 1])
def test_independent_negatives_with_full_horizon_match_cross_entropy(scale_exponent):
    options = {"independent_negatives": True, "full_horizon": True, "negatives_from": "batch"}
    module = cpc.CPCLoss(6, 5, steps=3, negatives=9, scale_exponent=scale_exponent, **options)
    latents, contexts = torch.randn(2, 8, 6), torch.randn(2, 8, 5)
    valid = torch.ones(2, 8, dtype=torch.bool)
    with torch.random.fork_rng(devices=[]):
        sampled = sample_negatives(valid, GROUPS[:2], 5 * 9, "batch", replacement=True)
    losses, is_correct = [], []
    for row, time, step in product(range(2), range(5), range(3)):
        indices = torch.tensor([8 * row + time + 1 + step, *sampled.view(2, 5, 9)[row, time]])
        prediction = module.predictor[0].weight.view(3, 6, 5)[step] @ contexts[row, time]
        logits = latents.flatten(0, 1)[indices] @ prediction / 6**scale_exponent
        losses.append(F.cross_entropy(logits, torch.tensor(0)))
        is_correct.append(indices[logits.argmax()] == indices[0])
    actual = module.compute_logits(latents, contexts[:, :-1], valid, GROUPS[:2], POSITIONS[2:])
    torch.testing.assert_close(actual.compute_mean_loss(), torch.stack(losses).mean())
    expected_accuracy = torch.stack(is_correct).view(-1, 3).float().mean(0)
    torch.testing.assert_close(actual.compute_accuracy(), expected_accuracy)
    with pytest.raises(ValueError, match="length 3 must be at least 4"):
        module(latents[:, :3], contexts[:, :3])


def test_constant_features_have_zero_accuracy_and_zero_bound():
    module = cpc.CPCLoss(4, 4, steps=2, negatives=8, negatives_from="batch")
    torch.nn.init.ones_(module.predictor[0].weight)
    features = torch.ones(4, FRAME_COUNT, 4)
    logits = module.compute_logits(features, features[:, :-1], VALID, GROUPS, POSITIONS)
    assert logits.compute_accuracy().tolist() == [0, 0]
    assert abs(logits.compute_mi_lower_bound()) < 1e-5


@pytest.mark.parametrize("correlation", [0.5, 0.8])
def test_bound_approaches_gaussian_mutual_information_from_below(correlation):
    mutual_information = -math.log(1 - correlation**2)  # For two dimensions.
    matrix = torch.zeros(2, 3, requires_grad=True)
    offset = torch.zeros(3, requires_grad=True)

    def estimate_bound(pair_count, candidate_count):
        x, noise = torch.randn(2, pair_count // candidate_count, candidate_count, 2)
        y = correlation * x + math.sqrt(1 - correlation**2) * noise
        # The optimal critic is affine in x and linear in y extended with its squared norm.
        latents = torch.cat([y, y.square().sum(-1, keepdim=True)], -1)
        logits = (x @ matrix + offset) @ latents.mT
        negatives = logits.masked_fill(torch.eye(candidate_count, dtype=bool), -torch.inf)
        return (
            compute_chance_loss(negatives) - info_nce(logits.diagonal(0, 1, 2), negatives)
        ).mean()

    optimizer = torch.optim.Adam([matrix, offset], lr=0.03, maximize=True)
    for _ in range(300):
        optimizer.zero_grad()
        estimate_bound(1024, 64).backward()
        optimizer.step()
    with torch.no_grad():
        bounds = [estimate_bound(1 << 17, count).item() for count in (2, 8, 128)]
    assert bounds[0] < bounds[1] < bounds[2] < mutual_information
    assert bounds[2] > 0.93 * mutual_information


def test_cpc_loss_matches_cross_entropy_and_ignores_padding():
    module = cpc.CPCLoss(4, 5, steps=2, first_step=2)
    lengths = [7, 4]
    latents, contexts = torch.randn(2, 7, 4), torch.randn(2, 7, 5)
    losses = []
    for row, length in enumerate(lengths):
        for step, weight in enumerate(module.predictor[0].weight.view(2, 4, 5), 2):
            for time in range(length - step):
                logits = latents[row, :length] @ weight @ contexts[row, time] / 2
                losses.append(F.cross_entropy(logits, torch.tensor(time + step)))
    latents[1, 4:] = contexts[1, 4:] = torch.nan
    actual = module(latents.requires_grad_(), contexts, torch.tensor(lengths))
    torch.testing.assert_close(actual, torch.stack(losses).mean())
    actual.backward()
    assert latents.grad[1, :4].all()
    assert not latents.grad[1, 4:].any()


def test_cpc_loss_rejects_channels_first_input():
    with pytest.raises(ValueError, match=r"\(batch, time, 4\)"):
        cpc.CPCLoss(4, 4)(torch.zeros(2, 4, 9), torch.zeros(2, 4, 9))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"steps": 0}, "steps=0"),
        ({"negatives_from": "batch", "without_own": True, "pool_size": 1}, "at least 2"),
        ({"negatives_from": "speaker"}, "negatives_from='speaker' must be one of"),
        ({"without_own": True}, "without_own=True, negatives_from='sequence'"),
    ],
)
def test_cpc_loss_rejects_invalid_options(options, message):
    with pytest.raises(ValueError, match=message):
        cpc.CPCLoss(4, 4, **options)


def test_dropout_applies_only_in_training_and_preserves_scale():
    network = build_untrained_model(settings={"objective.dropout": 0.25}).network
    latents = []
    network.tower.context.register_forward_pre_hook(lambda _, inputs: latents.append(inputs[0]))
    batch = make_random_batch(network, 2, 40)
    for training in (False, True):
        network.train(training)(batch, [])
    ratios = (latents[1] / latents[0])[latents[0] > 0]
    assert (ratios == 0).float().mean().item() == pytest.approx(0.25, abs=0.02)
    assert ratios.mean().item() == pytest.approx(1, abs=0.03)
