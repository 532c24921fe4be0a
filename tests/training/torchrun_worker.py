"""The script that test_torchrun.py runs under torchrun, and imports for one-process references."""

import logging
import os
import signal
import sys
from operator import itemgetter
from pathlib import Path
from unittest.mock import patch

import torch
from threadpoolctl import threadpool_limits

import cpc
from cpc.config.presets import build_config, get_variant_settings
from cpc.device import DeviceConfig
from cpc.distributed.context import get_distributed_context
from cpc.training.pairs import decode_pairs, split_pairs
from cpc.training.prefetch import build_batch_loader
from cpc.training.trainer import ExecutionOptions, Trainer
from support import SMALL_PAIRS, SMALL_VIEWS, TINY, make_image_batch, make_random_batch, train_tiny
from training.test_early_stopping import train_on_noise

SERIES_SETTINGS = {"encoder.width": 8, "context.width": 8, "context.layers": 3}
SERIES_SETTINGS |= {
    f"augment.{name}": {} for name in ("jitter", "scaling", "time_warp", "channel_dropout")
}
CASES = {
    source: ("speech", TINY | {"objective.negatives_from": source, "objective.negatives": 20})
    for source in ("sequence", "group", "batch")
} | {
    "plain": ("speech", TINY | {"objective.name": "cpc", "objective.negatives": 20}),
    "without_own": (
        "speech",
        TINY | {"objective": {"negatives_from": "group", "without_own": True}},
    ),
    "series": ("timeseries", SERIES_SETTINGS),
    "image": ("image", {"context.width": 16, "input.size": 32, "objective.negatives": 50}),
}
CASES = {name: (modality, "default", settings) for name, (modality, settings) in CASES.items()}
CASES |= {
    name: ("timeseries", name, SERIES_SETTINGS | SMALL_VIEWS) for name in ("simclr", "moco", "byol")
}
CASES |= {
    "modified": (
        "speech",
        "modified",
        {"encoder.width": 8, "context.width": 8, "objective.predictor.hidden": 8}
        | {"objective.steps": 2, "objective.negatives_from": "batch", "objective.pool_size": 2},
    ),
    "sound": ("speech", "sound", SMALL_VIEWS | {"encoder": {"channels": (2, 4), "width": 8}}),
    "crops": ("image", "simclr", SMALL_VIEWS | {"objective.loss": "alpha-direct"}),
    "text": ("text", "default", {"encoder.width": 8, "context.width": 8, "input.tokens": 4}),
    "pairs": None,
}
BATCH_NORM_CASES = "simclr", "moco", "byol", "sound", "crops", "pairs"
BATCH_SIZE = 7
PLAIN_CPC = get_variant_settings("speech", "default", "previous")
"""For comparing weights across world sizes. Muon and cluster assignments amplify rounding."""
FILTER_BANK = {"filter_bank.filters": 16}


@threadpool_limits.wrap(1)  # As under torchrun, since different rounding can flip a ReLU.
def compute_gradients(case, captions=None, **execution):
    """Return the loss and its gradients, on a batch with unequal shards and unequal lengths."""
    execution = ExecutionOptions(**execution)
    shards = execution.build_shards(BATCH_SIZE, get_distributed_context())
    if case == "pairs":
        settings = SMALL_PAIRS | {"training.batch_size": BATCH_SIZE}
        split, _ = split_pairs(decode_pairs(captions, [], "clip", settings))
        trainer = Trainer(split.config, DeviceConfig.resolve("cpu"), execution)
        loader = build_batch_loader(trainer.network, split.config, split.train, split.partners)
        micro_batches = {shard: loader.load_batch(0, 0, shard.local_slice) for shard in shards}
    else:
        trainer = Trainer(build_config(*CASES[case]), DeviceConfig.resolve("cpu"), execution)
        torch.manual_seed(0)
        if trainer.config.input.axes == 2:
            batch = make_image_batch(BATCH_SIZE, 32)
        else:
            batch = make_random_batch(trainer.network, BATCH_SIZE, 24, trainer.config.input.width)
            batch.samples.mul_(torch.arange(1, BATCH_SIZE + 1)[:, None, None])
        if case == "text":
            batch.samples.abs_().mul_(100)
        micro_batches = {
            shard: batch.map_tensors(itemgetter(shard.local_slice)) for shard in shards
        }
    # The first call fills the negative queue and batch norm's running statistics.
    trainer.compute_gradients(micro_batches, seed=0)
    loss = trainer.compute_gradients(micro_batches, seed=1)
    return [loss, *(parameter.grad for parameter in trainer.parameters if parameter.requires_grad)]


def send_sigterm_to_rank_1_at_step_5():
    original_step = Trainer.train_step

    def step_and_signal(trainer, micro_batches, step, learning_rate):
        if (get_distributed_context().rank, step) == (1, 5):
            os.kill(os.getpid(), signal.SIGTERM)
        return original_step(trainer, micro_batches, step, learning_rate)

    Trainer.train_step = step_and_signal
    signal.signal(signal.SIGTERM, lambda *_: None)


def main(corpus, captions, directory):
    rank = get_distributed_context().rank
    results = {
        (case, n): compute_gradients(case, captions, accumulate=n) for case in CASES for n in (1, 2)
    }
    model = train_tiny(corpus, directory / "resumed", PLAIN_CPC, steps=40, precision="fp32")
    results["model"] = model.digest()
    results["early_stopping"] = train_on_noise(directory / "overfit", 1000, FILTER_BANK).digest()
    with patch.object(
        Trainer, "train_step", autospec=True, side_effect=Trainer.train_step
    ) as mock_step:
        train_tiny(corpus, directory / "timed", minutes=0.01)
    results["step_count"] = mock_step.call_count
    results["extracted"] = cpc.extract(model, corpus, directory / "features", shards=True).written
    try:
        train_tiny(corpus, directory / "features", steps=1)
    except cpc.CPCError as error:
        results["output_error"] = str(error)
    try:
        train_tiny(sorted(corpus.rglob("*.wav"))[rank:], directory / "uneven", steps=1)
    except cpc.CPCError as error:
        results["corpus_error"] = str(error)
    send_sigterm_to_rank_1_at_step_5()
    try:
        train_tiny(corpus, directory / "stopped", steps=40)
    except SystemExit as stop:
        results["status"] = stop.code
    results["quiet"] = not logging.getLogger("cpc").isEnabledFor(logging.WARNING)
    torch.save(results, directory / f"{rank}.pt")


if __name__ == "__main__":
    main(*map(Path, sys.argv[1:]))
