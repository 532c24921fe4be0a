"""Any modality: CPC, SimCLR, MoCo, BYOL and alpha-CL-direct, with equal budgets and one encoder.

cpc recipe run objectives image cifar10/ --labels folders --out runs/compared
cpc recipe run objectives speech manifest.csv --labels speaker --out runs/voices --minutes 2
"""

from argparse import Namespace
from pathlib import Path

import cpc

METHODS = {
    "cpc": ("default", {}),
    "simclr": ("simclr", {}),
    "moco": ("moco", {}),
    "byol": ("byol", {}),
    "alpha-direct": ("simclr", {"objective.loss": "alpha-direct"}),
}

recipe = cpc.Recipe(__doc__, preset=None, minutes=10)
recipe.add_argument("modality")
recipe.add_argument("data", type=Path)
recipe.add_argument("--labels", required=True, help="as for cpc probe")
recipe.add_argument("--only", nargs="+", choices=METHODS, default=METHODS)
recipe.add_argument("--neighbours", action="store_true", help="as for cpc probe")


def main(args: Namespace) -> None:
    rows = {}
    for name in args.only:
        preset, settings = METHODS[name]
        model = recipe.train(args.modality, args.data, name, settings, preset=preset)
        result = cpc.probe(model, args.data, args.labels, neighbours=args.neighbours)
        rows[name] = {key: result.accuracy[key] for key in ("untrained", "trained")}
        rows[name]["gain"] = result.gain["untrained"]
    recipe.save_table(rows, "objective")


if __name__ == "__main__":
    recipe.run(main)
