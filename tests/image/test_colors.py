import pytest
import torch
from scipy.ndimage import gaussian_filter
from torchvision.transforms.v2 import functional as reference

from cpc_plugins.image.colors import Blur, ColorJitter, Grayscale


def test_color_jitter_matches_torchvision_without_clipping():
    x = 0.3 + 0.2 * torch.rand(1, 3, 5, 5)
    torch.manual_seed(1)
    actual = ColorJitter(chance=1, hue=0)(x)
    torch.manual_seed(1)
    factors = (1 + 0.4 * (2 * torch.rand(4) - 1)).tolist()
    for name, factor in zip(("brightness", "contrast", "saturation"), factors, strict=False):
        x = getattr(reference, f"adjust_{name}")(x, factor)
    torch.testing.assert_close(actual, x, atol=1e-3, rtol=0)


def test_hue_rotation_preserves_grays():
    x, turn = torch.rand(8, 3, 2, 2), ColorJitter(chance=1, strength=0, hue=0.5)
    gray = Grayscale(chance=1)(x)
    torch.testing.assert_close(gray, reference.rgb_to_grayscale(x, 3), atol=1e-3, rtol=0)
    torch.testing.assert_close(turn(gray), gray)
    torch.testing.assert_close(Grayscale(chance=1)(turned := turn(x)), gray)
    assert (turned - x).abs().max() > 0.1


def test_blur_is_gaussian():
    x = torch.rand(1, 2, 20, 20)
    torch.manual_seed(1)
    actual = Blur(chance=1, amount=0.08)(x)
    torch.manual_seed(1)
    expected = torch.tensor(gaussian_filter(x, 1.6 * torch.rand(2)[0].item(), axes=(2, 3)))
    torch.testing.assert_close(
        actual[..., 6:-6, 6:-6], expected[..., 6:-6, 6:-6], atol=1e-3, rtol=0
    )


@pytest.mark.parametrize("kind", [Blur, ColorJitter, Grayscale])
@pytest.mark.parametrize("channels", [1, 3, 5])
def test_zero_probability_is_identity(kind, channels):
    x = torch.rand(4, channels, 6, 6)
    torch.testing.assert_close(kind(chance=0)(x), x)
