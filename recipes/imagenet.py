"""Images: the papers' protocol on ImageNet: pretrain, probe, and fine-tune on few labels.

cpc recipe run imagenet imagenet/ --out runs/imagenet --preset v2

The directory has train/CLASS/ and val/CLASS/. The papers' presets need a GPU and days.
"""

from argparse import Namespace
from pathlib import Path

import cpc

recipe = cpc.Recipe(__doc__, preset="v2")
recipe.add_argument("data", type=Path)
recipe.add_argument("--shares", type=float, nargs="+", default=[0.01, 0.1], help="of the labels")
recipe.add_argument("--tuning-steps", type=int, default=20_000, help="(default: 20000)")


def main(args: Namespace) -> None:
    model = recipe.train("image", args.data)
    # The papers' linear classifier reads the mean of the patches' latents.
    accuracy = cpc.probe(model, args.data, "folders", pool="mean").accuracy
    rows: dict[str, dict[str, object]] = {}
    rows["linear probe"] = {"pretrained": accuracy["trained"], "scratch": accuracy["untrained"]}
    options = {"share": args.shares, "steps": args.tuning_steps, "pool": "mean"}
    for point in recipe.finetune(model, args.data, "folders", **options).points:
        name = f"fine-tuned on {100 * point.share:g}%"
        rows[name] = {"pretrained": point.pretrained, "scratch": point.scratch}
    recipe.save_table(rows, "accuracy")


if __name__ == "__main__":
    recipe.run(main)
