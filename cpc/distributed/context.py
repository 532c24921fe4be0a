"""The ranks of a torchrun job, and the collectives that coordinate them.

Without torchrun the world size is 1, and every collective is a plain function call.
"""

import atexit
import logging
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from datetime import timedelta
from functools import cache, wraps
from typing import Any

lazy import torch
lazy from torch import distributed

from cpc.errors import CPCError
from cpc.utils.logging import logger

_COLLECTIVE_TIMEOUT = timedelta(days=7)
"""How long to wait for a busy rank, such as one decoding a corpus. A crash is detected at once."""
_single_process_mode = ContextVar("single_process_mode", default=False)
"""True inside a per-rank function, where a nested call such as `cpc.probe` must not communicate."""


@dataclass(frozen=True)
class DistributedContext:
    """The position of this process in the job. Every rank must make the same method calls."""

    rank: int = 0
    world_size: int = 1
    local_rank: int = 0
    """The rank among the processes of this node."""

    @property
    def is_rank_zero(self) -> bool:
        return self.rank == 0

    def run_and_all_gather[T](self, function: Callable[[], T]) -> list[T]:
        """Call `function` on every rank, and return the results in rank order.

        A `CPCError` or `OSError` on any rank is raised on all ranks.
        """
        if self.world_size == 1:
            return [function()]
        group = _get_control_group(_COLLECTIVE_TIMEOUT)
        with _single_process_mode.set(True):
            try:
                local_result: T | Exception = function()
            except (CPCError, OSError) as error:
                local_result = error
        results: list[Any] = [None] * self.world_size
        with self.translate_distributed_errors():
            distributed.all_gather_object(results, local_result, group)
        for result in (local_result, *results):
            if isinstance(result, Exception):
                raise result
        return results

    def run_on_rank_zero[T](self, function: Callable[[], T]) -> T:
        """Call `function` on rank 0 and broadcast its return value to all ranks."""
        results = self._run_if(self.is_rank_zero, function) or list[Any]([None])
        if self.world_size > 1:  # An all-gather would allocate `world_size` copies on each rank.
            group = _get_control_group(_COLLECTIVE_TIMEOUT)
            with self.translate_distributed_errors():
                distributed.broadcast_object_list(results, 0, group)
        return results[0]

    def run_rank_zero_first[T](self, function: Callable[[], T]) -> T:
        """Call `function` on rank 0, then on local rank 0 of the other nodes, then on the rest.

        This order lets one process per file system fill a cache. Each rank gets its local result.
        """
        local_stage = 0 if self.is_rank_zero else 2 if self.local_rank else 1
        results = [self._run_if(stage == local_stage, function) for stage in range(3)]
        return results[local_stage][0]

    def all_reduce_max(self, *values: float) -> list[float]:
        """Return the maximum of each value over all ranks, without synchronizing a GPU."""
        tensor = torch.tensor(values, dtype=torch.float64, device="cpu")
        if self.world_size > 1:
            distributed.all_reduce(tensor, distributed.ReduceOp.MAX, _get_control_group(None))
        return tensor.tolist()

    @contextmanager
    def translate_distributed_errors(self) -> Iterator[None]:
        """Raise `CPCError` for a backend failure, which gloo reports as a plain `RuntimeError`."""
        try:
            yield
        except RuntimeError as error:
            if isinstance(error, distributed.DistError) or "gloo" in str(error).lower():
                raise CPCError(
                    f"rank {self.rank} lost its connection to the other ranks: restart the job to "
                    f"resume. The cause was: {' '.join(str(error).split())}"
                ) from error
            raise

    def _run_if[T](self, condition: bool, function: Callable[[], T]) -> list[T]:
        """Return `[function()]` where `condition` holds and `[]` elsewhere, after a barrier."""
        results: list[T] = []
        self.run_and_all_gather(lambda: results.append(function()) if condition else None)
        return results


def read_torchrun_environment() -> DistributedContext:
    """Read this process's ranks from the environment, without importing torch or communicating."""
    if "TORCHELASTIC_RUN_ID" not in os.environ:  # The test of `is_torchelastic_launched`.
        return DistributedContext()
    return DistributedContext(*(int(os.environ[n]) for n in ("RANK", "WORLD_SIZE", "LOCAL_RANK")))


def get_distributed_context() -> DistributedContext:
    """Return the current context, and initialize the process group on first use.

    Inside a function that a `DistributedContext` method runs, the world size is 1.
    """
    context = DistributedContext() if _single_process_mode.get() else read_torchrun_environment()
    if context.world_size > 1:
        _init_process_group()
    return context


def rank_zero_only[**P, T](function: Callable[P, T]) -> Callable[P, T]:
    """Decorate a function that every rank calls, so that rank 0 runs it and all get its result."""

    @wraps(function)
    def call_on_rank_zero(*args: P.args, **kwargs: P.kwargs) -> T:
        return get_distributed_context().run_on_rank_zero(lambda: function(*args, **kwargs))

    return call_on_rank_zero


@cache
def _init_process_group() -> None:
    if not distributed.is_initialized():
        distributed.init_process_group("cpu:gloo" + ",cuda:nccl" * torch.cuda.is_available())
        atexit.register(distributed.destroy_process_group)
    if not read_torchrun_environment().is_rank_zero:
        logger.setLevel(logging.ERROR)


@cache
def _get_control_group(timeout: timedelta | None) -> Any:
    """Return a gloo group apart from the gradients' group. None selects torch's 30 minutes."""
    return distributed.new_group(backend="gloo", timeout=timeout)
