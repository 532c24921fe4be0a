"""Speech: pretrain, then score phone discrimination and discrete units, as ZeroSpeech does.

cpc recipe run zerospeech train-clean-100 --test dev-clean --items dev-clean.item --out runs/zs
cpc recipe run zerospeech manifest.csv --items textgrids --out runs/small --minutes 2
"""

from argparse import Namespace
from pathlib import Path

import cpc

recipe = cpc.Recipe(__doc__)
recipe.add_argument("corpus", type=Path, help="a directory of speech, or a manifest")
recipe.add_argument("--test", type=Path, help="the speech to score (default: CORPUS)")
recipe.add_argument("--items", type=Path, required=True, help="an .item file, or TextGrids")
recipe.add_argument("--phones", type=Path, help="CORPUS's alignments, for the units' purity")
recipe.add_argument("--k", type=int, default=50, help="the number of units (default: 50)")


def main(args: Namespace) -> None:
    for path in filter(None, (args.test, args.items, args.phones)):
        if not path.exists():
            raise cpc.CPCError(f"{path} does not exist")
    model = recipe.train("speech", args.corpus)
    abx = cpc.abx(model, args.test or args.corpus, items=args.items)
    options = {"k": args.k, "labels": args.phones, "seed": args.seed}
    units = cpc.units(model, args.corpus, out=args.out / "units", **options)
    print(abx, units, "", sep="\n\n", end="")
    rows = {
        name: {"ABX within": error.within, "ABX across": error.across}
        for name, error in abx.error.items()
    }
    rows["trained"]["bit rate"] = units.bit_rate
    if units.purity:
        rows["trained"] |= {"label purity": units.purity.label, "PNMI": units.purity.information}
    recipe.save_table(rows, "features")


if __name__ == "__main__":
    recipe.run(main)
