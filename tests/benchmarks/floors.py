"""The minimum time that a job needs: starting Python, decoding, arithmetic and writing."""

import os
import subprocess
import sys
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import torch
from harness import measure_best_seconds, measure_seconds
from sklearn.cluster import KMeans
from sklearn.manifold import TSNE
from sklearn.preprocessing import scale

from cpc.data.corpus.discovery import find_corpus
from cpc.modality.base import read_validated_blocks
from cpc.model.network import PretrainingModule
from cpc.tasks.anomaly.scoring import AnomalyScorer
from cpc.tasks.evaluation.codebook import RESERVOIR_FRAMES
from cpc.training.datasets import decode_corpus, split_train_valid
from cpc.training.pairs import decode_pairs, split_pairs
from cpc.training.prefetch import build_batch_loader

_MAX_ITEMS = 200
_MAX_WINDOWS = 320
_BATCH_SIZE = 32
_MIN_VALIDATION_WINDOWS = 32


@cache
def measure_startup(code="import torch"):
    return measure_best_seconds(subprocess.run, [sys.executable, "-c", code])


@dataclass(frozen=True)
class PassTime:
    """Seconds for all of the data, scaled up from a sample of it."""

    reading: float
    """The reader alone, as if all the cores shared it."""
    computing: float
    """The tower alone, on batches that are in memory."""


def measure_pass(model, data, stage=None):
    """`stage` takes the latents, in place of the model's own context."""
    input_config = model.config.input
    tower = model.network.tower
    items = find_corpus(data, input_config).items
    subset = items[:: len(items) // _MAX_ITEMS + 1]

    def read_items():
        input_config.forget()
        return [block for item in subset for block in read_validated_blocks(input_config, item)]

    reading = measure_best_seconds(read_items) / os.process_cpu_count()
    samples = torch.from_numpy(np.concatenate(read_items()))
    length = (
        input_config.sample_shape[0]
        if input_config.axes == 2
        else tower.geometry.span.count_inputs(128)
    )
    windows = samples[: len(samples) // length * length].view(-1, length, *samples.shape[1:])
    stage = stage or (tower.contexts if model.config.layer == "context" else torch.clone)
    with torch.inference_mode():
        batches = windows[:_MAX_WINDOWS].split(_BATCH_SIZE)
        window_seconds = measure_best_seconds(
            lambda: [stage(tower.latents(x)).sum() for x in batches]
        )
    window_seconds = window_seconds / sum(map(len, batches))
    scale_factor = len(items) / len(subset)
    return PassTime(reading * scale_factor, window_seconds * len(windows) * scale_factor)


def measure_steps(modality, data, steps):
    """Forward and backward passes on a batch in memory, and forward ones for three validations."""
    split = (
        split_pairs(decode_pairs(data, (), "default", {}))[0]
        if modality == "pairs"
        else split_train_valid(decode_corpus(modality, data, "default", {}))
    )
    network = PretrainingModule.create_initialized(split.config)
    augmentations = [*split.config.augment.values()]
    batch = build_batch_loader(network, split.config, split.train, split.partners).load_batch(0, 0)

    def run_step():
        network(batch, augmentations)[0].backward()

    with torch.no_grad():
        validation_seconds = max(
            1, _MIN_VALIDATION_WINDOWS // len(batch.samples)
        ) * measure_best_seconds(network, batch, [])
    return steps * measure_best_seconds(run_step) + 3 * validation_seconds


def measure_writing(directory, *, durable=False):
    """Files of zeros, as many and as large as those in `directory`."""
    sizes = [path.stat().st_size for path in directory.rglob("*") if path.is_file()]
    block = memoryview(bytes(1 << 22))

    def write_file(path, size):
        with path.open("wb", buffering=0) as file:
            for offset in range(0, size, len(block)):
                file.write(block[: size - offset])
            if durable:
                os.fsync(file.fileno())

    with TemporaryDirectory(dir=directory.parent) as copy:
        return measure_seconds(
            lambda: [write_file(Path(copy, str(n)), size) for n, size in enumerate(sizes)]
        )


def measure_import(code):
    """Return the import time of `code` beyond that of torch."""
    return measure_startup(f"import torch; {code}") - measure_startup()


@cache
def measure_embedding_plot():
    """A report's libraries, and its t-SNE."""
    points = np.random.default_rng(0).normal(size=(1500, 64))
    fitting = measure_seconds(TSNE(init="random", max_iter=500, angle=0.9).fit, points)
    return fitting + measure_import("import sklearn.manifold, matplotlib.figure")


def build_anomaly_stage(model):
    """The stage that gives anomalies their signals."""
    scorer = AnomalyScorer(model.network)
    return lambda latents: scorer(latents, scorer.initial_state(len(latents)))[0]


def measure_clustering(features):
    """k-means as `units` sets it, on a directory of features."""
    files = (np.load(path) for path in sorted(features.rglob("*.npy"))[:_MAX_ITEMS])
    points = scale(np.concatenate([*files])[:RESERVOIR_FRAMES].astype(float)).astype(np.float32)
    return measure_seconds(KMeans(50, max_iter=100, random_state=0).fit, points) + measure_import(
        "import sklearn.cluster"
    )
