"""Training, extraction and probing on two CPUs, alone and beside one busy process.

Run it on an otherwise idle Linux machine. Set OMP_WAIT_POLICY=passive or GOMP_SPINCOUNT to
measure another wait policy.
"""

import argparse
import os
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory

from harness import print_row, read_step_seconds, run_cpc

PYTHON_CALLS = {
    "train": "cpc.train('speech', data, out, steps=int(steps), device='cpu')",
    "extract": "cpc.extract(cpc.load(run, 'cpu'), data, out)",
    "probe": "cpc.probe(cpc.load(run, 'cpu'), data, labels)",
}
PYTHON_PROGRAM = """
import sys, time, torch, cpc
run, data, out, labels, steps = sys.argv[1:]
cpc.train, cpc.extract, cpc.probe
start = time.perf_counter()
{call}
print(time.perf_counter() - start)
"""


@contextmanager
def run_busy_process():
    with subprocess.Popen([sys.executable, "-c", "while True: pass"]) as process:
        try:
            yield
        finally:
            process.kill()


def measure_task_seconds(task, interface, args, run):
    """Return the time of a training step, of a whole command, or of a call after its imports."""
    with TemporaryDirectory() as directory:
        out = Path(directory) / "out"
        if interface == "command":
            arguments = {
                "train": ["speech", args.data, "--out", out, "--steps", args.steps],
                "extract": [run, args.data, "--out", out],
                "probe": [run, args.data, "--labels", args.labels],
            }
            seconds = run_cpc(task, *arguments[task], "--device=cpu").seconds
        else:
            program = PYTHON_PROGRAM.format(call=PYTHON_CALLS[task])
            argv = sys.executable, "-c", program, run, args.data, out, args.labels, str(args.steps)
            seconds = float(
                subprocess.run(argv, capture_output=True, check=True).stdout.split()[-1]
            )
        return read_step_seconds(out) if task == "train" else seconds


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", help="a speech corpus")
    parser.add_argument("--labels", required=True, help="as for cpc probe")
    parser.add_argument("--steps", type=int, default=150, help="enough for 3 s of training")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--tasks", nargs="+", choices=PYTHON_CALLS, default=[*PYTHON_CALLS])
    args = parser.parse_args()
    os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[:2])
    print_row("Task", "Interface", "Alone", "Beside a busy process", "Ratio")
    with TemporaryDirectory() as run:
        run_cpc("train", "speech", args.data, "--out", run, "--steps=20", "--device=cpu")
        for task in args.tasks:
            for interface in ("command", "Python"):
                alone, busy = [], []
                for _ in range(args.rounds):
                    alone.append(measure_task_seconds(task, interface, args, run))
                    with run_busy_process():
                        busy.append(measure_task_seconds(task, interface, args, run))
                durations = (f"{median(seconds):.3f} s" for seconds in (alone, busy))
                print_row(task, interface, *durations, f"{median(busy) / median(alone):.2f}")


if __name__ == "__main__":
    main()
