"""The defaults that differ on a GPU."""

import pytest

import cpc
from cpc.config.presets import build_config, get_variant_settings
from cpc.training.preset_variants import select_variant_settings
from cpc.training.schedule import Budget
from support import TINY

GPU_SETTINGS = get_variant_settings("speech", "default", "gpu")
SETTINGS = {key: value for key, value in TINY.items() if key not in GPU_SETTINGS}


@pytest.mark.parametrize(
    ("preset", "prefers_gpu", "expected"),
    [("default", True, GPU_SETTINGS), ("default", False, {}), ("simclr", True, {})],
)
def test_new_run_takes_gpu_variant_only_on_gpu(preset, prefers_gpu, expected, tmp_path):
    actual = select_variant_settings(tmp_path, "speech", preset, {}, prefers_gpu=prefers_gpu)
    assert actual == expected


@pytest.mark.parametrize("overrides", [{}, get_variant_settings("speech", "default", "previous")])
def test_gpu_run_resumes_on_cpu_and_cpu_run_on_gpu(overrides, corpus, tmp_path):
    def train_on_cpu(name, settings, steps):
        out = tmp_path / name
        return cpc.train(
            "speech", corpus, out, steps=steps, device="cpu", settings=settings | overrides
        )

    started = train_on_cpu("gpu", SETTINGS | GPU_SETTINGS, 1)
    assert train_on_cpu("gpu", SETTINGS, 2).config == started.config
    assert train_on_cpu("cpu", SETTINGS, 0).config != started.config
    resumed = select_variant_settings(
        tmp_path / "cpu", "speech", "default", SETTINGS | overrides, prefers_gpu=True
    )
    assert not resumed.keys() & GPU_SETTINGS.keys()


def test_default_budget_is_shorter_on_gpu():
    settings = build_config("speech").training
    budgets = [Budget.build_default(settings, 720_000, device) for device in ("cpu", "cuda")]
    assert budgets == [Budget(minutes=10), Budget(minutes=2)]
