"""ABX beside fastabx, on a directory of .npy features named as in the item file.

It needs `pip install fastabx`. Both run on the CPU, from files to error rates, with imports
left out of the time. They score every triple, or with --subsample each draws its own sample.
"""

import argparse
import time
from pathlib import Path

import numpy as np
import torch
from fastabx import zerospeech_abx
from harness import print_row

from cpc_plugins.speech.abx.task import abx

CONDITIONS = "within", "across"


def score_with_cpc(args, speaker):
    options = {"frame_rate": args.frame_rate, "subsample": args.subsample, "only": speaker}
    return getattr(abx(args.features, items=args.items, **options).error["features"], speaker)


def score_with_fastabx(args, speaker):
    return zerospeech_abx(
        args.items,
        args.features,
        max_size_group=10 if args.subsample else None,
        max_x_across=5 if args.subsample else None,
        speaker=speaker,
        frequency=args.frame_rate,
        feature_maker=lambda path: torch.from_numpy(np.load(path)),
        extension=".npy",
        device="cpu",
        progress=False,
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("features", type=Path)
    parser.add_argument("items", type=Path)
    parser.add_argument("--frame-rate", type=int, default=100)
    parser.add_argument("--speakers", nargs="+", choices=CONDITIONS, default=CONDITIONS)
    parser.add_argument("--subsample", action="store_true")
    args = parser.parse_args()
    print_row("Speakers", "Tool", "Error, %", "Seconds")
    for speaker in args.speakers:
        for tool, score in {"cpc": score_with_cpc, "fastabx": score_with_fastabx}.items():
            started = time.perf_counter()
            error = score(args, speaker)
            print_row(speaker, tool, f"{100 * error:.4f}", f"{time.perf_counter() - started:.1f}")


if __name__ == "__main__":
    main()
