"""Theory: a deep linear network with fixed weights alpha does PCA. After Tian, arXiv 2201.12680.

cpc recipe run deep_linear

The quadratic loss has equal alphas. With each layer kept at unit norm, the network ends with rank
one, along the top eigenvector of the contrastive covariance: that is dimensional collapse.
"""

from argparse import Namespace

import torch
from torch import Tensor
from torch.nn import functional as F

import cpc

ITEM_COUNT = 256
WIDTH = 10
LAYER_COUNT = 5
INTERVAL_COUNT = 5

recipe = cpc.Recipe(__doc__, preset=None, steps=1000, settings=False)


def measure_collapse(layers: Tensor, expected: Tensor) -> dict[str, float]:
    """Compare the network's top direction with `expected`, and its two top singular values."""
    directions, values, _ = torch.linalg.svd(torch.linalg.multi_dot(layers.detach().unbind()))
    cosine = abs(directions[:, 0] @ expected).item()
    return {"cosine": cosine, "second singular value / first": (values[1] / values[0]).item()}


def main(args: Namespace) -> None:
    torch.manual_seed(args.seed)
    with recipe.get_device():
        items = torch.randn(ITEM_COUNT, WIDTH) @ torch.randn(WIDTH, WIDTH)
        views = items + torch.randn(2, ITEM_COUNT, WIDTH) @ torch.randn(WIDTH, WIDTH) / 2
        layers = torch.randn(LAYER_COUNT, WIDTH, WIDTH).div(WIDTH).requires_grad_()
    # The covariance between two views of one item, minus that between views of any two items.
    first, second = views - views.mean((0, 1))
    expected = torch.linalg.eigh(first.T @ second + second.T @ first).eigenvectors[:, -1]

    loss = cpc.ViewLoss("quadratic")
    rows: dict[str, dict[str, float]] = {}
    step = -1
    for step, fraction in recipe.iter_steps():
        if fraction >= len(rows) / INTERVAL_COUNT:
            rows[str(step)] = measure_collapse(layers, expected)
        outputs = views @ torch.linalg.multi_dot(layers.unbind())
        (gradient,) = torch.autograd.grad(loss(*outputs, normalise=False), layers)
        with torch.no_grad():
            layers.copy_(F.normalize(layers - 0.1 * F.normalize(gradient, dim=(1, 2)), dim=(1, 2)))
    rows[str(step + 1)] = measure_collapse(layers, expected)
    recipe.save_table(rows, "step")


if __name__ == "__main__":
    recipe.run(main)
