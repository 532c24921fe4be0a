"""Pairs: tag posts with their topics, as CD-TOM does, with three poolings of BERT's tokens.

cpc recipe run topics posts.csv --out runs/topics

The table has the columns text, label and split. Labels are paired with the posts as words.
"""

from argparse import Namespace
from pathlib import Path

import cpc

recipe = cpc.Recipe(__doc__, preset="cdtom")
recipe.add_argument("table", type=Path)
recipe.add_argument("--encoder", help="a name on Hugging Face, or a directory")


def main(args: Namespace) -> None:
    table = recipe.read_table(args.table, "text", "label", "split", text=True)
    test = table.query("split == 'test'")
    if test.empty:
        raise cpc.CPCError(f"{args.table} has no row whose split is test")
    topics = sorted(set(table["label"]))
    source = {"text.from": args.encoder} if args.encoder else {}
    rows = {}
    for pooling in ("cls", "mean", "first-last"):
        settings = source | {"text.encoder.pooling": pooling}
        model = recipe.train("pairs", args.table, pooling, settings, columns=["text", "label"])
        result = cpc.classify(model, [*map(cpc.Text, test["text"])], classes=topics)
        correct_count = sum(p.label == test["label"].iloc[int(p.id)] for p in result.predictions)
        rows[pooling] = {"accuracy (%)": 100 * correct_count / len(test)}
    recipe.save_table(rows, "pooling")


if __name__ == "__main__":
    recipe.run(main)
