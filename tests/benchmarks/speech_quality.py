"""Phone accuracy of `default`: over seeds, on 8 kHz audio, and on speakers that it never heard.

The manifest needs the columns id, path, speaker and split. Finished runs in OUT are reused.
"""

import argparse
import csv
from pathlib import Path

import soundfile
import soxr
from harness import print_row

import cpc

UNSEEN_STRIDE = 5
"""Every fifth speaker."""


def write_manifest(path, rows):
    with path.open("w", newline="") as file:
        writer = csv.DictWriter(file, ["id", "path", "speaker", "split"], extrasaction="ignore")
        writer.writeheader()
        writer.writerows(rows)
    return path


def resample_to_8_khz(row, directory):
    samples, rate = soundfile.read(row["path"])
    path = directory / f"{row['id']}.wav"
    soundfile.write(path, soxr.resample(samples, rate, 8000), 8000)
    return row | {"path": path}


def hold_out_speakers(rows):
    """They are the test part, and are in neither pretraining nor the classifier's training."""
    unseen = sorted({row["speaker"] for row in rows})[::UNSEEN_STRIDE]
    for row in rows:
        if row["speaker"] in unseen:
            yield row | {"split": "test"}
        elif row["split"] != "test":
            yield row


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("manifest", type=Path)
    parser.add_argument("labels", type=Path)
    parser.add_argument("out", type=Path)
    parser.add_argument("--minutes", type=float, default=5)
    parser.add_argument("--seeds", type=int, default=5)
    args = parser.parse_args()
    audio = args.out.absolute() / "8k"
    audio.mkdir(parents=True, exist_ok=True)
    with args.manifest.open() as file:
        root = args.manifest.absolute().parent
        rows = [row | {"path": root / row["path"]} for row in csv.DictReader(file)]
    narrowband = write_manifest(
        args.out / "8k.csv", [resample_to_8_khz(row, audio) for row in rows]
    )
    unseen = write_manifest(args.out / "unseen.csv", hold_out_speakers(rows))

    def train_and_probe(title, name, pretraining, probed, seed=0):
        model = cpc.train("speech", pretraining, args.out / name, minutes=args.minutes, seed=seed)
        scores = cpc.probe(model, probed, args.labels).accuracy
        print_row(
            title, *(f"{100 * scores[n].value:.1f}" for n in ("MFCC", "untrained", "trained"))
        )

    print_row("", "MFCC", "Untrained", "CPC")
    for seed in range(args.seeds):
        train_and_probe(f"Seed {seed}", f"seed{seed}", args.manifest, args.manifest, seed)
    train_and_probe("8 kHz audio", "seed0", args.manifest, narrowband)
    train_and_probe("Unseen speakers", "unseen", unseen, unseen)


if __name__ == "__main__":
    main()
