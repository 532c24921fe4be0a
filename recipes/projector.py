"""Any modality: SimCLR with and without the projector, which absorbs dimensional collapse.

cpc recipe run projector image cifar10/ --labels folders --out runs/projector

Each run's report plots the spectra of its features and of its projections.
"""

from argparse import Namespace
from pathlib import Path

import cpc

VARIANTS: dict[str, dict[str, None]] = {"with": {}, "without": {"objective.projection": None}}

recipe = cpc.Recipe(__doc__, preset="simclr", minutes=5)
recipe.add_argument("modality")
recipe.add_argument("data", type=Path)
recipe.add_argument("--labels", required=True, help="as for cpc probe")


def main(args: Namespace) -> None:
    rows = {}
    for name, settings in VARIANTS.items():
        model = recipe.train(args.modality, args.data, name, settings)
        accuracy = cpc.probe(model, args.data, args.labels).accuracy["trained"]
        rows[name] = {"accuracy": accuracy, "report": cpc.report(model).relative_to(args.out)}
    recipe.save_table(rows, "projector")


if __name__ == "__main__":
    recipe.run(main)
