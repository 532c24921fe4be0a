"""Images: label a directory of photos from a few examples.

cpc recipe run photos photos/ examples/ --out runs/photos

EXAMPLES has a directory for each class, with a dozen images in each. PHOTOS needs no labels.
After adding examples, repeat the command: it keeps the model, and fits the classifier again.
"""

from argparse import Namespace
from collections import Counter
from pathlib import Path

import cpc

recipe = cpc.Recipe(__doc__)
recipe.add_argument("photos", type=Path)
recipe.add_argument("examples", type=Path)


def main(args: Namespace) -> None:
    if not args.examples.exists():
        raise cpc.CPCError(f"{args.examples} does not exist")
    model = recipe.train("image", args.photos)
    print(cpc.probe(model, args.examples, "folders"), end="\n\n")
    recipe.finetune(model, args.examples, "folders", frozen=True)
    output_path = args.out / "labels.csv"
    result = cpc.classify(args.out / "classifier", args.photos, output_path, device=args.device)
    print(f"Labels: {output_path}\n")
    counts = Counter(row.label for row in result.predictions).most_common()
    recipe.save_table({label: {"photos": count} for label, count in counts}, "label")


if __name__ == "__main__":
    recipe.run(main)
