import pytest
import torch

from cpc.nn.transforms import TimeWarp
from cpc_plugins.timeseries.augmentations import ChannelDropout, Jitter, Scaling

RAMPS = torch.arange(50.0)[None, :, None].expand(500, -1, 2)


def test_jitter_is_proportional_to_mean_difference():
    assert (Jitter(amount=0.2)(3 * RAMPS) - 3 * RAMPS).std().item() == pytest.approx(0.6, rel=0.05)


def test_scaling_applies_one_gain_per_channel():
    gains = Scaling(amount=0.2)(RAMPS)[:, 1:] / RAMPS[:, 1:]
    assert gains.std(1).max() < 1e-5
    assert gains.log().std().item() == pytest.approx(0.2, rel=0.1)


def test_time_warp_changes_speed_and_masks_past_end():
    warped = TimeWarp(amount=0.2, chance=0.5)(RAMPS)[..., 0]
    speeds = warped[:, 1]
    expected = speeds[:, None] * torch.arange(50)
    torch.testing.assert_close(
        warped, expected.masked_fill(expected > 49, torch.nan), equal_nan=True
    )
    assert speeds.log().abs().max().item() == pytest.approx(0.2, abs=0.01)
    assert (speeds == 1).float().mean().item() == pytest.approx(0.5, abs=0.06)


def test_channel_dropout_keeps_one_channel():
    assert ChannelDropout(chance=1)(RAMPS).isnan().all(1).sum(1).tolist() == [1] * 500
