"""Speech: the CPC paper's probes and, with --ablations, its prediction steps and negatives.

cpc recipe run librispeech downloads --download train-clean-100 --phones LABELS --out runs/paper
cpc recipe run librispeech CORPUS --phones TEXTGRIDS --out runs/a --preset default --steps 500

The ablations are scored on phones or, without --phones, on speakers.
"""

from argparse import Namespace
from pathlib import Path
from typing import Any

import cpc

ABLATIONS: dict[str, dict[str, Any]] = {f"{n}-steps": {"steps": n} for n in (2, 4, 8, 12, 16)} | {
    "mixed-speakers": {"negatives_from": "batch"},
    "same-speaker": {"negatives_from": "group"},
    "mixed-without-own": {"negatives_from": "batch", "without_own": True},
    "same-without-own": {"negatives_from": "group", "without_own": True},
    "own-sequence": {"negatives_from": "sequence"},
}

recipe = cpc.Recipe(__doc__, preset="paper", steps=300_000)
recipe.add_argument("corpus", type=Path, help="one LibriSpeech subset, or a manifest")
recipe.add_argument("--download", metavar="SUBSET", help="fetch this subset into CORPUS first")
recipe.add_argument("--phones", type=Path, help="TextGrids, or the CPC paper's label file")
recipe.add_argument("--ablations", action="store_true", help="ten further runs")
recipe.add_argument("--only", nargs="+", choices=ABLATIONS, default=[], help="just these ablations")


def main(args: Namespace) -> None:
    if args.phones and not args.phones.exists():
        raise cpc.CPCError(f"`phones={args.phones}` does not exist")
    corpus = cpc.download_librispeech(args.corpus, args.download) if args.download else args.corpus
    model = recipe.train("speech", corpus)
    print(f"Speaker\n{cpc.probe(model, corpus, 'speaker', pool='none')}\n")
    if args.phones:
        print(f"Phone\n{cpc.probe(model, corpus, args.phones)}\n")
    print(f"Report: {cpc.report(model)}\n")
    runs = [model.folder]
    for name in args.only or (ABLATIONS if args.ablations else []):
        variant = recipe.train("speech", corpus, name, {"objective": ABLATIONS[name]})
        cpc.probe(variant, corpus, args.phones or "speaker", pool="none", rivals=False)
        runs.append(variant.folder)
    recipe.save_table(cpc.compare(runs))


if __name__ == "__main__":
    recipe.run(main)
