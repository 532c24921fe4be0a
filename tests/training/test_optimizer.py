import pytest
import torch

from cpc.training.optimizer import Muon, orthogonalize
from support import train_tiny


@pytest.mark.parametrize("shape", [(24, 96), (96, 24)])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_orthogonalize_approximates_the_polar_factor(shape, dtype):
    matrix = torch.randn(shape) * torch.logspace(-1, 0, shape[1])
    u, _, vh = torch.linalg.svd(matrix, full_matrices=False)
    assert torch.linalg.matrix_norm(orthogonalize(matrix, dtype) - u @ vh, 2) < 0.35


def test_orthogonalize_maps_zero_to_zero():
    assert not orthogonalize(torch.zeros(4, 8)).any()


def test_muon_fits_a_convolution_and_its_bias():
    expected = torch.nn.Conv1d(4, 6, 3)
    actual = torch.nn.Conv1d(4, 6, 3)
    optimizer = Muon(actual.parameters(), weight_decay=0)
    x = torch.randn(16, 4, 20)
    for step in range(150):
        optimizer.param_groups[0]["lr"] = 0.03 * (1 - step / 150)
        optimizer.zero_grad()
        (actual(x) - expected(x).detach()).square().mean().backward()
        optimizer.step()
    torch.testing.assert_close(actual.state_dict(), expected.state_dict(), atol=0.01, rtol=0)


def test_extended_muon_run_equals_an_uninterrupted_one(corpus, tmp_path):
    settings = {"training.optimizer": "muon"}
    train_tiny(corpus, tmp_path / "extended", settings, steps=4)
    extended = train_tiny(corpus, tmp_path / "extended", settings, steps=8)
    assert extended.digest() == train_tiny(corpus, tmp_path / "whole", settings, steps=8).digest()
