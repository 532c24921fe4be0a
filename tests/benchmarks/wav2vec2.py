"""A run beside wav2vec 2.0's ninth layer: the same phone probe, and the speed of extraction.

It needs `pip install transformers`. The three layers above the ninth are not run.

python tests/benchmarks/wav2vec2.py extract MANIFEST FEATURES
python tests/benchmarks/wav2vec2.py probe MANIFEST FEATURES RUN LABELS
python tests/benchmarks/wav2vec2.py speed MANIFEST RUN
"""

import argparse
import statistics
import time
from pathlib import Path

import numpy as np
import soundfile
import torch
from harness import print_row
lazy from transformers import Wav2Vec2FeatureExtractor, Wav2Vec2Model

import cpc
from cpc.utils.files import atomic_write
from cpc.utils.tables import Table

NAME = "facebook/wav2vec2-base-960h"
LAYER = 9
FRAME_RATE = 50


def load_wav2vec2():
    """A function from a file to its features."""
    scale = Wav2Vec2FeatureExtractor.from_pretrained(NAME)
    network = Wav2Vec2Model.from_pretrained(NAME, use_kernels=False).eval()
    del network.encoder.layers[LAYER:]

    @torch.inference_mode()
    def encode_file(path):
        samples, rate = soundfile.read(path, dtype="float32")
        inputs = scale(samples, sampling_rate=rate, return_tensors="pt").input_values
        return network(inputs).last_hidden_state[0].numpy()

    return encode_file


def run_extract(args, paths):
    encode_file = load_wav2vec2()
    deadline = time.monotonic() + args.seconds
    for done, path in enumerate(paths):
        if time.monotonic() > deadline:
            raise SystemExit(f"{done} of {len(paths)} files are done: run this again.")
        if not (out := args.features / f"{path.stem}.npy").exists():
            with atomic_write(out) as file:
                np.save(file, encode_file(path))


def run_probe(args, _):
    peer_result = cpc.probe(args.features, args.manifest, args.labels, frame_rate=FRAME_RATE)
    result = cpc.probe(args.run, args.manifest, args.labels)
    print_row("Features", "Accuracy", "95% interval")
    for row in [*result.format_rows()[1:], (NAME, *peer_result.format_rows()[-1][1:])]:
        print_row(*row)


def run_speed(args, paths):
    """From files to arrays, in float32 on the CPU, with both models loaded and taking turns."""
    seconds = np.cumsum([soundfile.info(path).duration for path in paths])
    files = paths[: seconds.searchsorted(args.audio) + 1]
    encode_file = load_wav2vec2()
    model = cpc.load(args.run, "cpu")
    jobs = {NAME: lambda: [*map(encode_file, files)], "CPC": lambda: model.encode_batch(files)}
    speeds = {name: [] for name in jobs}
    for _ in range(1 + args.rounds):
        for name, job in jobs.items():
            started = time.perf_counter()
            job()
            speeds[name].append(seconds[len(files) - 1] / (time.perf_counter() - started))
    medians = {name: statistics.median(values[1:]) for name, values in speeds.items()}
    print_row(f"{seconds[len(files) - 1]:.0f} s of audio", "Times real time", "Relative")
    for name, median in medians.items():
        print_row(name, f"{median:.1f}", f"{median / medians[NAME]:.1f}")


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    commands = parser.add_subparsers(required=True)
    parsers = {}
    for job, names in {
        run_extract: "features",
        run_probe: "features run labels",
        run_speed: "run",
    }.items():
        parsers[job] = commands.add_parser(job.__name__.removeprefix("run_"))
        parsers[job].set_defaults(job=job)
        for name in ["manifest", *names.split()]:
            parsers[job].add_argument(name, type=str if name == "run" else Path)
    parsers[run_extract].add_argument("--seconds", type=float, default=np.inf, help="then pause")
    parsers[run_speed].add_argument("--audio", type=float, default=60, help="seconds of it")
    parsers[run_speed].add_argument("--rounds", type=int, default=3, help="after one to warm up")
    args = parser.parse_args()
    rows = Table(args.manifest, key=["path"])
    args.job(args, [args.manifest.parent / row.get("path") for row in rows])


if __name__ == "__main__":
    main()
