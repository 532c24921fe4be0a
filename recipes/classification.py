"""Time series: classify UCR and UEA sets with a ridge classifier on pooled features.

cpc recipe run classification ARCHIVE --out runs/ucr

ARCHIVE has a directory for each set, with its _TRAIN and _TEST files.
"""

from argparse import Namespace
from pathlib import Path

import numpy as np
import pandas as pd
from sklearn.linear_model import RidgeClassifierCV
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

import cpc

recipe = cpc.Recipe(__doc__)
recipe.add_argument("archive", type=Path)


def compute_accuracies(model: cpc.Model, data: Path, output_directory: Path) -> tuple[float, float]:
    """Return the test accuracy of the majority class, and that of the model's features."""
    extraction = cpc.extract(model, data, output_directory, pool="default", overwrite=True)
    index = recipe.read_table(Path(extraction.index), text=True)
    features = np.load(output_directory / "pooled.npy").astype(np.float64)
    labels = index["label"]
    test = index["source"].str.contains(r"_TEST\.\w+$").to_numpy()
    classifier = make_pipeline(StandardScaler(), RidgeClassifierCV(np.logspace(-3, 3, 10)))
    classifier.fit(features[~test], labels[~test])
    majority = (labels[test] == labels[~test].mode()[0]).mean()
    return 100 * majority, 100 * classifier.score(features[test], labels[test])


def main(args: Namespace) -> None:
    rows = {}
    for data in sorted({path.parent for path in args.archive.rglob("*_TRAIN.*")}):
        name = data.resolve().name
        model = recipe.train("timeseries", data, Path(name, "run"))
        baselines = compute_accuracies(model.untrained(), data, args.out / name / "untrained")
        _, accuracy = compute_accuracies(model, data, args.out / name / "features")
        rows[name] = *baselines, accuracy, cpc.compare(model)["training seconds"].item()
    if not rows:
        raise cpc.CPCError(f"{args.archive} has no file named NAME_TRAIN")
    table = pd.DataFrame(rows, ["majority (%)", "untrained (%)", "CPC (%)", "training seconds"]).T
    table.loc["mean"] = table.mean()
    recipe.save_table(table.rename_axis("set"))


if __name__ == "__main__":
    recipe.run(main)
