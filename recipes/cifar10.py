"""Images: pretrain on CIFAR-10, probe the features, and measure how many labels that saves.

cpc recipe run cifar10 cifar10/ --out runs/cifar

The directory has train/CLASS/ and test/CLASS/ with the images as files, of any data set.
"""

from argparse import Namespace
from pathlib import Path

import cpc

recipe = cpc.Recipe(__doc__, minutes=10)
recipe.add_argument("data", type=Path)
recipe.add_argument("--shares", type=float, nargs="+", default=[0.01, 0.1, 1], help="of the labels")
recipe.add_argument("--tuning-steps", type=int, metavar="N", help="(default: by the labels)")


def main(args: Namespace) -> None:
    model = recipe.train("image", args.data)
    print(cpc.probe(model, args.data, "folders"), end="\n\n")
    sweep = recipe.finetune(model, args.data, "folders", share=args.shares, steps=args.tuning_steps)
    print(f"{sweep}\n\nReport: {cpc.report(model)}\n")
    rows = {
        f"{p.share:g}": {"labels": p.labels, "fine-tuned": p.pretrained, "from scratch": p.scratch}
        for p in sweep.points
    }
    recipe.save_table(rows, "share")


if __name__ == "__main__":
    recipe.run(main)
