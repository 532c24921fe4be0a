"""Text: sentence CPC on books, scored on classification tasks such as the paper's five.

cpc recipe run sentences books/ probes/ --out runs/books

PROBES is a directory of tables with the columns text and label, such as mr.csv, cr.csv, subj.csv,
mpqa.csv and trec.csv. One with no split column is scored by cross-validation, with up to ten folds.
"""

from argparse import Namespace
from pathlib import Path
from typing import Any

import numpy as np
from sklearn.feature_extraction.text import TfidfVectorizer
from sklearn.linear_model import RidgeClassifierCV
from sklearn.model_selection import PredefinedSplit, StratifiedKFold, cross_val_score
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.svm import LinearSVC

import cpc

recipe = cpc.Recipe(__doc__, minutes=5)
recipe.add_argument("books", type=Path)
recipe.add_argument("probes", type=Path)


def encode_texts(model: cpc.Model, texts: list[str]) -> Any:
    encoded = model.encode_batch([*map(cpc.Text, texts)])
    return np.concatenate([features.values for features in encoded])


def main(args: Namespace) -> None:
    paths = sorted(args.probes.glob("*.[ct]sv"))
    tables = {path.stem: recipe.read_table(path, "text", "label", text=True) for path in paths}
    if not tables:
        raise cpc.CPCError(f"{args.probes} has no .csv or .tsv file")
    model = recipe.train("text", args.books, ".")
    dense = make_pipeline(StandardScaler(), RidgeClassifierCV(np.logspace(0, 5, 6)))
    sparse = make_pipeline(TfidfVectorizer(ngram_range=(1, 2), token_pattern=r"\S+"), LinearSVC())
    rows = {}
    for task, table in tables.items():
        fold_count = int(np.clip(table["label"].value_counts().min(), 2, 10))
        folds = StratifiedKFold(fold_count, shuffle=True, random_state=args.seed)
        if "split" in table:
            folds = PredefinedSplit(np.where(table["split"] == "test", 0, -1))
        texts = table["text"].tolist()
        candidates = {
            "TF-IDF (%)": (sparse, texts),
            "untrained (%)": (dense, encode_texts(model.untrained(), texts)),
            "CPC (%)": (dense, encode_texts(model, texts)),
        }
        rows[task] = {
            name: 100 * cross_val_score(probe, x, table["label"].tolist(), cv=folds).mean()
            for name, (probe, x) in candidates.items()
        }
    recipe.save_table(rows, "task")


if __name__ == "__main__":
    recipe.run(main)
