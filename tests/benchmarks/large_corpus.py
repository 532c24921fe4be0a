"""Time the start of training on a million manifest rows, and batch loading on one core."""

import argparse
import os
import time
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import torch
from harness import print_row, run_cpc
from memory import write_noise

from cpc.model.network import PretrainingModule
from cpc.training.datasets import decode_corpus, split_train_valid
from cpc.training.prefetch import build_batch_loader


def write_manifest(path, rows, files):
    with path.open("w") as file:
        file.write("id,path,speaker\n")
        file.writelines(f"item{n},audio/{n % files}.wav,speaker{n % 7000}\n" for n in range(rows))


def measure_loader_speed(data, preset):
    """Seconds of audio a second, and milliseconds for a batch of 64."""
    split = split_train_valid(decode_corpus("speech", data, preset, {"training.batch_size": 64}))
    loader = build_batch_loader(PretrainingModule(split.config), split.config, split.train)
    started = time.perf_counter()
    steps = 0
    while (seconds := time.perf_counter() - started) < 3:
        loader.load_batch(0, steps := steps + 1)
    audio = steps * 64 * loader.window_samples / loader.modality.rate
    return f"{audio / seconds:,.0f} s of audio a second", f"{1000 * seconds / steps:.2f} ms a batch"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=1_000_000)
    parser.add_argument("--files", type=int, default=50)
    parser.add_argument("--seconds", type=int, default=216, help="in each file")
    args = parser.parse_args()
    rng = np.random.default_rng(0)
    with TemporaryDirectory() as scratch:
        directory = Path(scratch)
        os.environ["CPC_CACHE"] = str(directory / "cache")
        for index in range(args.files):
            write_noise(directory / f"audio/{index}.wav", 1, args.seconds, rng)
        write_manifest(directory / "list.csv", args.rows, args.files)
        run_cpc("inspect", "speech", directory / "audio")
        for title, steps in ("A new run of one step", 1), ("Resumed for one more", 2):
            cost = run_cpc(
                "train",
                "speech",
                directory / "list.csv",
                "--out",
                directory / "run",
                "--steps",
                steps,
            )
            print_row(title, f"{cost.seconds:.1f} s", f"{cost.megabytes:.0f} MB")
        torch.set_num_threads(1)
        os.sched_setaffinity(0, {min(os.sched_getaffinity(0))})
        print_row(
            "Sampler, from the cache", *measure_loader_speed(directory / "audio", "reference")
        )
        os.environ |= {"CPC_CACHE": str(directory / "none"), "CPC_CACHE_GB": "0"}
        print_row("Sampler, with no cache", *measure_loader_speed(directory / "audio", "reference"))


if __name__ == "__main__":
    main()
