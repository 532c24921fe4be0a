"""Synthetic sensor logs for the demo: machines that switch between vibration states."""

from pathlib import Path

import numpy as np
import pandas as pd
from scipy import signal

from cpc.kit import Demo

SAMPLE_RATE = 20
STATES = {"idle": (0.7, 0.5), "running": (1.3, 0.5), "loaded": (1.3, 0.15), "worn": (1.3, 0.85)}
"""Each state's fundamental frequency in Hz, and the fraction of a cycle in which the wave rises."""


def write_corpus(directory: Path, machines: int = 10, episodes: int = 16) -> Demo:
    """Write one CSV file per machine, each with `episodes` labeled runs of a random state."""
    rng = np.random.default_rng(0)
    directory.mkdir(parents=True, exist_ok=True)
    for name in (f"machine{index}" for index in range(machines)):
        states = rng.choice(list(STATES), episodes).repeat(rng.integers(100, 300, episodes))
        frequency, rise = np.array([STATES[state] for state in map(str, states)]).T
        phase = 2 * np.pi * np.cumsum(frequency * rng.uniform(0.9, 1.1) / SAMPLE_RATE)
        noise = rng.normal(0, 0.3, (2, len(states)))
        columns = {
            "time": pd.date_range("2024", periods=len(states), freq=f"{1000 // SAMPLE_RATE}ms"),
            "subject": name,
            "vibration": rng.uniform(0.7, 1.4) * signal.sawtooth(phase, rise) + noise[0],
            "current": 5 + np.sin(phase / 2) + noise[1],
            "state": states,
        }
        pd.DataFrame(columns).to_csv(directory / f"{name}.csv", index=False, float_format="%.4f")
    return Demo(f"synthetic logs of {machines} machines, not real measurements", directory, "state")
