import pytest
import torch

from cpc_plugins.image.augmentations import ColorChange, ColorDrop, Flip, PatchJitter

PATCH = torch.arange(3 * 8 * 8.0).view(1, 3, 8, 8)
COPIES = PATCH.repeat(200, 1, 1, 1)


def list_outcomes(augment):
    return augment(COPIES).unique(dim=0)


def test_color_drop_keeps_one_channel():
    assert torch.equal(list_outcomes(ColorDrop(chance=1)), PATCH[0, :, None].expand(3, 3, 8, 8))


def test_flip_mirrors_some_patches():
    assert torch.equal(list_outcomes(Flip()), torch.cat([PATCH, PATCH.flip(3)]))


def test_patch_jitter_translates_by_at_most_amount():
    moved = list_outcomes(PatchJitter(amount=1 / 8))
    assert torch.equal(moved[:, :, 4, 4].unique(dim=0), PATCH[0, :, 3:6, 3:6].flatten(1).T)


def test_patch_jitter_shears_top_and_bottom_oppositely():
    moves = (PatchJitter(amount=0, shear=0.5)(COPIES) - PATCH)[:, 0, :, 4]
    assert moves.any()
    assert torch.equal(moves[:, 0], -moves[:, -1])


def test_color_change_differs_per_patch():
    assert len(list_outcomes(ColorChange())) == len(COPIES)


@pytest.mark.parametrize(
    "augment",
    [
        ColorDrop(chance=0),
        Flip(chance=0),
        PatchJitter(amount=0),
        ColorChange(brightness=0, contrast=0, tint=0),
    ],
)
def test_zero_strength_is_identity(augment):
    assert torch.equal(augment(COPIES), COPIES)
