"""Peak memory and time of extraction and training, on one hour of noise and on ten."""

import os
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import soundfile
from harness import print_row, run_cpc

SAMPLE_RATE = 16_000


def write_noise(path, block_count, seconds, rng):
    path.parent.mkdir(exist_ok=True)
    with soundfile.SoundFile(path, "w", SAMPLE_RATE, 1) as file:
        for _ in range(block_count):
            level = rng.uniform(0, 0.3, 4 * seconds).repeat(
                SAMPLE_RATE // 4
            )  # Something to predict.
            file.write(level * rng.uniform(-1, 1, len(level)))


def main():
    print_row("Hours", "Training, on 12 s files", "Extraction, of one recording")
    rng = np.random.default_rng(0)
    for hours in (1, 10):
        with TemporaryDirectory() as scratch:
            directory = Path(scratch)
            os.environ["CPC_CACHE"] = str(directory / "cache")
            for index in range(300 * hours):
                write_noise(directory / f"corpus/{index}.wav", 1, 12, rng)
            write_noise(directory / "long.wav", 60 * hours, 60, rng)
            costs = (
                run_cpc(
                    "train",
                    "speech",
                    directory / "corpus",
                    "--out",
                    directory / "run",
                    "--steps",
                    300,
                ),
                run_cpc(
                    "extract", directory / "run", directory / "long.wav", "--out", directory / "out"
                ),
            )
        print_row(hours, *(f"{cost.megabytes:.0f} MB, {cost.seconds:.0f} s" for cost in costs))


if __name__ == "__main__":
    main()
