"""Worker threads against a single thread that computes the whole batch."""

import threading
from operator import itemgetter

import pytest
import torch

from cpc.config.presets import build_config
from cpc.device import DeviceConfig, choose_worker_count
from cpc.devtools.conformance.checks import make_test_batch
from cpc.distributed.sharding import BatchShard
from cpc.training.trainer import Trainer
from support import TINY, make_random_batch, train_tiny


@pytest.fixture(autouse=True)
def use_three_threads_for_any_network(monkeypatch):
    monkeypatch.setattr("cpc.training.trainer.MIN_WORK_PER_WORKER", 1)
    thread_count = torch.get_num_threads()
    torch.set_num_threads(3)
    yield
    assert torch.get_num_threads() == 3
    torch.set_num_threads(thread_count)


def build_trainer(settings=None):
    config = build_config("speech", "default", TINY | (settings or {}))
    return Trainer(config, DeviceConfig.resolve("cpu"))


def compare_with_single_thread(trainer, batch, accumulate=1):
    """Assert equal gradients, and return the ids of the worker threads that ran the network."""
    shards = BatchShard.split_batch(len(batch.samples), accumulate, 0, 1)
    micro_batches = {shard: batch.map_tensors(itemgetter(shard.local_slice)) for shard in shards}

    def compute_loss_and_gradients():
        loss = trainer.compute_gradients(micro_batches, seed=5)
        return [loss, *(parameter.grad for parameter in trainer.parameters)]

    expected = compute_loss_and_gradients()
    thread_ids = set()
    trainer.network.register_forward_hook(lambda *_: thread_ids.add(threading.get_ident()))
    with trainer.use_worker_threads(shards[0], batch.samples.shape[1]):
        torch.testing.assert_close(compute_loss_and_gradients(), expected, atol=1e-5, rtol=1e-4)
    return thread_ids - {threading.get_ident()}


@pytest.mark.parametrize("source", ["sequence", "group", "batch"])
@pytest.mark.parametrize("accumulate", [1, 2])
def test_workers_compute_the_gradient_of_the_whole_batch(source, accumulate):
    trainer = build_trainer({"objective.negatives_from": source, "objective.dropout": 0.2})
    assert compare_with_single_thread(
        trainer, make_random_batch(trainer.network, 7, 32), accumulate
    )


def test_workers_compute_the_gradient_of_grid_cpc():
    settings = {"context.width": 16, "input.size": 32, "objective.negatives": 50}
    trainer = Trainer(build_config("image", "default", settings), DeviceConfig.resolve("cpu"))
    batch = make_test_batch(trainer.network, torch.rand(4, 32, 32, 3))
    assert compare_with_single_thread(trainer, batch)


def test_network_that_uses_the_global_generator_is_still_reproducible():
    trainer = build_trainer()
    trainer.network.tower.encoder.register_forward_hook(
        lambda _, __, y: torch.dropout(y, 0.5, True)
    )
    compare_with_single_thread(trainer, make_random_batch(trainer.network, 7, 32))


def test_network_with_batch_norm_has_no_workers():
    trainer = build_trainer()
    trainer.network.tower.add_module("norm", torch.nn.BatchNorm1d(1, affine=False))
    assert not compare_with_single_thread(trainer, make_random_batch(trainer.network, 7, 32))


def test_error_in_one_worker_is_raised_while_the_others_wait_at_a_gather():
    trainer = build_trainer({"objective.negatives_from": "batch"})

    def fail_in_last_shard(module, inputs):
        if len(inputs[0].samples) == 3:
            raise ValueError("last shard")

    trainer.network.register_forward_pre_hook(fail_in_last_shard)
    with pytest.raises(ValueError, match="last shard"):
        compare_with_single_thread(trainer, make_random_batch(trainer.network, 7, 32))


def test_extended_run_with_workers_equals_an_uninterrupted_one(corpus, tmp_path):
    settings = {"training.optimizer": "muon", "objective.negatives_from": "batch"}
    train_tiny(corpus, tmp_path / "extended", settings, steps=3)
    extended = train_tiny(corpus, tmp_path / "extended", settings, steps=6)
    assert extended.digest() == train_tiny(corpus, tmp_path / "whole", settings, steps=6).digest()


@pytest.mark.parametrize(
    ("thread_count", "task_count", "expected"),
    [(1, 8, 1), (2, 8, 2), (6, 8, 3), (16, 8, 4), (16, 2, 2), (4, 0, 1)],
)
def test_choose_worker_count(thread_count, task_count, expected):
    torch.set_num_threads(thread_count)
    assert choose_worker_count(task_count) == expected
    torch.set_num_threads(3)
