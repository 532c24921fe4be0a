"""What several test modules share."""

import csv
from dataclasses import replace

import numpy as np
import pandas as pd
import soundfile
import torch

import cpc
from cpc.config.presets import build_config
from cpc.devtools.conformance.checks import make_test_batch
from cpc.model.network import PretrainingModule
from cpc.nn.base import Batch
from cpc.registry import get_preset_kind, get_registry
from cpc.tasks.evaluation.linear_models import LinearModel
from cpc.tasks.finetuning.recognizer import CTCHead

SAMPLE_RATE = 16_000
SPEECH_PRESETS = get_registry().list_names(get_preset_kind("speech"))
TINY = {
    "encoder.width": 32,
    "context.width": 32,
    "objective.projection": 16,
    "training.window": 32,
    "training.batch_size": 8,
    "training.warmup_steps": 5,
}
SMALL_VIEWS = {"objective.hidden": 16, "objective.projection": 8, "training.batch_size": 7}
SMALL_PAIRS = {
    "caption.encoder": {"width": 16, "layers": 1},
    "caption.augment.token_drop": None,
    "path.augment.zoom": None,
    "objective.projection": 16,
    "training": {"batch_size": 16, "warmup_steps": 5},
}
SMALL_DISTILL = {"encoder.width": 16, "context": {"width": 8, "layers": 2, "mlp": (16, 8)}}
TINY_FLAGS = [word for key, value in TINY.items() for word in (f"--{key}", str(value))]


def train_tiny(data, out, settings=None, **options):
    return cpc.train("speech", data, out, device="cpu", settings=TINY | (settings or {}), **options)


def build_untrained_model(preset="default", settings=None, device="cpu"):
    config = build_config("speech", preset, settings)
    return cpc.Model(config, PretrainingModule.create_initialized(config), None, device)


def build_random_classifier(pool, task="classification"):
    """Return a classifier of `a`, `b` and `c`, with a random head on a small `distill` model."""
    model = build_untrained_model("distill", SMALL_DISTILL)
    features = model.encode(generate_noise(1), SAMPLE_RATE, pool=pool).values
    weight = torch.randn(features.shape[1], 3)
    head = LinearModel(weight, -torch.from_numpy(features).mean(0) @ weight, 1.0)
    return cpc.Classifier(model, task, [*"abc"], "context", pool, head)


def build_random_recognizer(stride, unit):
    """Return a recognizer with a random head on a small `distill` model."""
    model = build_untrained_model("distill", SMALL_DISTILL)
    features = torch.from_numpy(model.encode(generate_noise(1), SAMPLE_RATE).values)
    head = CTCHead(features.shape[1], 3, stride).eval()
    head.scale, head.mean = torch.std_mean(features, 0)
    symbols = [*(" ab" if unit == "characters" else "abc")]
    return cpc.Recognizer(model, head, symbols, unit, "context")


def generate_noise(seconds, seed=0, rate=SAMPLE_RATE):
    return np.random.default_rng(seed).normal(0, 0.1, round(seconds * rate)).astype(np.float32)


def write_audio(path, seconds=1.0, seed=0, rate=SAMPLE_RATE, **options):
    path.parent.mkdir(parents=True, exist_ok=True)
    soundfile.write(path, generate_noise(seconds, seed, rate), rate, **options)
    return path


def make_random_batch(network, batch_size, frame_count, channels=1):
    """Return a batch of noise whose last window is half padding."""
    lengths = torch.tensor([frame_count] * (batch_size - 1) + [frame_count // 2])
    sample_count = network.tower.geometry.span.count_inputs(frame_count)
    samples = 0.1 * torch.randn(batch_size, sample_count, channels)
    batch = make_test_batch(network, samples)
    return replace(batch, lengths=lengths, groups=batch.groups // 2)


def read_rows(path):
    with path.open(encoding="utf-8", newline="") as file:
        return list(csv.DictReader(file))


def snapshot_directory(directory):
    """Every visible file's contents and modification time."""
    files = (path for path in directory.rglob("[!.]*") if path.is_file())
    return {path: (path.read_bytes(), path.stat().st_mtime_ns) for path in files}


def make_sensor_log(rows=600, seed=0, period="1min"):
    """Two noisy waves, at a level and a scale far from 0 and 1."""
    step = np.arange(rows)
    noise = np.random.default_rng(seed).normal(0, 0.1, (2, rows))
    return pd.DataFrame(
        {
            "time": pd.date_range("2024-03-20", periods=rows, freq=period),
            "flow": (1000 + 50 * (np.sin(step / 4) + noise[0])).round(2),
            "temp": (np.cos(step / 7) + noise[1]).round(4),
        }
    )


def train_series(data, out, settings=None, steps=0, **options):
    small_settings = {
        "encoder.width": 16,
        "context.width": 16,
        "context.layers": 4,
        "training.window": 64,
    }
    settings = small_settings | (settings or {})
    return cpc.train(
        "timeseries", data, out, steps=steps, device="cpu", settings=settings, **options
    )


def train_pairs(data, out, settings=None, **options):
    settings = SMALL_PAIRS | (settings or {})
    return cpc.train("pairs", data, out, device="cpu", settings=settings, **options)


def train_images(data, out, steps):
    small_settings = {"context.width": 16, "training.batch_size": 8}
    return cpc.train("image", data, out, steps=steps, device="cpu", settings=small_settings)


def make_image_batch(batch_size, image_size):
    rows = torch.arange(batch_size)
    return Batch(
        torch.rand(batch_size, image_size, image_size, 3), torch.ones_like(rows), rows, rows
    )


def write_motif_fasta(path, record_count, length, motif_length=10, seed=0):
    """Write random DNA. Every other record has one motif, whose bases are redrawn at 5%."""
    rng = np.random.default_rng(seed)
    motif = rng.integers(4, size=motif_length)
    lines = []
    for index, bases in enumerate(rng.integers(4, size=(record_count, length))):
        if index % 2:
            start = rng.integers(length - motif_length + 1)
            segment = bases[start : start + motif_length]
            np.copyto(segment, motif, where=rng.random(motif_length) >= 0.05)
        split = "train" if index < 0.8 * record_count else "test"
        lines.append(f">{index} motif={'yes' if index % 2 else 'no'} split={split}")
        lines.append("".join("ACGT"[base] for base in bases))
    path.write_text("\n".join(lines))
    return path
