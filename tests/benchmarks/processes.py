"""Training with torchrun on two CPU cores: its speed, and the loss of one of two nodes."""

import argparse
import os
import signal
import socket
import subprocess
import sys
import time
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory

from harness import print_row, read_step_seconds

from cpc.training.metrics import read_metric_history

TORCHRUN = sys.executable, "-m", "torch.distributed.run"
ONE_CORE = os.environ | {"OMP_NUM_THREADS": "1"}


def start_training(launcher, data, run, *options):
    argv = *launcher, "-m", "cpc", "train", "speech", data, "--out", run, "--device=cpu", *options
    return subprocess.Popen(argv, env=ONE_CORE, stderr=subprocess.DEVNULL)


def measure_scaling(data, scratch, rounds):
    launchers = {1: [sys.executable], 2: [*TORCHRUN, "--standalone", "--nproc-per-node=2"]}
    options = "--preset=reference", "--training.batch-size=32", "--steps=100"
    seconds = {world_size: [] for world_size in launchers}
    for index, world_size in enumerate([*launchers] * rounds):
        run = scratch / str(index)
        job = start_training(launchers[world_size], data, run, *options)
        wait_for_step(run, 15)
        job.terminate()
        job.wait()
        seconds[world_size].append(read_step_seconds(run))
    print_row("Processes", "Step", "Ratio")
    for world_size, durations in seconds.items():
        print_row(
            world_size,
            f"{median(durations):.2f} s",
            f"{median(seconds[1]) / median(durations):.2f}",
        )


def wait_for_step(run, step):
    while max(read_metric_history(run / "tensorboard").curves.get("train/loss", [0])) < step:
        time.sleep(3)


def start_two_nodes(data, run):
    with socket.create_server(("127.0.0.1", 0)) as server:
        rendezvous = (
            "--nnodes=2",
            "--master-addr=127.0.0.1",
            f"--master-port={server.getsockname()[1]}",
        )
    return [
        start_training([*TORCHRUN, *rendezvous, f"--node-rank={node}"], data, run, "--steps=400")
        for node in (0, 1)
    ]


def check_node_failure(data, scratch):
    uninterrupted = scratch / "alone"
    killed = scratch / "killed"
    print("Left alone:", [node.wait() for node in start_two_nodes(data, uninterrupted)])
    nodes = start_two_nodes(data, killed)
    wait_for_step(killed, 150)
    workers = subprocess.check_output(["pgrep", "-P", str(nodes[1].pid)]).split()
    for process in (nodes[1].pid, *map(int, workers)):
        os.kill(process, signal.SIGKILL)
    print("The second is killed:", [node.wait() for node in nodes])
    print("Both start again:", [node.wait() for node in start_two_nodes(data, killed)])
    weights = {(run / "model.safetensors").read_bytes() for run in (uninterrupted, killed)}
    print("The weights are", "the same, bit for bit." if len(weights) == 1 else "different.")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data")
    parser.add_argument("--rounds", type=int, default=2, help="of timing")
    args = parser.parse_args()
    with TemporaryDirectory() as scratch:
        check_node_failure(args.data, Path(scratch))
        if args.rounds:
            measure_scaling(args.data, Path(scratch), args.rounds)


if __name__ == "__main__":
    main()
