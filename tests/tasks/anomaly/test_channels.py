import numpy as np
import pandas as pd
import torch

from cpc.tasks.anomaly import scoring
from cpc.tasks.anomaly.channels import DeviationMeter, compute_channel_means, compute_drift_factors
from cpc.tasks.scaling import regularize_std


def test_chunked_deviations_match_rolling_means():
    rng = np.random.default_rng(0)
    samples = np.where(rng.random((200, 3)) < 0.2, np.nan, rng.normal(5, 1, (200, 3)))
    table = pd.DataFrame(samples)
    differences = (table - table.ffill().shift()).abs()
    level, jump = ((each - each.mean()).fillna(0) for each in (table, differences))
    averages = [each.rolling(32, min_periods=1).sum().abs() / 32 for each in (level, jump)]
    meter = DeviationMeter(compute_channel_means(np.stack([samples, differences])))
    actual = np.concatenate([meter.compute_deviations(c) for c in np.split(samples, [1, 8, 90])])
    np.testing.assert_allclose(actual, np.stack([*averages, jump], 1), atol=1e-6)


def test_only_drifting_channel_has_large_drift_factor():
    noise = np.random.default_rng(0).normal(size=400)
    columns = [noise, np.sin(np.arange(400) / 4), np.ones(400), noise * np.nan, noise.cumsum()]
    *stationary, random_walk = compute_drift_factors(np.stack(columns, 1))
    np.testing.assert_allclose(stationary, 1.05, atol=0.05)
    assert random_walk > 2


def test_whitening_matches_inverse_square_root_of_regularized_covariance():
    generator = torch.Generator().manual_seed(0)
    mixing = torch.randn(3, 20, generator=generator)
    contexts = torch.randn(100, 3, generator=generator) @ mixing
    standardized = ((contexts - contexts.mean(0)) / regularize_std(contexts.std(0))).double()
    covariance = standardized.T @ standardized
    ridge = scoring.WHITENING_RIDGE * covariance.diagonal().mean()
    values, vectors = torch.linalg.eigh(covariance / ridge + torch.eye(20))
    queries = torch.randn(5, 20, generator=generator).double()
    actual = scoring.whiten_contexts(queries, scoring.compute_whitening_axes(contexts))
    torch.testing.assert_close(actual, queries @ (vectors / values.sqrt()) @ vectors.T)
