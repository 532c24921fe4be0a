"""Time a training step of the default image model, in turn with its plain version."""

import argparse
import sys
import time
from collections import defaultdict
from pathlib import Path
from statistics import median

from harness import list_precisions, print_row

from cpc.device import DeviceConfig
from cpc.training.datasets import decode_corpus, split_train_valid
from cpc.training.prefetch import as_single_micro_batch, build_batch_loader
from cpc.training.trainer import Trainer

sys.path.append(str(Path(__file__).parents[1]))
from plain_image import compute_loss

ROUNDS = 10
STEPS = 6


def run_plain_step(trainer, micro_batches, step, learning_rate):
    (batch,) = micro_batches.values()
    compute_loss(trainer.network, trainer.config, batch.samples).backward()
    trainer.optimizer.step()
    trainer.optimizer.zero_grad()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data")
    split = split_train_valid(decode_corpus("image", parser.parse_args().data, "default", {}))
    config = split.config
    seconds = defaultdict(list)
    waits = defaultdict(list)
    variants = {"plain": ("fp32", run_plain_step)} | {
        p: (p, Trainer.train_step) for p in list_precisions()
    }
    trainers = {
        name: Trainer(config, DeviceConfig.resolve("cpu", p)) for name, (p, _) in variants.items()
    }
    loader = build_batch_loader(trainers["plain"].network, config, split.train)
    for seed in range(ROUNDS):
        for name, (_, take_step) in variants.items():
            for step in range(STEPS):
                started = time.perf_counter()
                batch = loader.load_batch(seed, step)
                waits[name].append(time.perf_counter() - started)
                take_step(trainers[name], as_single_micro_batch(batch), step, 1e-4)
                seconds[name].append(time.perf_counter() - started)
    print_row("", "Step", "Ratio", "Waiting for data")
    for name in variants:
        step = median(seconds[name])
        ratio = median(seconds["plain"]) / step
        waiting = median(waits[name]) / step
        print_row(name, f"{1000 * step:.0f} ms", f"{ratio:.1f}", f"{waiting:.1%}")


if __name__ == "__main__":
    main()
