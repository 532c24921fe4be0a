"""Time training and extraction with `reference` on any device, in turn with a baseline.

The baseline is a Python script that prints one JSON object: the seconds of a training `step`, the
seconds to `encode` a batch, and that batch's `audio_seconds`.
"""

import argparse
import csv
import json
import subprocess
import sys
from collections import defaultdict
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory

from harness import list_precisions, print_row, read_step_seconds, run_cpc

from cpc.device import DeviceConfig
from cpc_plugins.speech.synthetic import write_corpus


def measure_extraction_speed(run, data, out, *options):
    """Of the whole command, with start-up, decoding and writing."""
    seconds = run_cpc("extract", run, data, "--out", out, *options).seconds
    with (out / "index.csv").open() as index:
        return sum(int(r["frames"]) * float(r["period"]) for r in csv.DictReader(index)) / seconds


def run_benchmark(args, data):
    device = ("--device", args.device)
    steps = defaultdict(list)
    speeds = defaultdict(list)
    baseline = sys.executable, args.baseline, *device, "--batch", args.batch
    reference = "--preset", "reference", "--training.batch-size", args.batch, "--steps", args.steps
    variants = [(precision,) for precision in list_precisions(args.device)]
    if args.device.startswith("cuda"):
        variants += [(*variants[-1], "--graph"), (*variants[-1], "--graph", "--compile")]
    for precision, *flags in variants * args.rounds:
        plain = json.loads(subprocess.check_output(baseline))
        name = " ".join([precision, *flags])
        steps["Baseline"].append(plain["step"])
        speeds["Baseline"].append(plain["audio_seconds"] / plain["encode"])
        with TemporaryDirectory() as scratch:
            run = Path(scratch, "run")
            options = ("--precision", precision, *device)
            run_cpc("train", "speech", data, "--out", run, *reference, *options, *flags)
            steps[name].append(read_step_seconds(run))
            if not flags:
                speeds[name].append(
                    measure_extraction_speed(run, data, Path(scratch, "out"), *options)
                )
    print_row("", "Training step", "Ratio", "Extraction", "Ratio")
    print_row(*["---"] * 5)
    for name, seconds in steps.items():
        cells = [f"{1000 * median(seconds):.1f} ms"]
        cells.append(f"{median(steps['Baseline']) / median(seconds):.1f}")
        if name in speeds:
            speed = median(speeds[name])
            cells += [f"{speed:,.0f}x real time", f"{speed / median(speeds['Baseline']):.1f}"]
        print_row(name, *cells)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", nargs="?", help="(default: synthetic speech)")
    parser.add_argument("--baseline", default=Path(__file__).with_name("plain_speech.py"))
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--steps", type=int, help="(default: 150 on a CPU, else 3,000)")
    parser.add_argument("--batch", default="8")
    parser.add_argument("--device", default="auto")
    args = parser.parse_args()
    args.device = str(DeviceConfig.resolve(args.device).device)
    args.steps = args.steps or (150 if args.device == "cpu" else 3000)
    with TemporaryDirectory() as scratch:
        run_benchmark(args, args.data or write_corpus(Path(scratch), voices=100).data)


if __name__ == "__main__":
    main()
