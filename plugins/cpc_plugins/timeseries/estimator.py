"""`cpc.CPCTransformer`: CPC on time series as a scikit-learn transformer."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from os import PathLike
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, Self

import numpy as np
import pandas as pd
from numpy.typing import NDArray
from sklearn.base import BaseEstimator, ClassNamePrefixFeaturesOutMixin, TransformerMixin
from sklearn.utils import Tags, check_array
from sklearn.utils.validation import check_is_fitted, validate_data

from cpc import Model, load, train
from cpc.kit import suppress_info_logs

_ARRAY_OPTIONS = {"dtype": [np.float64, np.float32], "ensure_all_finite": False, "allow_nd": True}


@dataclass(kw_only=True, eq=False, repr=False)
class CPCTransformer(ClassNamePrefixFeaturesOutMixin, TransformerMixin, BaseEstimator):  # type: ignore[misc]
    """A scikit-learn transformer that pretrains on unlabeled series and embeds each as one vector.

    `X` is `(cases, channels, time)`, `(cases, time)`, or a list of cases of any lengths. A case is
    a `(channels, time)` or `(time,)` array, or a data frame with one row per time step, whose
    columns are interpreted as in `cpc.train`. `X` may also be one of sktime's panels: a data frame
    whose last index level is time, or one whose cells are series. NaN marks a missing value. The
    fitted model is `model_`.

    Args:
        steps: The number of training steps. By default the preset chooses it.
        minutes: A training budget in minutes, in place of `steps`.
        random_state: The `seed` of `cpc.train`.
        pool: The pooling over time, as for `model.encode`. It cannot be "none".
        layer: The layer whose features are pooled.
        preset: The name of a time-series preset.
        settings: Overrides of the preset, as for `cpc.train`.
        device: The device for training and encoding.
        init: A saved run or a model that training continues. With `steps=0`, it is used as it is.
    """

    steps: int | None = None
    minutes: float | None = None
    random_state: int | np.random.RandomState | None = 0
    pool: str = "default"
    layer: str = "context"
    preset: str = "default"
    settings: Mapping[str, Any] | None = None
    device: str = "auto"
    init: Model | str | Path | None = None
    _channel_names: Sequence[str] = field(default=(), init=False)

    def fit(self, X: Any, y: object = None) -> Self:
        """Pretrain a model on `X`. The labels `y` are ignored."""
        names = "steps", "minutes", "preset", "settings", "device"
        options = {name: getattr(self, name) for name in names}
        init = load(self.init, "cpu") if isinstance(self.init, str | PathLike) else self.init
        self._channel_names = init.config.input.input_names() if init else ()
        cases = self._validate_cases(X, reset=True)
        seed = self.random_state
        if isinstance(seed, np.random.RandomState):
            seed = int(seed.randint(2**31))
        with TemporaryDirectory() as directory, suppress_info_logs():
            self.model_ = train("timeseries", cases, directory, init=init, seed=seed, **options)
        self._n_features_out = self._encode_cases(cases[:1]).shape[1]
        return self

    def transform(self, X: Any) -> NDArray[np.float32]:
        """Return the pooled features of `X`, of shape `(cases, features)`."""
        check_is_fitted(self)
        return self._encode_cases(self._validate_cases(X, reset=False))

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.input_tags.allow_nan = tags.input_tags.three_d_array = True
        tags.transformer_tags.preserves_dtype = ["float32"]
        return tags

    def _validate_cases(self, X: Any, *, reset: bool) -> list[Any]:
        """Return data frames unchanged, and arrays as the unambiguous `(1, channels, time)`."""
        if reset:
            for name in ("n_features_in_", "feature_names_in_"):
                self.__dict__.pop(name, None)
        if isinstance(X, pd.DataFrame) and _is_panel(X):
            column_names = list(map(str, X.columns))
            # The cases become arrays, whose channels the model matches by index.
            if len({*column_names}) == X.shape[1] and {*column_names} == {*self._channel_names}:
                X = X.iloc[:, list(map(column_names.index, self._channel_names))]
            elif reset:
                self._channel_names = column_names
            return list(map(_validate_case, _split_panel(X)))
        if isinstance(X, list | tuple) and len(X) and np.ndim(X[0]):
            return [case if hasattr(case, "columns") else _validate_case(case) for case in X]
        array = check_array(X, ensure_min_features=2 if reset else 1, **_ARRAY_OPTIONS)
        if array.ndim == 2:  # Only then are the columns features in scikit-learn's sense.
            validate_data(self, X, reset=reset, skip_check_array=True)
        return list(map(_validate_case, array))

    def _encode_cases(self, cases: list[Any]) -> NDArray[np.float32]:
        if self.pool == "none":
            raise ValueError("`pool='none'` does not give one vector per case: use another pooling")
        encoded = self.model_.encode_batch(cases, layer=self.layer, pool=self.pool)
        vectors = np.concatenate([features.values for features in encoded])
        if len(vectors) != len(cases):
            raise ValueError(
                f"{len(cases)} cases of `X` hold {len(vectors)} segments: pass one series per "
                "data frame, and raise `input.gap` in `settings` above the longest gap"
            )
        return vectors


def _is_panel(frame: pd.DataFrame) -> bool:
    """Return whether `frame` is an sktime panel, rather than a `(cases, time)` table."""
    if frame.empty:
        return False
    return frame.index.nlevels > 1 or isinstance(frame.iloc[0, 0], pd.Series | np.ndarray)


def _split_panel(frame: pd.DataFrame) -> list[NDArray[np.float64]]:
    """Return the `(channels, time)` cases of an sktime panel in order."""
    if frame.index.nlevels > 1:
        case_levels = list(range(frame.index.nlevels - 1))
        groups = frame.groupby(level=case_levels, sort=False, dropna=False)
        cases = [rows.sort_index() for _, rows in groups]
    else:
        cases = [pd.concat(map(pd.Series, cells), axis=1, sort=True) for cells in frame.to_numpy()]
    return [case.to_numpy(np.float64, na_value=np.nan).T for case in cases]


def _validate_case(case: Any) -> NDArray[Any]:
    array = np.asarray(case)
    if array.ndim not in (1, 2):
        raise ValueError(f"a case of `X` must be (channels, time) or (time,), not {array.shape}")
    return np.atleast_2d(array)[None]
