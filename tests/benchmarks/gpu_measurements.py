"""One measurement of gpu_check.py, printed as a JSON object: train, extract or probe."""

import json
import sys
from itertools import cycle
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory

import soundfile
from harness import measure_seconds

import cpc
from cpc.cli.main import main
from cpc.config.presets import build_config
from cpc.data.corpus.discovery import find_corpus
from cpc.training.metrics import read_metric_history

EXTRACTION_AUDIO_SECONDS = 5 * 3600


def measure_training(run, data, *options):
    """Return the median seconds of a step, with data loading, but without validation or saving."""
    if status := main(["train", "speech", data, "--out", run, *options]):
        sys.exit(status)
    curves = read_metric_history(Path(run, "tensorboard")).curves
    rates = list(curves["train/throughput/steps_per_second"].values())
    return {"step": 1 / median(rates[1:] or rates)}


def measure_extraction(data, device, audio_seconds=EXTRACTION_AUDIO_SECONDS):
    """Time `cpc.extract` with `default` on links to the files of `data`, after a warmup."""
    paths = [item.path.resolve() for item in find_corpus(data, build_config("speech").input).items]
    durations = {path: soundfile.info(path).duration for path in paths}
    speeds = {}
    with TemporaryDirectory() as directory:
        links = Path(directory, "links")
        links.mkdir()
        total_seconds = 0
        for index, path in enumerate(cycle(paths)):
            (links / f"{index}{path.suffix}").symlink_to(path)
            if (total_seconds := total_seconds + durations[path]) >= float(audio_seconds):
                break
        model = cpc.train("speech", paths[:8], Path(directory, "run"), steps=0, device=device)
        model.encode_batch(sorted(links.iterdir())[:200])
        for name, pool in {"frames": None, "pooled": "mean-std"}.items():
            seconds = measure_seconds(cpc.extract, model, links, Path(directory, name), pool=pool)
            speeds[name] = f"{total_seconds / seconds:,.0f} times real time"
    return speeds


def measure_probe(run, data, labels, device):
    result = cpc.probe(cpc.load(run, device), data, labels, rivals=False)
    return {"accuracy": f"{result.accuracy['trained'].value:.1%}"}


if __name__ == "__main__":
    functions = {"train": measure_training, "extract": measure_extraction, "probe": measure_probe}
    print(json.dumps(functions[sys.argv[1]](*sys.argv[2:])))
