"""Tests of the contrastive loss family against direct implementations of φ and ψ."""

import math

import pytest
import torch

import cpc
from cpc.objectives.losses import ContrastiveLoss, info_nce

T, E = 0.3, 0.7
FORMULAS = {
    "infonce": (lambda s: T * (E + s).log(), lambda x: (x / T).exp()),
    "mine": (torch.log, torch.exp),
    "triplet": (torch.positive, lambda x: (x + E).clamp_min(0)),
    "soft-triplet": (lambda s: T * (1 + s).log(), lambda x: (x / T + E).exp()),
    "tuplet": (torch.log1p, torch.exp),
    "lifted": (lambda s: s.log().clamp_min(0) ** 2, lambda x: (x + E).exp()),
    "modified-triplet": (torch.positive, lambda x: (x / T).sigmoid()),
    "quadratic": (torch.positive, torch.positive),
}


@pytest.fixture
def embeddings():
    """Each row holds an anchor, its positive and five negatives."""
    return torch.randn(6, 7, 4, dtype=torch.float64, requires_grad=True)


def evaluate_loss(name, embeddings, margin=E):
    """Return the summed loss, the cosine differences x, and the cosines of the negatives."""
    z = embeddings / embeddings.norm(dim=-1, keepdim=True)
    distances = (z[:, :1] - z[:, 1:]).square().sum(-1)
    logits = (z[:, :1] * z[:, 1:]).sum(-1) / T
    padded = torch.cat([logits[:, 1:], torch.full((6, 1), -math.inf)], dim=1)
    actual = T * ContrastiveLoss(name, T, margin)(logits[:, 0], padded).sum()
    return actual, (distances[:, :1] - distances[:, 1:]) / 2, 1 - distances[:, 1:] / 2


def assert_same_gradient(loss, reference, embeddings):
    actual, expected = (
        torch.autograd.grad(x, embeddings, retain_graph=True)[0] for x in (loss, reference)
    )
    assert expected.abs().max() > 0.01
    torch.testing.assert_close(actual, expected)


@pytest.mark.parametrize("name", FORMULAS)
def test_loss_matches_formula_and_gradient_of_weighted_form(name, embeddings):
    phi, psi = FORMULAS[name]
    actual, x, _ = evaluate_loss(name, embeddings)
    expected = phi(psi(x).sum(1)).sum()
    torch.testing.assert_close(actual, expected)
    total = psi(fixed := x.detach().requires_grad_()).sum(1).detach().requires_grad_()
    outer, inner = torch.autograd.grad(phi(total).sum() + psi(fixed).sum(), [total, fixed])
    assert_same_gradient(actual, (outer[:, None] * inner * x).sum(), embeddings)


def test_fused_info_nce_matches_formula(embeddings):
    actual, x, _ = evaluate_loss("infonce", embeddings, margin=1)
    assert_same_gradient(actual, T * (x / T).exp().sum(1).log1p().sum(), embeddings)


def test_large_info_nce_matches_cross_entropy():
    logits = 50 * torch.randn(2048, 65, dtype=torch.float64)
    logits[:9, 1:] = logits[:, 5] = -math.inf
    actual = info_nce(logits.requires_grad_()[:, 0], logits[:, 1:])
    expected = -logits.log_softmax(-1)[:, 0]
    torch.testing.assert_close(actual, expected)
    torch.testing.assert_close(*(torch.autograd.grad(x.sum(), logits) for x in (actual, expected)))


def test_alpha_direct_uses_detached_softmax_weights(embeddings):
    actual, x, cosines = evaluate_loss("alpha-direct", embeddings)
    alpha = (-((1 - cosines.detach()) ** 2) / T).exp()
    assert_same_gradient(actual, (alpha / alpha.sum(1, keepdim=True) * x).sum(), embeddings)


@pytest.mark.parametrize("name", [*FORMULAS, "alpha-direct"])
def test_loss_is_finite_without_negatives_and_at_low_temperature(name):
    logits = torch.tensor([[-500, 500.0], [1, -math.inf]], requires_grad=True)
    losses = ContrastiveLoss(name, 0.002)(logits[:, 0], logits[:, 1:])
    assert losses[1] == 0
    assert torch.autograd.grad(losses.sum(), logits)[0].isfinite().all()


@pytest.mark.parametrize("name", [*FORMULAS, "alpha-direct"])
def test_cpc_loss_decreases_with_each_loss(name):
    loss = cpc.CPCLoss(4, 4, steps=2, loss=name)
    latents, contexts = torch.randn(2, 3, 9, 4)
    optimizer = torch.optim.Adam(loss.parameters(), 0.05)
    before = loss(latents, contexts).item()
    for _ in range(5):
        optimizer.zero_grad()
        loss(latents, contexts).backward()
        optimizer.step()
    assert loss(latents, contexts).item() < before - 0.01


@pytest.mark.parametrize("setting", [{"temperature": 0.1}, {"margin": 0.1}])
def test_inapplicable_parameter_is_rejected(setting):
    with pytest.raises(ValueError, match="must be unset for loss='quadratic'"):
        cpc.ViewLoss("quadratic", **setting)
