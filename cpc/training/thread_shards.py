"""Data parallelism within one process: each worker thread computes a shard of the batch on a CPU.

A small network's operations are too short to divide among cores. Workers instead synchronize about
once per step, and sleep while they wait, so they do not spin against other programs.
"""

from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import reduce
from operator import itemgetter
from threading import BrokenBarrierError

import torch
from torch import Tensor, nn

from cpc.device import fork_seeded_rng
from cpc.distributed.sharding import BatchShard, ThreadGroup
from cpc.model.network import PretrainingModule
from cpc.nn.base import Batch
from cpc.nn.heads import GatheredBatchNorm
from cpc.objectives.cpc import CPCObjective
from cpc.objectives.grid_cpc import GridCPCObjective

MIN_WORK_PER_WORKER = 1 << 26
"""In parameters times frames. With less, the workers mostly wait for the GIL."""
_STATEFUL_MODULES = GatheredBatchNorm, nn.modules.batchnorm._BatchNorm

type LossFunction = Callable[[Batch], tuple[Tensor, Tensor]]


def is_thread_safe(network: PretrainingModule) -> bool:
    """Return whether the forward pass of a network of built-in parts modifies no shared state."""
    has_state = any(isinstance(module, _STATEFUL_MODULES) for module in network.modules())
    return isinstance(network.objective, CPCObjective | GridCPCObjective) and not has_state


@dataclass
class ShardWorkers:
    """A pool of `count` threads that share one network."""

    pool: ThreadPoolExecutor
    count: int
    is_serial: bool = False
    """Set once the loss draws from torch's global generator, which threads cannot share."""

    def accumulate_gradients(
        self,
        compute_loss: LossFunction,
        parameters: Sequence[Tensor],
        shard: BatchShard,
        batch: Batch,
        seed: int,
    ) -> Tensor:
        """Add the gradient of the loss sum to each `grad`, and return that sum and its count."""
        parameters = [parameter for parameter in parameters if parameter.requires_grad]

        def differentiate_loss(batch: Batch) -> tuple[Tensor, Sequence[Tensor | None]]:
            terms = compute_loss(batch)
            gradients = torch.autograd.grad(terms[0], parameters, allow_unused=True)
            return torch.stack(terms).detach(), gradients

        results = (
            None if self.is_serial else self._map_shards(differentiate_loss, shard, batch, seed)
        )
        if results is None:
            self.is_serial = True
            with fork_seeded_rng(seed, batch.samples.device), shard.activate():
                results = [differentiate_loss(batch)]
        totals, gradients = zip(*results, strict=True)
        for parameter, *terms in zip(parameters, *gradients, strict=True):
            parameter.grad = _sum_contiguous([parameter.grad, *terms])
        return torch.stack(totals).sum(0)

    def _map_shards[T](
        self, function: Callable[[Batch], T], shard: BatchShard, batch: Batch, seed: int
    ) -> list[T] | None:
        """Return each worker's result, or None if torch's global generator was used."""
        group = ThreadGroup(shard, self.count)

        def run_shard(index: int) -> T:
            with group.activate(index, seed) as rows:
                return function(batch.map_tensors(itemgetter(rows)))

        with fork_seeded_rng(seed, batch.samples.device):
            rng_state = torch.get_rng_state()
            futures = [self.pool.submit(run_shard, index) for index in range(self.count)]
            for error in [future.exception() for future in futures]:
                if error and not isinstance(error, BrokenBarrierError):
                    raise error
            is_reproducible = torch.equal(rng_state, torch.get_rng_state())
        return [future.result() for future in futures] if is_reproducible else None


def _sum_contiguous(tensors: Sequence[Tensor | None]) -> Tensor | None:
    """Add the tensors that are not None. Fused optimizers require the result to be contiguous."""
    terms = [tensor for tensor in tensors if tensor is not None]
    return reduce(torch.add, terms).contiguous() if terms else None
