"""Which novel is a sentence from? A probe with 100 labels for each, at three draws."""

import argparse
from pathlib import Path

import numpy as np
from harness import print_row
from sklearn.feature_extraction.text import TfidfVectorizer
from sklearn.linear_model import RidgeClassifierCV
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

import cpc
from cpc_plugins.text.sentences import split_sentences

TRAIN_COUNT = 100
TEST_COUNT = 300
DRAWS = 3
HELD_OUT = 160


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("run", type=cpc.load)
    parser.add_argument("books", type=Path)
    args = parser.parse_args()
    books = [split_sentences(path.read_text("utf-8")) for path in sorted(args.books.glob("*.txt"))]
    # Training holds out the last 5% of each book, which is at least this many sentences.
    regions = {"anywhere": slice(None), "the held-out ends": slice(-HELD_OUT, None)}
    print_row("Sentences from", "TF-IDF", "Untrained", "CPC")
    for name, region in regions.items():
        draws = [
            [*compute_accuracies(args.run, [b[region] for b in books], seed)]
            for seed in range(DRAWS)
        ]
        print_row(name, *(f"{100 * score:.1f}" for score in np.mean(draws, 0)))


def compute_accuracies(model, books, seed):
    rng = np.random.default_rng(seed)
    subsets = [rng.permutation(book)[: TRAIN_COUNT + TEST_COUNT].tolist() for book in books]
    texts = [text for source in subsets for text in source]
    labels, indices = np.divmod(np.arange(len(texts)), len(subsets[0]))
    is_train = indices < TRAIN_COUNT
    candidates = [(TfidfVectorizer(sublinear_tf=True), np.array(texts))]
    for source in (model.untrained(), model):
        features = source.encode_batch([*map(cpc.Text, texts)])
        candidates.append((StandardScaler(), np.concatenate([item.values for item in features])))
    for preprocessor, x in candidates:
        probe = make_pipeline(preprocessor, RidgeClassifierCV(np.logspace(-2, 4, 7)))
        yield probe.fit(x[is_train], labels[is_train]).score(x[~is_train], labels[~is_train])


if __name__ == "__main__":
    main()
