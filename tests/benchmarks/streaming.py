"""How fast and how late a stream's frames come, on one core, and what resampling costs a file.

python tests/benchmarks/streaming.py
"""

import numpy as np
import torch
from harness import measure_best_seconds, print_row

import cpc
from cpc.config.presets import build_config
from cpc.model.network import PretrainingModule

SECONDS = 10
CHUNK = 0.02
RATES = (8000, 16_000, 44_100, 48_000)
MODELS = {
    "default": {},
    "width 512": {"context.width": 512},
}


def generate_noise(seconds, rate):
    return np.random.default_rng(0).normal(0, 0.1, seconds * rate).astype(np.float32)


def measure_max_delay(model, audio, rate, size):
    """The most audio that was pushed past a frame's center before the frame came out."""
    stream = model.stream(rate)
    max_delay = 0.0
    for end in range(size, len(audio) + 1, size):
        times = stream.push(audio[end - size : end]).times
        max_delay = max(max_delay, end / rate - times[0]) if len(times) else max_delay
    return max_delay


def main():
    torch.set_num_threads(1)
    print_row("Model", "Rate", "Stream, times real time", "Delay, ms", "Clips, times real time")
    for name, settings in MODELS.items():
        config = build_config("speech", "default", settings)
        model = cpc.Model(config, PretrainingModule.create_initialized(config), None, "cpu")
        for rate in RATES:
            audio = generate_noise(SECONDS, rate)
            stream_speed = SECONDS / measure_best_seconds(
                measure_max_delay, model, audio, rate, round(CHUNK * rate)
            )
            batch_speed = (
                16 * SECONDS / measure_best_seconds(model.encode_batch, [audio] * 16, rate)
            )
            delay = 1000 * measure_max_delay(model, audio[: rate // 4], rate, 1)
            print_row(name, rate, f"{stream_speed:.0f}", f"{delay:.1f}", f"{batch_speed:.0f}")


if __name__ == "__main__":
    main()
