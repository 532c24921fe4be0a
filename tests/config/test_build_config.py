"""Presets and overrides resolve to a validated configuration."""

import pytest

from cpc import CPCError
from cpc.config.presets import build_config
from cpc.config.schema import parse_config
from support import SPEECH_PRESETS


@pytest.mark.parametrize("preset", SPEECH_PRESETS)
def test_config_round_trips_through_json(preset):
    config = build_config("speech", preset)
    assert parse_config(config.model_dump(mode="json")) == config


def test_swapped_component_retains_common_settings():
    config = build_config("speech", "default", {"context.width": 64, "context.name": "transformer"})
    assert (config.context.name, config.context.width, config.context.heads) == (
        "transformer",
        64,
        4,
    )


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"encoder.widht": 3}, "no setting encoder.widht"),
        ({"encoder.width": -1}, "encoder.width: .*greater than 0, not -1"),
        ({"context.name": "rnn"}, "no context is named 'rnn'.*gru, lstm"),
        ({"encoder.kernels": [3, 3, 3, 3, 3, 3]}, "6 kernels need as many strides"),
        ({"frontend.name": "none"}, "needs the log-mel front end"),
        ({"training.learning-rate": float("nan")}, "learning_rate: .*finite"),
    ],
)
def test_build_config_names_invalid_setting(settings, message):
    with pytest.raises(CPCError, match=message):
        build_config("speech", "default", settings)


def test_null_disables_augmentation_and_scalar_becomes_tuple():
    config = build_config(
        "speech", "default", {"augment.warp": None, "encoder.kernels": 3, "encoder.strides": 1}
    )
    assert (list(config.augment), config.encoder.kernels) == (["pitch", "gain", "low_pass"], (3,))
