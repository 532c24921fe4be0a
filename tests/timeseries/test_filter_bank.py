"""The filter bank of models that are trained on many series."""

import numpy as np
import pytest
import torch

import cpc
from cpc.nn.filter_bank import FilterBank, FilterBankSettings
from support import make_sensor_log, train_series

PANEL = 5 + np.random.default_rng(0).normal(size=(12, 2, 40)).cumsum(-1)
SETTINGS = {"filter_bank.filters": 64, "training.batch_size": 4, "objective.steps": 2}
NETWORK_WIDTH = 16 + 4 * 16


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return train_series(PANEL, tmp_path_factory.mktemp("bank"), SETTINGS, steps=3)


def test_filters_match_direct_convolution_and_ignore_level():
    bank = FilterBank(FilterBankSettings(filters=32, receptive_field=25), 2, 6)
    inputs = torch.randn(1, 40, 4)
    history = torch.zeros(1, 24, 4)
    actual, _ = bank(inputs, history)
    for index, dilation in [(1, 1), (17, 2), (31, 3)]:
        kernel = bank.weight[index // 2, :, index % 2].view(9, 4)
        expected = [
            sum(kernel[tap] @ inputs[0, t - tap * dilation] for tap in range(9)) for t in (24, 39)
        ]
        torch.testing.assert_close(actual[0, [24, 39], index], torch.stack(expected))
    torch.testing.assert_close(bank(inputs + 3, history)[0][:, 24:], actual[:, 24:])


def test_half_of_the_filters_ignore_amplitude():
    bank = FilterBank(FilterBankSettings(filters=32, receptive_field=25), 2, 6)
    inputs = torch.randn(1, 40, 4)
    quiet, loud = (bank(gain * inputs, torch.zeros(1, 24, 4))[0][0, 24:] for gain in (10, 50))
    torch.testing.assert_close(loud[:, ::2], quiet[:, ::2], atol=1e-2, rtol=0)
    torch.testing.assert_close(loud[:, 1::2] / 5, quiet[:, 1::2])


def test_only_many_series_get_a_filter_bank_by_default(tmp_path):
    panel_model = train_series(PANEL, tmp_path / "panel")
    assert dict(panel_model.config.filter_bank) == {"filters": 2048, "receptive_field": 40}
    log_model = train_series(make_sensor_log(), tmp_path / "log")
    assert "filter_bank" not in log_model.config.model_dump()


def test_thresholds_are_spread_over_quantiles_of_training_data(model):
    fractions = np.mean([f.values[0] for f in model.encode_batch([PANEL], pool="positive")], 0)
    assert fractions.shape == (NETWORK_WIDTH + 64,)
    quantiles = [0.1, 0.5, 0.9]
    actual = np.quantile(fractions[NETWORK_WIDTH:], quantiles)
    np.testing.assert_allclose(actual, quantiles, atol=0.12)


def test_untrained_baseline_is_a_run_of_zero_steps_with_fitted_thresholds(model, tmp_path):
    initial = train_series(PANEL, tmp_path, SETTINGS, steps=0)
    assert initial.network.tower.filter_bank.thresholds.all()
    assert model.untrained().digest() == initial.digest() != model.digest()


@pytest.mark.parametrize(("pulse_height", "statistic"), [(0, "min"), (2, "positive1")])
def test_default_pooling_measures_time_only_in_aligned_series(tmp_path, pulse_height, statistic):
    panel = np.random.default_rng(0).normal(size=(200, 1, 64))
    panel[..., 20:30] += pulse_height
    model = train_series(panel, tmp_path, SETTINGS)
    assert statistic in model.build_engine().context.pooling.split("-")


def test_streams_modules_layers_and_saved_models_agree(model):
    series = PANEL[0].T
    expected = model.encode(series).values
    stream = model.stream()
    chunks = [*map(stream.push, np.split(series, [7, 10])), stream.flush()]
    for actual in (
        np.concatenate([chunk.values for chunk in chunks]),
        model.module()(torch.tensor(series[None]))[0][0].detach(),
        model.encode(series, layer="all").values[:, -expected.shape[1] :],
        cpc.load(model.folder).encode(series).values,
    ):
        np.testing.assert_allclose(actual, expected, atol=1e-4)


def test_default_pooling_of_flat_series_does_not_depend_on_batch(tmp_path):
    steps = np.where(np.arange(40) < np.arange(20, 32)[:, None, None], 0.3, 1.7)
    model = train_series(steps, tmp_path, SETTINGS, steps=1)
    batched = model.encode_batch([steps], pool="default")[5].values
    alone = model.encode(steps[5:6] * (1 + 1e-6), pool="default").values
    np.testing.assert_allclose(alone, batched, atol=1e-3)


def test_extended_run_matches_direct_run(model, tmp_path):
    for steps in (1, 3):
        extended = train_series(PANEL, tmp_path, SETTINGS, steps)
    assert extended.digest() == model.digest()


def test_run_without_a_filter_bank_resumes_without_one(tmp_path):
    disabled = {"filter_bank": {"filters": 0, "receptive_field": 256}}
    train_series(PANEL, tmp_path, disabled | {"training.early_stopping": False})
    assert train_series(PANEL, tmp_path, steps=1).network.tower.filter_bank is None


def test_onnx_graph_includes_the_filters(model, tmp_path):
    reference = pytest.importorskip("onnx.reference")
    cpc.export(model, tmp_path / "model.onnx")
    inputs = {"waveform": PANEL[:3, :, :33].mT.astype(np.float32)}
    (actual,) = reference.ReferenceEvaluator(str(tmp_path / "model.onnx")).run(None, inputs)
    np.testing.assert_allclose(actual[1], model.encode(PANEL[1, :, :33].T).values, atol=1e-4)
