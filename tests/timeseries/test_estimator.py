import pickle

import numpy as np
import pandas as pd
import pytest
from sklearn.base import clone
from sklearn.exceptions import NotFittedError
from sklearn.linear_model import RidgeClassifier
from sklearn.model_selection import GridSearchCV
from sklearn.pipeline import make_pipeline
from sklearn.utils.estimator_checks import check_estimator

import cpc

TINY_SETTINGS = {"encoder.width": 8, "context.width": 8, "context.layers": 2}
Y = np.arange(24) % 2
X = np.sin(
    np.arange(40) * (0.3 + 0.4 * Y)[:, None, None] + np.random.default_rng(0).random((24, 2, 1))
)


def test_transformer_works_in_grid_search():
    pipeline = make_pipeline(cpc.CPCTransformer(steps=np.int64(2)), RidgeClassifier())
    pipeline.set_output(transform="pandas")
    search = GridSearchCV(pipeline, {"cpctransformer__pool": ["mean", "default"]}, cv=2)
    assert search.fit(X, Y).best_score_ == 1


def test_transformer_survives_clone_and_pickle():
    fitted = cpc.CPCTransformer(steps=3).fit(X)
    expected = fitted.transform(X)
    np.testing.assert_array_equal(pickle.loads(pickle.dumps(fitted)).transform(X), expected)
    np.testing.assert_array_equal(clone(fitted).fit_transform(X), expected)
    with pytest.raises(NotFittedError):
        clone(fitted).transform(X)


def test_transform_ignores_padding_and_other_cases():
    cases = [x[:, : 10 + n] for n, x in enumerate(X)]
    fitted = cpc.CPCTransformer(steps=0, pool="mean-max").fit(cases)
    padded = np.pad(cases[3], [(0, 0), (0, 9)], constant_values=np.nan)
    np.testing.assert_allclose(
        fitted.transform(padded[None])[0], fitted.transform(cases)[3], atol=1e-4
    )
    with pytest.raises(ValueError, match="it has 1 channel, and the model reads 2"):
        fitted.transform(X[:, 0])


def test_data_frame_cases_have_one_column_per_channel():
    frames = [pd.DataFrame(case.T, columns=["a", "b"]) for case in X]
    fitted = cpc.CPCTransformer(steps=0, settings=TINY_SETTINGS).fit(frames)
    assert fitted.model_.config.input.channels == ("a", "b")
    reordered = [frame[["b", "a"]] for frame in frames]
    np.testing.assert_allclose(fitted.transform(reordered), fitted.transform(X), atol=1e-4)


def test_sktime_panels_match_arrays():
    cases = [x[:, : 10 + n] for n, x in enumerate(X[:4])]
    frames = {key: pd.DataFrame(case.T) for key, case in zip("dbca", cases, strict=True)}
    multi_index = pd.concat(frames)
    nested = pd.DataFrame({channel: [f[channel] for f in frames.values()] for channel in (0, 1)})
    fitted = cpc.CPCTransformer(steps=0, settings=TINY_SETTINGS).fit(multi_index)
    expected = fitted.transform(cases)
    for panel in (multi_index, nested, pd.concat({"site": multi_index})):
        np.testing.assert_array_equal(fitted.transform(panel), expected)
    np.testing.assert_allclose(fitted.transform(multi_index[::-1]), expected[::-1], atol=1e-4)


def test_panel_columns_are_matched_by_name(tmp_path):
    frames = [pd.DataFrame(case.T, columns=["flow", "temp"]) for case in X[:4]]
    panel = pd.concat(dict(enumerate(frames)))
    reordered = panel[["temp", "flow"]]
    fitted = cpc.CPCTransformer(steps=0, settings=TINY_SETTINGS).fit(panel)
    np.testing.assert_array_equal(fitted.transform(reordered), fitted.transform(panel))
    cpc.train("timeseries", frames, tmp_path, steps=0, settings=TINY_SETTINGS)
    frozen = cpc.CPCTransformer(init=tmp_path, steps=0).fit(reordered)
    np.testing.assert_allclose(frozen.transform(reordered), frozen.transform(frames), atol=1e-4)


def test_transformer_starts_from_saved_run(tmp_path):
    model = cpc.train("timeseries", X, tmp_path, steps=2, settings=TINY_SETTINGS)
    expected = model.encode(X[:1], pool="default").values
    frozen = cpc.CPCTransformer(init=tmp_path, steps=0).fit(5 * X[:3])
    np.testing.assert_allclose(frozen.transform(X[:1]), expected, atol=1e-5)
    continued = clone(frozen).set_params(steps=2).fit(X).model_
    assert continued.config.training.init == model.digest()


def test_transformer_passes_estimator_checks_except_on_short_input():
    transformer = cpc.CPCTransformer(steps=0, settings=TINY_SETTINGS)
    results = check_estimator(transformer, on_fail=None, on_skip=None)
    errors = {r["check_name"]: str(r["exception"]) for r in results if r["status"] == "failed"}
    assert {name: error for name, error in errors.items() if "too short" not in error} == {}
    assert len(errors) <= 6
