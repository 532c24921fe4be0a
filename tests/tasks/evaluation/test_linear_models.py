import pytest
import torch
from sklearn.linear_model import LogisticRegression, Ridge
from sklearn.preprocessing import StandardScaler

from cpc.tasks.evaluation import linear_models


def build_solver(features, labels):
    class_count = int(labels.max()) + 1
    return linear_models.LinearSolver((features, labels), class_count, features.device)


@pytest.mark.parametrize("axis_count", [8, 12])
@pytest.mark.parametrize("penalty", [1e-1, 1e-3])
def test_solver_matches_scikit_learn(penalty, axis_count, monkeypatch):
    monkeypatch.setattr(linear_models, "_MAX_PRINCIPAL_AXES", axis_count)
    labels = torch.randint(4, (5000,))
    x = (torch.randn(5000, 12) + 0.5 * torch.randn(4, 12)[labels]) @ torch.randn(12, 12) + 5
    classifier = build_solver(x, labels).solve(penalty)
    actual = (x @ classifier.weight + classifier.bias).softmax(1).numpy()
    scaled = StandardScaler().fit_transform(x.double().numpy())
    reference = LogisticRegression(alpha=penalty * len(x), tol=1e-8, max_iter=5000)
    expected = reference.fit(scaled, labels).predict_proba(scaled)
    assert abs(actual - expected).mean() < (2e-3 if axis_count == 12 else 4e-3)


def test_solver_with_worker_threads_matches_one_thread(monkeypatch):
    monkeypatch.setattr(linear_models, "_BLOCK_ROWS", 64)
    x = torch.randn(500, 6)
    labels = (x[:, :3] + torch.randn(500, 3)).argmax(1)
    weights = []
    for worker_count in (1, 3):
        monkeypatch.setattr(linear_models, "choose_worker_count", lambda _, n=worker_count: n)
        weights.append(build_solver(x, labels).solve(0.1).weight)
    torch.testing.assert_close(*weights, atol=1e-4, rtol=0)


@pytest.mark.parametrize("rows", [40, 600])
def test_solver_matches_scikit_learn_with_more_features_than_rows(rows):
    labels = torch.arange(rows + 100) % 3
    x = torch.randn(rows + 100, 700) + 0.1 * torch.randn(3, 700)[labels]
    actual = build_solver(x[:rows], labels[:rows]).solve(0.1).compute_logits(x).softmax(1).numpy()
    scaled = StandardScaler().fit(x[:rows].double().numpy()).transform(x.double().numpy())
    reference = LogisticRegression(alpha=0.1 * rows, tol=1e-8).fit(scaled[:rows], labels[:rows])
    assert abs(actual - reference.predict_proba(scaled)).mean() < 5e-3


@pytest.mark.parametrize(("row_count", "feature_dim"), [(500, 12), (60, 600)])
def test_regression_matches_scikit_learn(row_count, feature_dim):
    x = 3 * torch.randn(row_count, feature_dim) + 5
    targets = (2000 + 10 * x[:, :1] + 10 * torch.randn(row_count, 1)).double()
    solver = linear_models.LinearSolver((x, targets), 1, x.device, "regression")
    actual = solver.solve(0.1).compute_logits(x).numpy().ravel()
    scaled = StandardScaler().fit_transform(x.double().numpy())
    expected = Ridge(0.1 * row_count).fit(scaled, targets[:, 0]).predict(scaled)
    assert abs(actual - expected).max() < 0.01 * targets.std()


def test_multilabel_matches_scikit_learn_for_each_tag():
    x = torch.randn(2000, 6) @ torch.randn(6, 6)
    targets = x[:, :3] / x[:, :3].std(0) + torch.randn(2000, 3) > torch.tensor([0, 1, 3])
    solver = linear_models.LinearSolver((x, targets), 3, x.device, "multilabel")
    actual = solver.solve(0.01).compute_logits(x).sigmoid().numpy()
    scaled = StandardScaler().fit_transform(x.double().numpy())
    for tag in range(3):
        reference = LogisticRegression(alpha=0.01 * len(x), tol=1e-8).fit(scaled, targets[:, tag])
        assert abs(actual[:, tag] - reference.predict_proba(scaled)[:, 1]).mean() < 3e-3


def test_search_selects_strong_penalty_for_few_noisy_examples():
    labels = torch.arange(2060) % 2
    x = torch.randn(2060, 100) + 0.2 * labels[:, None]
    assert build_solver(x[:60], labels[:60]).search_penalty((x[60:], labels[60:])).penalty >= 0.1


@pytest.mark.parametrize("scale", [1e-9, 1, 1e18])
def test_solver_is_invariant_to_scale_and_constant_features(scale):
    labels = torch.arange(1000) % 2
    x = torch.randn(1000, 8) + labels[:, None]
    padded = torch.cat([x, torch.full((1000, 50), -23.03), torch.zeros(1000, 50)], dim=1) * scale
    expected = build_solver(x, labels).solve(0.1).compute_logits(x)
    actual = build_solver(padded, labels).solve(0.1).compute_logits(padded)
    torch.testing.assert_close(actual, expected, atol=0.02, rtol=0)
