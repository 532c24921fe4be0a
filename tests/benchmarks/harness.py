"""Running the command as a user does, and measuring it from outside."""

import os
import subprocess
import sys
import time
from dataclasses import dataclass
from tempfile import TemporaryFile

lazy from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

lazy from cpc.device import DeviceConfig


@dataclass(frozen=True)
class Cost:
    seconds: float
    megabytes: float
    """Peak resident memory, as Linux counts it."""


def run_cpc(*arguments):
    started = time.perf_counter()
    with TemporaryFile("w+") as output:
        command = [sys.executable, "-m", "cpc", *map(str, arguments)]
        _, status, usage = os.wait4(subprocess.Popen(command, stdout=output, stderr=output).pid, 0)
        if status:
            output.seek(0)
            sys.exit(output.read())
    return Cost(time.perf_counter() - started, usage.ru_maxrss / 1024)


def read_step_seconds(run):
    """From the first logged step to the last, with data loading, validation and saving."""
    first, *_, last = EventAccumulator(str(run / "tensorboard")).Reload().Scalars("train/loss")
    return (last.wall_time - first.wall_time) / (last.step - first.step)


def list_precisions(device="cpu"):
    """Those that the device has."""
    return list(dict.fromkeys(["fp32", DeviceConfig.resolve(device, "auto").precision]))


def print_row(*cells):
    print("|", " | ".join(map(str, cells)), "|", flush=True)


def measure_seconds(function, *arguments, **options):
    started = time.perf_counter()
    function(*arguments, **options)
    return time.perf_counter() - started


def measure_best_seconds(function, *arguments):
    return min(measure_seconds(function, *arguments) for _ in range(3))
