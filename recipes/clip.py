"""Pairs: train on images with captions, and score recall and zero-shot classification.

cpc recipe run clip captions.csv --out runs/clip --classes group

The manifest has a column of images, one of captions, and split. With --classes, the test images
are assigned to the classes of that column by their names alone. For pretrained towers, use
--preset wclip.
"""

from argparse import Namespace
from pathlib import Path

import cpc

recipe = cpc.Recipe(__doc__, preset="clip")
recipe.add_argument("manifest", type=Path)
recipe.add_argument(
    "--caption-column", default="caption", metavar="NAME", help="(default: caption)"
)
recipe.add_argument("--classes", metavar="COLUMN", help="training never reads it")
recipe.add_argument("--template", action="append", default=[], help="as for cpc classify")


def main(args: Namespace) -> None:
    columns = [args.path_column or "path", args.caption_column]
    required = [columns[0], args.classes, "split"] if args.classes else []
    table = recipe.read_table(args.manifest, *required, text=True)
    model = recipe.train("pairs", args.manifest, ".", columns=columns)
    result = cpc.recall(model, args.manifest)
    print(result.format_heading(), *result.format_findings(), end="\n\n")
    rows = {
        f"{query}, recall at {rank}": {"CPC": value, "baseline": result.chance[query][rank]}
        for query, values in result.recall.items()
        for rank, value in values.items()
    }
    if args.classes:
        test = table.query("split == 'test'")
        labels = test[args.classes].str.replace(r"[-_\s]+", " ", regex=True)
        images = recipe.resolve_paths(args.manifest, test[columns[0]])
        with cpc.use_data_options(path_column="", root=""):  # These describe the manifest.
            output = cpc.classify(
                model, images, classes=[*labels.unique()], templates=args.template
            )
        expected = dict(zip(map(str, images), labels, strict=True))
        correct_count = sum(expected.get(row.source) == row.label for row in output.predictions)
        majority = labels.value_counts(normalize=True).max()
        rows["zero-shot accuracy"] = {"CPC": correct_count / len(expected), "baseline": majority}
    recipe.save_table(rows, "score")


if __name__ == "__main__":
    recipe.run(main)
