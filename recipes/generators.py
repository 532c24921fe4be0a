"""Theory: a ReLU network finds the tokens that generate its data. After Tian, arXiv 2206.01342.

cpc recipe run generators

Each generator fixes the tokens at five of ten positions, and a view draws the rest at random. The
score is the mean over tokens of the best cosine with any unit's weights.
"""

from argparse import Namespace

import torch
from torch import Tensor
from torch.nn import functional as F

import cpc

POSITIONS = 10
TOKENS = 20
CANDIDATES = 5
GENERATORS = 40
FIXED = 5
UNITS = 25

recipe = cpc.Recipe(__doc__, preset=None, steps=5000, settings=False)


def run_experiment(loss: cpc.ViewLoss, *, relu: bool) -> dict[str, float]:
    """Return the score of the tokens that generators use, and that of the unused tokens."""
    tokens = torch.randint(CANDIDATES, (GENERATORS, POSITIONS))
    is_fixed = torch.rand(GENERATORS, POSITIONS).argsort(1) < FIXED
    first_layer = torch.nn.Parameter(
        torch.empty(POSITIONS, TOKENS, UNITS).uniform_(-1, 1) / TOKENS**0.5
    )
    top_layer = torch.nn.Linear(POSITIONS * UNITS, 50, bias=False)
    parameters = torch.nn.ParameterList([first_layer, top_layer.weight])
    optimizer = torch.optim.SGD(parameters, 0.02, momentum=0.9, weight_decay=0.005)

    def encode_view(generator_ids: Tensor) -> Tensor:
        mask = is_fixed[generator_ids]
        token_ids = tokens[generator_ids].where(mask, torch.randint(TOKENS, mask.shape))
        x = torch.einsum("bpt,ptu->bpu", F.one_hot(token_ids, TOKENS).float(), first_layer)
        x = F.batch_norm((x.relu() if relu else x).flatten(1), None, None, training=True)
        return F.linear(x, top_layer.weight)

    for _ in recipe.iter_steps(parameters=parameters, optimizer=optimizer):
        generator_ids = torch.randint(GENERATORS, (128,))
        optimizer.zero_grad()
        loss(encode_view(generator_ids), encode_view(generator_ids)).backward()
        optimizer.step()
    is_used = (F.one_hot(tokens, TOKENS).bool() & is_fixed[..., None]).any(0)
    best = F.normalize(first_layer.detach(), dim=1).amax(2)
    return {"used tokens": best[is_used].mean().item(), "others": best[~is_used].mean().item()}


def main(args: Namespace) -> None:
    losses = {"InfoNCE": cpc.ViewLoss(temperature=0.1), "quadratic": cpc.ViewLoss("quadratic")}
    rows = {}
    for name, loss in losses.items():
        for layer in ("ReLU", "linear"):
            torch.manual_seed(args.seed)
            with recipe.get_device():
                rows[f"{name}, {layer}"] = run_experiment(loss, relu=layer == "ReLU")
    recipe.save_table(rows, "network")


if __name__ == "__main__":
    recipe.run(main)
