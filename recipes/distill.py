"""Speech: distill a large model into a small causal one. This is how pretrained:speech was made.

cpc recipe run distill --corpus librispeech/ 1.6 --corpus common-voice/ 2.1 --out runs/student

The teacher's features cost more than the training, so each corpus contributes a random sample of
the given hours, without the silence at either end of a file.
"""

import random
from argparse import Namespace
from collections.abc import Iterator
from pathlib import Path

import librosa
import pandas as pd

import cpc

SILENCE_DECIBELS = 20
"""Below a file's loudest tenth of a second."""
MARGIN_SECONDS = 0.2

recipe = cpc.Recipe(__doc__, preset="distill", steps=3600)
recipe.add_argument("--corpus", nargs=2, action="append", required=True, metavar=("DIR", "HOURS"))
recipe.add_argument("--init", metavar="RUN", help="continue this student")
recipe.add_argument("--teacher", default="hf://facebook/wav2vec2-base-960h")


def sample_segments(corpus: Path, hours: float, seed: int) -> Iterator[tuple[Path, float, float]]:
    """Yield the path, start and end of the speech in random files, until `hours` are reached."""
    paths = sorted(p for p in corpus.absolute().rglob("*") if p.suffix in (".flac", ".mp3", ".wav"))
    random.Random(seed).shuffle(paths)
    remaining_seconds = 3600 * hours
    for path in paths:
        if remaining_seconds <= 0:
            return
        samples, rate = librosa.load(path, sr=None)
        hop = round(rate / 10)
        _, bounds = librosa.effects.trim(
            samples, top_db=SILENCE_DECIBELS, frame_length=hop, hop_length=hop
        )
        first, last = bounds / rate
        start = max(0, first - MARGIN_SECONDS)
        end = min(len(samples) / rate, last + MARGIN_SECONDS)
        remaining_seconds -= end - start
        yield path, start, end


def main(args: Namespace) -> None:
    segments = [
        s for d, hours in args.corpus for s in sample_segments(Path(d), float(hours), args.seed)
    ]
    manifest = args.out / "segments.csv"
    args.out.mkdir(parents=True, exist_ok=True)
    pd.DataFrame(segments, columns=["path", "start", "end"]).to_csv(manifest, index=False)
    start = {"init": args.init, "preset": "default"} if args.init else {}
    student = recipe.train("speech", manifest, teacher=args.teacher, **start)
    recipe.save_table(cpc.compare([student.folder]))


if __name__ == "__main__":
    recipe.run(main)
